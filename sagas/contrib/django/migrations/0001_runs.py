from django.db import migrations

from sagas.contrib.django import schema


class Migration(migrations.Migration):
    """One of these follows each Alembic revision. Going back drops nothing."""

    atomic = False
    operations = (migrations.RunPython(schema.upgrade, migrations.RunPython.noop),)
