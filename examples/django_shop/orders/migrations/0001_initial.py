from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True
    operations = (
        migrations.CreateModel(
            "Order",
            [
                ("order_id", models.TextField(primary_key=True, serialize=False)),
                ("run_id", models.UUIDField(unique=True)),
            ],
        ),
    )
