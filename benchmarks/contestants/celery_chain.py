"""Four Celery tasks in a chain. Nothing is durable, and no result is stored."""

import redis
from celery import Celery, chain

from benchmarks.contestants import celery_workers, given, measure, step, wait_until

app = Celery("chain", broker=given.broker)
app.conf.task_ignore_result = True
client = redis.Redis.from_url(given.broker)


@app.task(name="step")
def one_step(key, last=False):
    step()
    if last:
        client.rpush("ended", key)


def start(key):
    chain(*(one_step.si(key, number == 3) for number in range(4))).delay()


def run_all(keys):
    for key in keys:
        start(key)
    wait_until(lambda: client.llen("ended") == len(keys))
    client.delete("ended")


def run_one(key):
    start(key)
    client.blpop(["ended"])


if __name__ == "__main__":
    with celery_workers("benchmarks.contestants.celery_chain"):
        measure(run_all, run_one)
