"""What Django does not tell of a transaction: when it began, and that it was lost to an error."""

import sys
from collections.abc import Callable
from functools import partial
from itertools import count
from math import inf
from typing import Any

from django.db.backends.signals import connection_created

from sagas.runtime.joining import is_aborted, lost_to_an_error

_clock = count(1)


class _Blocks(list[Any]):
    """A connection's `atomic_blocks`, with the moment at which each depth was entered."""

    def __init__(self, blocks: list[Any]) -> None:
        super().__init__(blocks)
        self.entered: dict[int, int] = {}

    def append(self, block: Any) -> None:
        self.entered[len(self)] = next(_clock)
        super().append(block)


def _blocks(connection: Any, **_: Any) -> _Blocks:
    if not isinstance(blocks := connection.atomic_blocks, _Blocks):
        blocks = connection.atomic_blocks = _Blocks(blocks)
    return blocks


def began(connection: Any) -> float:
    """Lower for the outer of two transactions, and `inf` for none. A TestCase's own is none."""
    if connection.in_atomic_block:
        autocommits = connection.commit_on_exit
    elif connection.connection is None:
        autocommits = connection.settings_dict["AUTOCOMMIT"]
    else:
        autocommits = connection.autocommit
    if not autocommits:
        return -inf
    blocks = _blocks(connection)
    depths = (depth for depth, each in enumerate(blocks) if not each._from_testcase)
    return min((blocks.entered.get(depth, 0) for depth in depths), default=inf)


class Written:
    """An `on_commit` hook that stands for a write of ours. Django drops it with that write."""


def guard(connection: Any) -> None:
    """After a write of ours, so that an error that was caught cannot undo it in silence."""
    if not hasattr(connection, "sagas_guard"):
        connection.sagas_guard = _Guard(connection)
    connection.sagas_guard.has_written = True


class _Guard:
    """Wraps the methods that end a transaction, as Django has no signal for that."""

    def __init__(self, connection: Any) -> None:
        self._connection, self.has_written, self._is_asked = connection, False, False
        connection.commit = partial(self._commit, connection.commit, connection.rollback)
        connection.rollback = partial(self._rollback, connection.rollback)
        connection.savepoint_rollback = partial(self._undo, connection.savepoint_rollback)
        connection.set_rollback = partial(self._set_rollback, connection.set_rollback)

    def _commit(self, commit: Callable[[], None], rollback: Callable[[], None]) -> None:
        has_written, self.has_written = self.has_written, False
        if has_written and is_aborted(self._connection.connection):
            rollback()
            raise lost_to_an_error()
        commit()

    def _rollback(self, rollback: Callable[[], None]) -> None:
        self.has_written = False
        self._is_asked |= not self._connection.commit_on_exit  # then no block made this call
        self._undo(rollback)

    def _set_rollback(self, set_rollback: Callable[[bool], None], rollback: bool) -> None:
        set_rollback(rollback)
        self._is_asked = rollback

    def _undo(self, undo: Callable[..., None], *savepoint: str) -> None:
        """After the ORM has met an error, a block that is left normally rolls back."""
        is_asked, self._is_asked, before = self._is_asked, False, self._writes()
        undo(*savepoint)
        if self._writes() < before and not is_asked and sys.exception() is None:
            raise lost_to_an_error()

    def _writes(self) -> int:
        return sum(isinstance(hook, Written) for _, hook, *_ in self._connection.run_on_commit)


connection_created.connect(_blocks)
