"""What the tests' workers, beat, Flower and CLI load."""

import gc
import json
import os
import time

from celery import Celery
from celery.worker.control import control_command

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


@control_command()
def collect_garbage(state):
    """With a connection among it, as kombu leaves behind."""
    pool = state.consumer.task_consumer.channel.async_pool
    pool.connection_class(**pool.connection_kwargs)
    return gc.collect()
