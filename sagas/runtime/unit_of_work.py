"""How calling code reaches the saga database: on our own connections, or in its transaction."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sqlalchemy.exc import DBAPIError

from sagas.core.errors import Refused
from sagas.core.events import Event
from sagas.runtime.engine import Committed, Engine, Proposal
from sagas.store.changes import NewRun
from sagas.store.database import Execute
from sagas.store.failures import is_lock_timeout
from sagas.store.reads import LONG
from sagas.store.records import PlanRecord

_KEY_PAUSES = (0, 0.01, 0.05, 0.1, 0.2, 0.4, *[1] * 14)  # seconds, before each try


class UnitOfWork:
    """Our own connections, on which each change commits at once."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @property
    def execute(self) -> Execute:
        return self.engine.database.execute

    @property
    def search(self) -> Execute:
        """For an operator's questions about many runs."""
        return self.engine.database.search

    @property
    def in_transaction(self) -> bool:
        """Whether what is written now commits only when the caller says so."""
        return False

    @property
    def is_async(self) -> bool:
        """Whether it is an open transaction of an async driver, which only its loop can use."""
        return False

    def hides(self, run_id: str) -> bool:
        """Whether the open transaction keeps this run and the workers from seeing each other."""
        return self.in_transaction

    @contextmanager
    def writing(self, several: bool) -> Iterator[Execute]:
        """One write of the store, or several, all or nothing."""
        if several or not self.engine.database.dialect.chains_writes:
            with self.engine.database.writing() as execute:
                yield execute
        else:
            yield self.execute

    def create(self, plan: PlanRecord, new: Sequence[NewRun], execute: Execute) -> dict[str, float]:
        """Single starts that commit by themselves share a statement with others at that moment.

        While an open transaction has its key, one tries again, and holds no connection meanwhile.
        """
        engine = self.engine
        if execute is not engine.database.execute:
            return engine.store.commits.create(plan, new, execute)
        for pause in _KEY_PAUSES:
            if pause:
                time.sleep(pause)
            try:
                if not pause and len(new[0].change.before.input) < LONG:
                    return engine.shared_starts()((plan, new))
                return engine.store.commits.create(plan, new, execute, patient=False)
            except DBAPIError as error:
                if not is_lock_timeout(error):
                    raise
        raise Refused(
            f"another transaction has started this {plan.plan.saga} key, and is still open after "
            f"{sum(_KEY_PAUSES):.0f} s; start it again once that has ended"
        )

    def after_commit(self, committed: Sequence[Committed]) -> None:
        self.engine.announce(committed)

    def apply(self, run_id: str, event: Event) -> Committed:
        with self.writing(several=False) as execute:
            committed = self.engine.commit(run_id, [Proposal(event)], execute=execute)
        self.after_commit([committed])
        return committed


class InsideOperation(UnitOfWork):
    """The transaction of an atomic operation, whose worker announces what it has committed."""

    def __init__(self, engine: Engine, execute: Execute) -> None:
        super().__init__(engine)
        self._execute = execute
        self.committed: list[Committed] = []

    @contextmanager
    def writing(self, several: bool) -> Iterator[Execute]:
        yield self._execute

    def after_commit(self, committed: Sequence[Committed]) -> None:
        self.committed += committed
