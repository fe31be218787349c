import os
from pathlib import Path

from celery import Celery

import sagas

DATA = Path(os.environ.get("SHOP_DATA", ".sagas")).absolute()

app = Celery("shop", include=["workers.order"])
app.config_from_object("celeryconfig")
sagas.install(app, embedded=DATA)
