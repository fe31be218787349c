from django.db import migrations

from sagas.contrib.django import schema


class Migration(migrations.Migration):
    atomic = False
    dependencies = (("sagas", "0001_runs"),)
    operations = (schema.Upgrade(),)
