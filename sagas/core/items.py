"""The operations of a large run. Its finished items stay in the store until one is needed, so
that a transition costs the same however many there are."""

from typing import Any

from sagas.core.run import is_item_name
from sagas.core.state import Operation


class NotLoaded(Exception):
    """Asks the caller to load this item, or with None all of them, and then to try again."""

    def __init__(self, name: str | None) -> None:
        self.name = name


class LazyItems(dict[str, Operation]):
    """The dictionary itself holds the operations that are always loaded, and the changed ones.

    An item may be newer than its run. Then the run's commit fails anyway.
    """

    def __init__(self, operations: dict[str, Operation]) -> None:
        super().__init__(operations)
        self.loaded: dict[str, Operation | None] = {}  # None for one that does not exist
        self.has_all = False

    def __missing__(self, name: str) -> Operation:
        if is_item_name(name) and name not in self.loaded and not self.has_all:
            raise NotLoaded(name)
        if found := self.loaded.get(name):
            return found
        raise KeyError(name)

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default

    def __contains__(self, name: object) -> bool:
        return self.get(str(name)) is not None

    def copy(self) -> "LazyItems":
        twin = LazyItems(self)
        twin.loaded, twin.has_all = self.loaded, self.has_all
        return twin


def whole(operations: dict[str, Operation]) -> dict[str, Operation]:
    if not isinstance(operations, LazyItems):
        return operations
    if not operations.has_all:
        raise NotLoaded(None)
    loaded = {name: each for name, each in operations.loaded.items() if each}
    return loaded | dict(operations.items())
