"""Who subscribes to each flow. Services say so themselves, as no process knows them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from sqlalchemy import bindparam, delete, insert, select

from sagas.core.plan import Subscription
from sagas.store import records
from sagas.store.database import Database, Execute, storable
from sagas.store.tables import subscriptions


@dataclass(frozen=True)
class Owner:
    """The code that recorded a subscriber. A row from 0.1.0 has only the place."""

    place: str  # its app, module and queue
    active: tuple[str, ...] = ()
    retired: tuple[str, ...] = ()

    @property
    def names(self) -> set[str]:
        return {*self.active, *self.retired}


class Registration(NamedTuple):
    owner: Owner
    subscription: Subscription


_OWNER: records.Format[Owner] = records.Format(Owner)


@lru_cache(maxsize=1024)
def _load(owner: str, body: str) -> Registration:
    found = _OWNER.load(owner) if owner.startswith("{") else Owner(owner)
    return Registration(found, records.SUBSCRIPTION.load(body))


class Subscriptions:
    def __init__(self, database: Database) -> None:
        self._database, row = database, subscriptions.c
        of_flow = row.flow == bindparam("flow_name")
        self._of_flow = select(row.owner, row.body).where(of_flow).order_by(row.name)
        named = row.name == bindparam("subscriber")
        self._remove = delete(subscriptions).where(of_flow, named).returning(row.name)

    def of(self, flow: str, execute: Execute | None = None) -> list[Registration]:
        rows = (execute or self._database.execute)(self._of_flow, {"flow_name": storable(flow)})
        return [_load(owner, body) for owner, body in rows]

    def revise(
        self, flow: str, revised: Callable[[list[Registration]], Sequence[Registration]]
    ) -> None:
        """`revised` is given the flow's subscribers, and returns all that it is to have."""
        with self._database.writing() as execute:
            # Workers start together, and would otherwise deadlock over each other's rows.
            self._database.dialect.take_turn(execute)
            after = revised(before := self.of(flow, execute))
            for _, gone in (each for each in before if each not in after):
                self.remove(flow, gone.name, execute)
            for owner, new in (each for each in after if each not in before):
                values = {"owner": _OWNER.dump(owner), "body": records.SUBSCRIPTION.dump(new)}
                execute(insert(subscriptions).values(flow=flow, name=new.name, **values), {})

    def remove(self, flow: str, name: str, execute: Execute | None = None) -> bool:
        values = {"flow_name": storable(flow), "subscriber": storable(name)}
        return bool((execute or self._database.execute)(self._remove, values))
