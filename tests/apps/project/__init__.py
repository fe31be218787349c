"""A Django project set up as Celery's own guide has it, plus one line in INSTALLED_APPS."""

from tests.apps.project.celery import app as celery_app

__all__ = ["celery_app"]
