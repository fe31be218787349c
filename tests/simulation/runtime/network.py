"""The way to the database. Other threads run before and after each statement, and it may fail.

The server runs a statement at one instant. Its locks last until its commit, which may come later.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf

from greenlet import getcurrent
from sqlalchemy import exc, text

from sagas.store import commits
from sagas.store.database import STATEMENT_SECONDS
from sagas.store.failures import is_lock_timeout
from tests.simulation.runtime.kernel import Condition
from tests.simulation.runtime.patches import future, monotonic

_SAVE, _UNDO, _ROLL_BACK = map(text, ("SAVEPOINT tried", "ROLLBACK TO tried", "ROLLBACK"))
_LOCK_TIMEOUTS = {"1s": 1, "50ms": 0.05}


def unavailable():
    return exc.OperationalError(None, None, ConnectionError())


@dataclass(eq=False)
class Transaction:
    execute: object = None
    idle: float = inf  # seconds, after which the server ends it
    statements: int = 0
    on_commit: list = field(default_factory=list)


class Network:
    def __init__(self, world, server, patch):
        self._world, self._kernel, self._server = world, world.kernel, server
        self._backend = self._kernel.process("database")
        self._open, self._unlocked = {}, Condition(self._kernel)  # transactions by thread
        self._changes, self.statements = {}, 0
        carried_rows = commits.carried_rows

        def noting(changes):
            self._changes[getcurrent()] = changes
            return carried_rows(changes)

        patch.setattr(commits, "carried_rows", noting)
        own = {"execute": self.execute, "heartbeat": self.execute, "timer": monotonic}
        own |= {"writing": self.writing, "limit_idling": self._limit_idling}
        for name, value in own.items():
            patch.setattr(server.database, name, value)

    @property
    def transaction(self):
        return self._open.get(getcurrent())

    def execute(self, statement, values):
        if self.transaction and not self._server.has_row_locks:
            return self._run(self.transaction, statement, values, ())
        faults, changes = self._world.faults, self._changes_in(values)
        request, is_commit = (statement, values, changes), bool(changes)
        self._travel(is_commit)
        fault = faults.of_statement(is_commit)
        if fault == "arrives late":
            self._on_server(faults.delay(), 0, *request)
        if fault in ("fails", "arrives late"):
            raise unavailable()
        if fault == "is sent again":  # as `Database` does when a connection breaks
            self._in_transaction(0, *request)
            self._travel(is_commit)
        if fault == "commits slowly" and self._server.has_row_locks:
            rows = self._on_server(0, faults.delay(), *request).result()
        else:
            rows = self._in_transaction(0, *request)
        self._travel(is_commit)
        if fault == "is not acknowledged":
            raise unavailable()
        return rows

    @contextmanager
    def writing(self):
        """SQLite has one write lock, so there nothing else runs until the commit."""
        self._travel(True)
        fault = self._world.faults.of_statement(True)
        with self._begin() as transaction:

            def execute(statement, values):
                changes = self._changes_in(values)
                self._go_on(transaction)
                return self._run(transaction, statement, values, changes)

            yield execute
            self._go_on(transaction)
            if fault == "fails":
                raise unavailable()
        self._travel(True)
        if fault == "is not acknowledged":
            raise unavailable()

    def _changes_in(self, values):
        changes = self._changes.pop(getcurrent(), ()) if "runs" in values else ()
        return [(each, getcurrent().process) for each in changes]

    def _travel(self, is_commit):
        self._world.faults.strike(0.015 if is_commit else 0.001)
        self._kernel.sleep(self._world.latency())
        if self._world.faults.is_cut_off():
            self._kernel.sleep(self._world.random.choice([0.001, 0.001, STATEMENT_SECONDS / 2]))
            raise unavailable()

    def _go_on(self, transaction):
        if not self._server.has_row_locks:
            return
        transaction.statements = number = transaction.statements + 1

        def end_if_idle():
            if transaction.statements == number and transaction.execute:
                self._world.log("the database ends an idle transaction")
                transaction.execute(_ROLL_BACK, {})
                transaction.execute = None
                self._unlocked.notify_all()

        self._kernel.after(transaction.idle, end_if_idle)
        self._travel(True)
        if not transaction.execute:
            raise unavailable()

    def _limit_idling(self, execute, seconds):
        self.transaction.idle = seconds

    @contextmanager
    def _begin(self):
        self._open[getcurrent()] = transaction = Transaction()
        try:
            with self._server.writing() as execute:
                transaction.execute = (
                    execute if self._server.has_row_locks else self._server.execute
                )
                yield transaction
        finally:
            transaction.execute = None
            del self._open[getcurrent()]
            self._unlocked.notify_all()
        self._committed(transaction)

    def _committed(self, transaction):
        with self._kernel.checked():
            for action in transaction.on_commit:
                action()

    def _on_server(self, before, before_commit, *request):
        """It goes on whatever becomes of the client."""
        outcome = future(self._kernel)

        def serve():
            self._kernel.sleep(before)
            try:
                outcome.set_result(self._in_transaction(before_commit, *request))
            except exc.DBAPIError as error:
                outcome.set_exception(error)

        self._backend.spawn(serve)
        return outcome

    def _in_transaction(self, before_commit, *request):
        if not before_commit:
            rows = self._run(alone := Transaction(self._server.execute), *request)
            self._committed(alone)
            return rows
        with self._begin() as transaction:
            rows = self._run(transaction, *request)
            self._kernel.sleep(before_commit)
        return rows

    def _run(self, transaction, statement, values, changes):
        """A statement that meets a lock is undone, and runs again once that may be free."""
        patience = _LOCK_TIMEOUTS[values["lock_timeout"]] if values.get("lock_timeout") else None
        until = self._kernel.now + (patience or STATEMENT_SECONDS)
        values, self.statements = {**values, "lock_timeout": None}, self.statements + 1
        while True:
            if not transaction.execute:
                raise unavailable()
            self._server.set_clock(self._kernel.now)
            if is_saved := transaction is self.transaction and len(self._open) > 1:
                transaction.execute(_SAVE, {})
            try:
                rows = transaction.execute(statement, values)
                break
            except exc.OperationalError as error:
                if not is_lock_timeout(error):
                    self._kernel.fail(error)
                if is_saved:
                    transaction.execute(_UNDO, {})
                if self._kernel.now >= until:
                    raise (error if patience else unavailable()) from None
            self._unlocked.wait(until - self._kernel.now)
        written = {row[0] for row in rows} if changes else ()
        with self._kernel.checked():
            transaction.on_commit += [
                self._world.note_write(*each) for each in changes if each[0].run.id in written
            ]
        # The order of rows depends on where they lie, which no seed decides.
        return sorted(rows, key=lambda row: repr(row[:2]))
