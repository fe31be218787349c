import os

from celery import Celery
from django.conf import settings

import sagas

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "tests.apps.project.settings")

app = Celery("project")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
if hasattr(settings, "EMBEDDED"):
    sagas.install(app, embedded=settings.EMBEDDED)
