"""What the tests' own process and the orchestrator define."""

from pydantic import BaseModel, SecretStr

from sagas import Accepted, Context, Done, Flow, NotDone, Retry, Saga
from tests.apps.client import call
from tests.apps.orders import KEYED, USUAL, Order, Receipt

QUICK = {"retry": Retry(3, delay=0.1), "settle": 0.3}
QUEUES = {"stock": "inventory", "billing": "payments", "parcels": "shipping"}


def remote(name, reconciled=True, **charge_options):
    saga = Saga(name, input=Order, key="order_id", publish=["order_id", "reserve"])
    keyed = QUICK | {"idempotent": True}

    @saga.step(remote="stock.reserve", queue=QUEUES["stock"], **keyed)
    def reserve(order_id: str) -> str: ...

    @reserve.compensate(remote="stock.release", **keyed)
    def release(order_id: str, result: str) -> None: ...

    @saga.step(**{"remote": "billing.charge", "queue": QUEUES["billing"]} | QUICK | charge_options)
    def charge(order_id: str, cents: int, card: SecretStr) -> Receipt: ...

    if reconciled:

        @charge.reconcile(remote="billing.find")
        def find_charge(order_id: str) -> Done[Receipt] | NotDone: ...

    @charge.compensate(remote="billing.refund", **keyed)
    def refund(order_id: str, result: Receipt) -> None: ...

    @saga.step(remote="parcels.ship", queue=QUEUES["parcels"], **keyed)
    def ship(order_id: str, address: str) -> str: ...

    @saga.step(**KEYED, best_effort=True)
    def confirm(ctx: Context, order_id: str, charge: Receipt) -> None:
        call("confirm", ctx, order_id, charge.voucher.get_secret_value(), honours_key=True)

    return saga


def guarded(name, timeout):
    """Not declared idempotent: the service's barrier is what makes a resend safe."""
    saga = Saga(name, input=Order, key="order_id")

    @saga.step(remote="books.debit", queue="payments", **QUICK | {"timeout": timeout})
    def debit(order_id: str, cents: int) -> int: ...

    @debit.compensate(remote="books.credit", **QUICK)
    def credit(order_id: str, result: int) -> None: ...

    @saga.step(**USUAL)
    def ship(ctx: Context, order_id: str) -> None:
        call("ship", ctx, order_id)

    return saga


def webhook(name, within):
    saga = Saga(name, input=Order, key="order_id")

    @saga.step(**USUAL)
    def charge(ctx: Context, order_id: str) -> int | Accepted:
        call("charge", ctx, order_id)
        return Accepted(within=within)

    @charge.compensate(**KEYED)
    def refund(ctx: Context, order_id: str, result: int) -> None:
        call("refund", ctx, order_id, result)

    @saga.step(**USUAL)
    def ship(ctx: Context, order_id: str, charge: int) -> None:
        call("ship", ctx, order_id, charge)

    return saga


class OrderCreated(Order):
    pass


class InventoryReserved(BaseModel):
    reservation: str


class PaymentProcessed(BaseModel):
    receipt: Receipt


class PaymentFailed(BaseModel):
    reason: str


class ShipmentCreated(BaseModel):
    pass


class ShipmentFailed(BaseModel):
    pass


class OrderFulfilled(BaseModel):
    pass


class OrderFailed(BaseModel):
    order_id: str
    reason: str


class ParcelSigned(BaseModel):
    order_id: str
    by: str


def flow(name, **options):
    events = {"starts": OrderCreated, "completes": OrderFulfilled, "fails": OrderFailed}
    return Flow(name, key="order_id", **events, **options)


def define():
    every = [
        remote("remote"),
        remote("remote_hasty", timeout=2),
        remote("remote_blind", reconciled=False, timeout=2),
        remote("remote_later", remote="billing.accept"),
        remote("remote_mismatched", remote="billing.greedy"),
        remote("remote_unserved", remote="billing.missing"),
        remote("remote_limited", max_in_flight=2),
        guarded("guarded", timeout=60),
        guarded("guarded_hasty", timeout=2),
        webhook("webhook", within=3600),
        webhook("webhook_hasty", within=0.5),
        flow("checkout"),
        flow("checkout_hasty", deadline=2),
    ]
    return {each.name: each for each in every}
