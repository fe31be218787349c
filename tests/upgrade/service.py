"""The other service: it has a barrier in a database of its own, and no saga database."""

import json
import os
import threading

from celery import Celery
from pydantic import SecretStr
from sqlalchemy import create_engine, event, text

import sagas
from tests.upgrade.provider import ENTER, Provider, entry, hang

config = json.loads(os.environ["UPGRADE_CONFIG"])
app = Celery("accounts")
app.conf.update({name: config[name] for name in ("broker_url", "saga_service_keys")})
sagas.install(app)

books = create_engine(os.environ["UPGRADE_BOOKS"])
barrier = sagas.Barrier(books)
this_thread = threading.local()


@event.listens_for(books, "checkin")
def between_commit_and_report(*_):
    if getattr(this_thread, "loses_report", False):
        Provider().behaviour(this_thread.ref, "commit")  # tells the recording that it got here
        hang()


@sagas.participant("accounts.collect", barrier=barrier)
def collect(ctx: sagas.Context, ref: str, card: SecretStr) -> str:
    behaviour = Provider().behaviour(ref, "collect")
    this_thread.ref, this_thread.loses_report = ref, behaviour.endswith("unreported")
    if behaviour.startswith("reject"):
        raise sagas.Rejected("collect refusé")
    ctx.connection.execute(text(ENTER), entry(ctx, ref, "collect", card.get_secret_value()))
    if behaviour == "hang_before":
        hang()
    return f"collect of {ref}"


@sagas.participant("accounts.repay", barrier=barrier)
def repay(ctx: sagas.Context, ref: str, result: str) -> None:
    ctx.connection.execute(text(ENTER), entry(ctx, ref, "undo_collect", result))
