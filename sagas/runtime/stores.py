"""Every part of the store, on one database."""

from collections.abc import Callable

from sagas.core.plan import Plan
from sagas.runtime.settings import Settings
from sagas.store.commits import Commits
from sagas.store.connecting import Connecting
from sagas.store.database import Database
from sagas.store.gates import Gates
from sagas.store.liveness import Liveness
from sagas.store.locks import Locks
from sagas.store.outbox import Outbox
from sagas.store.queries import Queries
from sagas.store.reads import Reads
from sagas.store.subscriptions import Subscriptions
from sagas.store.tallies import Tallies
from sagas.store.upkeep import Upkeep


class Store:
    def __init__(
        self, url: str, connecting: Connecting, settings: Settings, deployed: Callable[[Plan], Plan]
    ) -> None:
        self.url, self.checked = url, False
        self.database = database = Database(url, connecting)
        self.reads = Reads(database, deployed)
        self.commits = Commits(database, settings.resend_after)
        self.outbox = Outbox(database, settings.resend_after, settings.sweep_interval)
        self.liveness = Liveness(database)
        self.subscriptions = Subscriptions(database)
        self.locks = Locks(database)
        self.queries = Queries(database)
        self.tallies = Tallies(database)
        self.upkeep = Upkeep(database)
        self.gates = Gates(database)
