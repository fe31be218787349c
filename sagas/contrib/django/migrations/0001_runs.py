from django.db import migrations, models

from sagas.contrib.django import schema


class Migration(migrations.Migration):
    """One of these follows each Alembic revision. Going back drops nothing."""

    atomic = False
    operations = (
        schema.Upgrade(),
        migrations.CreateModel(
            "Run",
            fields=[("id", models.TextField(primary_key=True))],
            options={
                "managed": False,
                "db_table": "sagas_runs",
                "default_permissions": ("view",),
                "permissions": (("repair_run", "Can repair run"),),
                "base_manager_name": "for_fixtures",
                "default_manager_name": "for_fixtures",
            },
            managers=[("for_fixtures", models.Manager())],
        ),
    )
