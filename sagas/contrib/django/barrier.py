from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from django.db import DEFAULT_DB_ALIAS, transaction

from sagas.contrib.django.framework import atomic_on, drop_stale_connections, durable_transaction
from sagas.runtime.remote.barrier import BaseBarrier, Transaction


class Barrier(BaseBarrier):
    """A `sagas.Barrier` for a participant that writes through Django's ORM.

    `using` names the database in `DATABASES`. You need not add anything to `INSTALLED_APPS`.
    """

    def __init__(self, using: str = DEFAULT_DB_ALIAS) -> None:
        self._alias = using

    @contextmanager
    def _transaction(self) -> Iterator[Transaction]:
        drop_stale_connections()
        with durable_transaction(self._alias):
            yield Transaction(atomic_on(self._alias), partial(transaction.atomic, self._alias))
