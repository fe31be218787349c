"""How calling code reaches the saga database: on our own connections, or in its transaction."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from sagas.core.events import Effects
from sagas.core.state import RunState
from sagas.store.database import Execute, executing
from sagas.store.reads import Snapshot

if TYPE_CHECKING:
    from sagas.runtime.engine import Engine


class Committed(NamedTuple):
    run: RunState
    effects: Effects
    at: float

    @classmethod
    def of(cls, after: Snapshot, effects: Effects) -> "Committed":
        return cls(after.run, effects, after.now)


class Link:
    """Our own connections, on which each change commits at once."""

    def __init__(self, engine: "Engine") -> None:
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
    def hears_of_commit(self) -> bool:
        """If not, messages are stored as unsent, so that the next sweep picks them up."""
        return True

    def hides(self, run_id: str) -> bool:
        """Whether the open transaction keeps this run and the workers from seeing each other."""
        return self.in_transaction

    @contextmanager
    def writing(self, several: bool) -> Iterator[Execute]:
        """One write of the store, or several, all or nothing."""
        if several or not self.engine.database.dialect.chains_writes:
            with self.engine.database.transaction() as connection:
                yield executing(connection)
        else:
            yield self.execute

    def after_commit(self, committed: Sequence[Committed]) -> None:
        self.engine.announce(committed)


class Inside(Link):
    """The transaction of an atomic operation, whose worker announces what it has committed."""

    def __init__(self, engine: "Engine", execute: Execute) -> None:
        super().__init__(engine)
        self._execute = execute
        self.committed: list[Committed] = []

    @contextmanager
    def writing(self, several: bool) -> Iterator[Execute]:
        yield self._execute

    def after_commit(self, committed: Sequence[Committed]) -> None:
        self.committed += committed
