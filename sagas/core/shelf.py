"""The operations of a run that fans out. Finished items stay in the store until one is asked for,
so that a transition costs the same however many there are."""

from collections.abc import Callable, Iterable
from typing import Any

from sagas.core.plan import COMPENSATE, action_of
from sagas.core.state import Operation

# Gives the items that have these names or, for None, all of them.
Fetch = Callable[[list[str] | None], Iterable[Operation]]


class Shelved(dict[str, Operation]):
    """What it fetches may be newer than the run, and then the run's commit fails anyway."""

    def __init__(self, loaded: dict[str, Operation], fetch: Fetch) -> None:
        super().__init__(loaded)
        self._fetch = fetch
        self._fetched: dict[str, Operation | None] = {}

    def __missing__(self, name: str) -> Operation:
        if "[" in name and name not in self._fetched:
            pair = [action_of(name), action_of(name) + COMPENSATE]
            self._fetched |= dict.fromkeys(pair) | {each.name: each for each in self._fetch(pair)}
        if found := self._fetched.get(name):
            return found
        raise KeyError(name)

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default

    def __contains__(self, name: object) -> bool:
        return self.get(str(name)) is not None

    def copy(self) -> "Shelved":
        twin = Shelved(self, self._fetch)
        twin._fetched = self._fetched
        return twin


def whole(operations: dict[str, Operation]) -> dict[str, Operation]:
    if isinstance(operations, Shelved) and any(each.begun for each in operations.values()):
        return {each.name: each for each in operations._fetch(None)} | dict(operations.items())
    return operations
