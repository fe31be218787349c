"""Sagas for real workers. They tell what they do by adding lines to a file."""

import os
from pathlib import Path

from pydantic import SecretStr

from sagas import Accepted, Again, Context, Rejected
from tests.business.conftest import new_saga
from tests.support.waiting import until


def file(name):
    return Path(os.environ["TMPDIR"], name)


def note(key):
    with file("order").open("a") as lines:
        print(key, file=lines)


def define():
    fair = new_saga("fair", fair_by="tenant", labels=["tenant", "tags"])
    fair.step(name="first", idempotent=True)(lambda: None)
    fair.step(name="second", queue="payments", idempotent=True)(note)

    dunning = new_saga("dunning", labels=["tenant"])

    @dunning.step(rounds=2)
    def collect(ctx: Context, card: SecretStr):
        if ctx.round == 1:
            ctx.progress(1, 4)
            until(file("go").exists)
            return Again(after=3600, carry=card)
        return Accepted(0.1, data={"secret": ctx.carry})

    collect.void(lambda data: note(f"voided {data['secret'].get_secret_value()}"))
    collect.fallback(name="refuse")(lambda failure, card: Rejected(code=failure.code, data=card))
    return {"fair": fair, "dunning": dunning}
