from django.db import models


class Entry(models.Model):
    order_id = models.TextField()
    cents = models.IntegerField()
