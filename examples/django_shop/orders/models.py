from django.db import models


class Order(models.Model):
    order_id: "models.TextField[str, str]" = models.TextField(primary_key=True)
    run_id: "models.UUIDField[str, str]" = models.UUIDField(unique=True)
