"""Runs as an operator finds them. Each function makes one in the sandbox, and returns it."""

from decimal import Decimal
from typing import Literal

from pydantic import BaseModel, Field, SecretStr

import sagas
from sagas import Accepted, Again, Finish, Rejected, Saga

HOSTILE = "<img src=x onerror=alert(1)>"


class Job(BaseModel):
    order_id: str
    guests: list[str] = []
    pins: list[SecretStr] = []


class Address(BaseModel):
    city: str


class Approval(BaseModel):
    by: str = Field(description="Who has looked at it.")
    cents: int = Field(gt=0)
    rate: Decimal
    urgent: bool
    desk: Literal["risk", "sales"]
    pin: SecretStr
    address: Address
    note: str | None = None
    tags: list[str] = []


class Charge(BaseModel):
    id: str
    cents: int = Field(gt=0)


def add(saga, name, undone=True, **options):
    step = saga.step(name=name, **options)(lambda: None)
    if undone:
        step.compensate(lambda: None)
    return step


def new(name, **options):
    return Saga(name, input=Job, key="order_id", **options)


def settled(sandbox, saga, key="o-1", priority=3, **fields):
    run = saga.start({"order_id": key, **fields}, priority=priority)
    sandbox.advance(0)
    return run


def fan_out(sandbox, fallback=False, key="o-1", **options):
    """Of 200 guests, the one at 187 is rejected."""
    saga = new("rooms")

    @saga.step(each={"guest": "guests"}, concurrency=8, **options)
    def room(guest: str) -> None:
        if guest == HOSTILE:
            raise Rejected("no vacancy")

    room.compensate(lambda: None)
    if fallback:

        @room.fallback
        def hostel(guest: str) -> None: ...

    add(saga, "pay")
    guests = [HOSTILE if n == 187 else f"guest-{n}" for n in range(200)]
    return settled(sandbox, saga, key, guests=guests)


def lost_charge(sandbox, name="lost", start=True, **options):
    """Parked, with one step that can be undone and one that cannot."""
    saga = new(name)
    add(saga, "reserve")
    add(saga, "email", undone=False)

    @saga.step(settle=60, **options)
    def charge() -> Charge:
        raise TimeoutError

    charge.compensate(lambda: None)
    add(saga, "ship")
    return settled(sandbox, saga) if start else saga


def children(sandbox, count=30):
    """A child run for each guest. Each is parked."""
    saga = new("parent")
    child = lost_charge(sandbox, "child", start=False)
    saga.add(child, each={"order_id": "guests"}, concurrency=count)
    return settled(sandbox, saga, guests=[f"guest-{n}" for n in range(count)])


def approval(sandbox):
    saga = new("approved", deadline=7200)
    add(saga, "reserve")
    saga.signal("approval", Approval, timeout=3600)
    add(saga, "ship")
    return settled(sandbox, saga, priority=1)


def rounds(sandbox):
    saga = new("dunning")

    @saga.step(rounds=4)
    def collect() -> None:
        raise Again(3600)

    add(saga, "thank")
    return settled(sandbox, saga)


def accepted(sandbox):
    """Its first way to pay is rejected, and its second waits for a reply."""
    saga = new("checkout")

    @saga.step
    def card() -> None:
        raise Rejected("declined", code="no_funds")

    @card.fallback
    def transfer() -> Accepted | None:
        return Accepted(within=600)

    transfer.void(lambda: None)
    add(saga, "ship")
    return settled(sandbox, saga)


def unknown_round(sandbox):
    saga = new("polling")

    @saga.step(rounds=3, settle=0)
    def poll(ctx: sagas.Context) -> str | Finish[str]:
        raise TimeoutError

    add(saga, "ship")
    return settled(sandbox, saga)


def locked(sandbox):
    """The run that holds a lock, and the one behind it."""
    saga = new("transfer", locks=["guest:{guests}"])
    saga.signal("go")
    return [settled(sandbox, saga, key, guests=["ann"]) for key in ("first", "second")]


class Reserved(BaseModel):
    shelf: str


class Fulfilled(BaseModel):
    tracking: str


class Abandoned(BaseModel):
    pass


def flow(sandbox, parks=True):
    made = sagas.Flow("flow", starts=Job, key="order_id", completes=Fulfilled, fails=Abandoned)

    @made.subscribe(Job)
    def reserve() -> Reserved:
        return Reserved(shelf="a")

    reserve.compensate(lambda: None)
    if parks:

        @made.subscribe(Reserved, settle=0)
        def ship() -> Fulfilled:
            raise TimeoutError

    return settled(sandbox, made)
