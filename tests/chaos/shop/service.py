"""Another service, which shares only the broker."""

import sagas
from sagas import Context, Done, NotDone
from tests.chaos.shop.client import look_up, make_app, perform

app = make_app()


@sagas.participant("stock.reserve")
def reserve(ctx: Context, ref: str) -> None:
    perform(ctx, ref, "reserve")


@sagas.participant("stock.release")
def release(ctx: Context, ref: str) -> None:
    perform(ctx, ref, "undo reserve")


@sagas.participant("billing.charge")
def charge(ctx: Context, ref: str) -> None:
    perform(ctx, ref, "charge", honours_key=False)


@sagas.participant("billing.find")
def find(ctx: Context, ref: str) -> Done[None] | NotDone:
    return look_up(ctx, ref, "charge")


@sagas.participant("billing.refund")
def refund(ctx: Context, ref: str) -> None:
    perform(ctx, ref, "undo charge")
