"""A read-only view of the runs, which gives the admin its list and the permissions their home."""

from typing import Any, NoReturn

from django.db import models

from sagas.contrib.django.connections import saga_alias
from sagas.core.errors import Refused
from sagas.core.state import State


def may_repair(user: Any) -> bool:
    return bool(user.has_perm("sagas.repair_run"))


def may_view(user: Any) -> bool:
    return user.has_perm("sagas.view_run") or may_repair(user)


class _Runs(models.Manager["Run"]):
    def get_queryset(self) -> models.QuerySet["Run"]:
        return super().get_queryset().using(saga_alias())  # whatever a router says


class _NoRuns(models.Manager["Run"]):
    """What `dumpdata` reads. These few columns cannot be loaded back as a run."""

    def get_queryset(self) -> models.QuerySet["Run"]:
        return super().get_queryset().none()


class Run(models.Model):
    id = models.TextField(primary_key=True)
    saga = models.TextField()
    key = models.TextField()
    state = models.TextField(choices=[(each.value, each.value) for each in State])
    steps = models.TextField()
    error = models.TextField()
    created_at = models.FloatField()

    objects = _Runs()
    for_fixtures = _NoRuns()

    class Meta:
        base_manager_name = default_manager_name = "for_fixtures"
        managed = False
        db_table = "sagas_runs"
        default_permissions = ("view",)
        permissions = (("repair_run", "Can repair run"),)

    def __str__(self) -> str:
        return f"{self.saga} {self.key}"

    def save(self, *_: Any, **__: Any) -> NoReturn:
        raise Refused("a run is read-only here; use sagas.get(id) to retry, cancel or resolve it")

    delete = save
