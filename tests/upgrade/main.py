"""What the shop's worker and the command line load."""

import json
import os

from celery import Celery

import sagas
from tests.upgrade.shop import define

app = Celery("shop")
app.conf.update(json.loads(os.environ["UPGRADE_CONFIG"]))
sagas.install(app)
define()
