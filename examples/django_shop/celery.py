import os

from celery import Celery

import sagas
from workers import data_folder

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "examples.django_shop.settings")

app = Celery("shop")
app.config_from_object("celeryconfig")
sagas.install(app, embedded=data_folder())  # needed only for the embedded broker and key
