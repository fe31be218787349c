"""What the tests' workers, beat, Flower and CLI load."""

import json
import os
import time

from celery import Celery

import sagas
from tests.apps.orders import define_all

app = Celery("tests")
app.conf.update(json.loads(os.environ["TEST_CONFIG"]))
sagas.install(app, embedded=os.environ.get("TEST_EMBEDDED"))
define_all()


@app.task(name="tests.nap")
def nap(seconds):
    time.sleep(seconds)
    return "rested"
