"""A charge in doubt is looked up, never sent again on a guess."""

from pydantic import SecretStr

import sagas
from sagas import Context, Done, NotDone, Retry
from workers import providers
from workers.providers import Busy, Declined


@sagas.step(
    queue="payments", timeout=30, settle=60, retry=Retry(3), rejects=Declined, try_again=Busy
)
def charge(ctx: Context, order_id: str, cents: int, card: SecretStr) -> str:
    token = card.get_secret_value()
    return providers.request(
        "charge", order_id, f"{cents} cents", key=ctx.idempotency_key, card=token
    )


@charge.reconcile
def find_charge(ctx: Context) -> Done[str] | NotDone:
    found = providers.find("charge", key=ctx.idempotency_key)
    return Done(found) if found else NotDone()


@charge.compensate(timeout=30, idempotent=True, rejects=Declined, try_again=Busy)
def refund(ctx: Context, order_id: str, result: str) -> None:
    providers.request("refund", order_id, result, key=ctx.idempotency_key)
