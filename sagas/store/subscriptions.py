"""Who subscribes to each flow. Services say so themselves, as no process knows them all."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from sqlalchemy import bindparam, delete, select

from sagas.core.plan import Subscription
from sagas.store import records
from sagas.store.database import Database, Execute, executing
from sagas.store.tables import subscriptions

_load = lru_cache(maxsize=1024)(records.SUBSCRIPTION.load)


class Subscriptions:
    def __init__(self, database: Database) -> None:
        self._database, row = database, subscriptions.c
        self._of_flow = (
            select(row.owner, row.body).where(row.flow == bindparam("flow_name")).order_by(row.name)
        )

    def of(self, flow: str, execute: Execute | None = None) -> list[tuple[str, Subscription]]:
        """Each with its owner."""
        rows = (execute or self._database.execute)(self._of_flow, {"flow_name": flow})
        return [(owner, _load(body)) for owner, body in rows]

    def replace(self, flow: str, by_owner: Mapping[str, Sequence[Subscription]]) -> None:
        row = subscriptions.c
        with self._database.transaction() as connection:
            # Workers start together, and would otherwise deadlock over each other's rows.
            self._database.dialect.take_turn(execute := executing(connection))
            execute(delete(subscriptions).where(row.flow == flow, row.owner.in_(by_owner)), {})
            for owner, own in by_owner.items():
                for each in own:
                    values = {"owner": owner, "body": records.SUBSCRIPTION.dump(each)}
                    insert = self._database.dialect.insert(subscriptions)
                    insert = insert.values(flow=flow, name=each.name, **values)
                    execute(
                        insert.on_conflict_do_update(index_elements=["flow", "name"], set_=values),
                        {},
                    )

    def remove(self, flow: str, name: str) -> bool:
        row = subscriptions.c
        statement = delete(subscriptions).where(row.flow == flow, row.name == name)
        return bool(self._database.execute(statement.returning(row.name), {}))
