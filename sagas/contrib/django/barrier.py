from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from django.db import DEFAULT_DB_ALIAS, transaction

from sagas.contrib.django.framework import atomic_on, drop_stale_connections, durable_transaction
from sagas.runtime.remote.barrier import BaseBarrier, Transaction


class Barrier(BaseBarrier):
    """For a participant that writes through the ORM. It needs no entry in INSTALLED_APPS."""

    def __init__(self, using: str = DEFAULT_DB_ALIAS) -> None:
        self._alias = using

    @contextmanager
    def _transaction(self) -> Iterator[Transaction]:
        drop_stale_connections()
        with durable_transaction(self._alias):
            yield Transaction(atomic_on(self._alias), partial(transaction.atomic, self._alias))
