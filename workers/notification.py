"""An email that fails must not undo a shipped order, so the confirmation is best effort."""

import sagas
from sagas import Context
from workers import providers
from workers.providers import Busy, Declined


@sagas.step(
    queue="notifications",
    timeout=30,
    best_effort=True,
    idempotent=True,
    rejects=Declined,
    try_again=Busy,
)
def send_confirmation(ctx: Context, order_id: str, email: str) -> None:
    providers.request("confirm", order_id, email, key=ctx.idempotency_key)


@send_confirmation.compensate(timeout=30, idempotent=True, try_again=Busy)
def send_cancellation_notice(ctx: Context, order_id: str, email: str) -> None:
    providers.request("cancellation_notice", order_id, email, key=ctx.idempotency_key)


def page_on_call(ctx: Context, order_id: str) -> None:
    providers.request("page", order_id, f"run {ctx.run_id}", key=ctx.idempotency_key)
