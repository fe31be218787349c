from celery import Celery

import sagas
from workers import data_folder

app = Celery("shop", include=["workers.order"])
app.config_from_object("celeryconfig")
sagas.install(app, embedded=data_folder())
