"""Every part of the store, on one database."""

from collections.abc import Callable

from sagas.core.plan import Plan
from sagas.store.awaited import Awaited
from sagas.store.commits import Commits
from sagas.store.counters import Counters
from sagas.store.database import Database
from sagas.store.eras import Eras
from sagas.store.leases import Leases
from sagas.store.limits import Limits
from sagas.store.locks import Locks
from sagas.store.outbox import Outbox
from sagas.store.queries import Queries
from sagas.store.reads import Reads
from sagas.store.subscriptions import Subscriptions
from sagas.store.upkeep import Upkeep
from sagas.store.work import ReadyWork


class Store:
    def __init__(self, database: Database, deployed: Callable[[Plan], Plan]) -> None:
        self.database, self.checked = database, False
        self.reads = Reads(database, deployed)
        self.commits = Commits(database)
        self.awaited = Awaited(database)
        self.work = ReadyWork(database, self.reads)
        self.eras = Eras(database)
        self.outbox = Outbox(database)
        self.leases = Leases(database)
        self.locks = Locks(database)
        self.limits = Limits(database)
        self.subscriptions = Subscriptions(database)
        self.counters = Counters(database)
        self.queries = Queries(database)
        self.upkeep = Upkeep(database)
