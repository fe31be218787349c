"""A process's settings, and how its handlers call the provider."""

import json
import os
import time

from celery import Celery

from sagas import Done, NotDone, Rejected, TryAgain
from tests.chaos import rpc
from tests.chaos.shop import CLIENT_TIMEOUT

SETTINGS = json.loads(os.environ["CHAOS"])


def make_app():
    app = Celery("chaos")
    app.conf.update(SETTINGS["celery"])

    @app.task(name="chaos.check_in")
    def check_in(name):
        rpc.call(SETTINGS["provider"], "check_in", CLIENT_TIMEOUT, name=name)

    return app


def ask(method, ctx, ref, effect, **more):
    request = {"ref": ref, "effect": effect, "key": ctx.idempotency_key}
    request |= {"sent_at": time.time(), "deadline": ctx.deadline.timestamp()}
    match answer := rpc.call(SETTINGS["provider"], method, CLIENT_TIMEOUT, **request | more):
        case "declined":
            raise Rejected("declined")
        case "busy":
            raise TryAgain
        case "no reply":
            raise TimeoutError
    return answer


def perform(ctx, ref, effect, honours_key=True):
    ask("perform", ctx, ref, effect, honours_key=honours_key)


def look_up(ctx, ref, effect):
    return Done(None) if ask("look_up", ctx, ref, effect) == "done" else NotDone()
