from contextlib import suppress
from importlib import import_module
from typing import Any

from celery import Celery
from django.apps import AppConfig
from django.conf import settings
from django.core import checks
from django.db.models.signals import post_migrate
from django.utils.module_loading import autodiscover_modules, module_has_submodule

from sagas.contrib.django import schema
from sagas.contrib.django.checks import check_sagas
from sagas.contrib.django.framework import Django
from sagas.runtime import registry
from sagas.runtime.celery.installation import install
from sagas.runtime.celery.internals import app_made_so_far


class SagasConfig(AppConfig):
    name = "sagas.contrib.django"
    label = "sagas"

    def ready(self) -> None:
        if not registry.use_framework(Django()) and (app := _project_celery()):
            install(app)
        checks.register(check_sagas, "sagas")
        post_migrate.connect(schema.after_migrate_or_flush, sender=self)
        autodiscover_modules("sagas")


def _project_celery() -> Any:
    """The app that the project has made by now, or else the one in its `celery.py`."""
    if made := app_made_so_far():
        return made
    with suppress(AttributeError):  # settings that were configured by hand have no module
        package = import_module(settings.SETTINGS_MODULE.partition(".")[0])
        if module_has_submodule(package, "celery"):
            module = import_module(f"{package.__name__}.celery")
            return next((each for each in vars(module).values() if isinstance(each, Celery)), None)
    return None
