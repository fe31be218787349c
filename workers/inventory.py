"""The warehouse remembers idempotency keys, so a request in doubt can simply be sent again."""

import sagas
from sagas import Context
from workers import providers
from workers.providers import Busy, Declined


@sagas.step(queue="inventory", timeout=30, idempotent=True, rejects=Declined, try_again=Busy)
def reserve(ctx: Context, order_id: str, items: list[str]) -> str:
    return providers.request("reserve", order_id, ", ".join(items), key=ctx.idempotency_key)


@reserve.compensate(timeout=30, idempotent=True, rejects=Declined, try_again=Busy)
def release(ctx: Context, order_id: str, result: str) -> None:
    providers.request("release", order_id, result, key=ctx.idempotency_key)
