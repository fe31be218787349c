"""Wrong stubs, participants and flows fail at import."""

import pytest
from pydantic import BaseModel, SecretStr

import sagas
from sagas import DefinitionError, Flow, Saga


class Created(BaseModel):
    ref: str
    card: SecretStr


class Paid(BaseModel):
    charge: str


class Failed(BaseModel):
    reason: str


def nothing() -> None: ...


def stub(**options):
    return sagas.step(**{"remote": "billing.charge", "queue": "billing"} | options)(nothing)


def flow(**options):
    return Flow(
        "f", **{"starts": Created, "key": "ref", "completes": Paid, "fails": Failed} | options
    )


def returning(kind):
    def handler() -> kind: ...

    return handler


def names_a_charge(charge: str) -> None: ...


def twice(declare):
    declare(nothing)
    declare(lambda: None)


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: stub(remote="charge"), "its service, a dot"),
        (lambda: stub(queue=None), "name its service's queue"),
        (lambda: stub(atomic=True), "give its participant a barrier"),
        (lambda: stub(rejects=KeyError), "give its participant rejects"),
        (lambda: stub().compensate(nothing), "must name a command with remote="),
        (lambda: stub(settle=1).reconcile(nothing), "must name its command"),
        (
            lambda: sagas.step(settle=1)(nothing).reconcile(remote="a.b")(nothing),
            "cannot be remote",
        ),
        (lambda: sagas.participant(nothing), "give the command's name"),
        (lambda: sagas.participant("a.b", timeout=1)(nothing), "unknown option 'timeout'"),
        (lambda: sagas.participant("a.b", barrier=True), "must be a Barrier"),
        (lambda: twice(sagas.participant("a.twice")), "already has the handler"),
        (lambda: Saga("s", input=Created, key="ref", publish=["card"]).plan(), "holds a secret"),
        (lambda: flow(publish=["reff"]), "Did you mean 'ref'"),
        (lambda: flow(fails=Paid), "three events"),
        (lambda: flow(completes=Failed, fails=Paid), "Paid.charge would have no value"),
        (lambda: flow().subscribe("Created")(nothing), "must be a pydantic model"),
        (lambda: flow().subscribe(Created)(returning(str)), "must return events or None"),
        (lambda: flow().subscribe(Paid)(returning(Failed)), "only the flow emits"),
        (lambda: flow().subscribe(Created)(names_a_charge), "not a field of Created"),
        (lambda: flow().subscribe(Created, pivot=True)(nothing), "unknown option 'pivot'"),
        (lambda: twice(flow().subscribe(Created, name="x")), "already has a subscriber"),
    ],
)
def test_wrong_definitions(define, message):
    with pytest.raises(DefinitionError, match=message):
        define()
