"""Calls one claim's handler as a worker or another service would."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from sqlalchemy import Engine as Database

from sagas.core.errors import NotFound, Refused
from sagas.core.events import Answer, Message, Outcome
from sagas.core.state import Attempt, Claim, Parent
from sagas.definition.calls import Call, bound_call, describe
from sagas.runtime import installation
from sagas.runtime.engine import Engine
from sagas.runtime.execution import call_atomically
from sagas.runtime.framework import Atomic, RollBack, guarded
from sagas.runtime.remote import commands, inbox, service
from sagas.store.reads import Snapshot
from sagas.testing.memory import no_database


def participant_for(message: Message) -> service.Served:
    if message.remote not in service.served:
        raise NotFound(
            f"{message.remote} has no participant in this process; import its module, or declare "
            "a fake with @sagas.participant"
        )
    return service.served[message.remote]


class Calling:
    def __init__(
        self,
        engine: Engine,
        database: Database | None,
        snapshot: Snapshot,
        message: Message,
        claim: Claim,
    ) -> None:
        self._engine, self._database, self._snapshot = engine, database, snapshot
        self._message, self._claim = message, claim
        self.atomic = isinstance(claim, Attempt) and claim.atomic
        self.call: Call | None = None

    def __call__(self, commit: Callable[[Answer], None]) -> Answer:
        """`commit` is called inside an atomic operation's transaction, and may raise to undo it."""
        engine, run, name = self._engine, self._snapshot.run, self._message.operation
        framework = installation.framework()
        with framework.around_handler():
            if self._message.remote:
                return self._remotely()
            try:
                saga, storage = engine.sagas[run.plan.saga], engine.settings.storage
                call = bound_call(saga, storage, run, self._snapshot.input, name, self._claim)
            except Exception as error:
                return Answer(Outcome.UNBOUND, describe(error))
            self.call = call
            if not self.atomic:
                return framework.call(call, framework.finish_in_test)
            step = run.plan.action(name)
            with (
                suppress(RollBack, Refused),
                self._transaction(bool(step and step.child)) as atomic,
            ):
                answer = call_atomically(call, atomic, Parent(run.id, name), engine.own_link())
                if answer.outcome is not Outcome.DONE:
                    raise RollBack
                commit(answer)
            return answer

    def _remotely(self) -> Answer:
        engine, message = self._engine, self._message
        served = participant_for(message)
        grant = inbox.grant_for(self._snapshot.run, message.operation, self._claim)
        try:
            command = commands.command_for(engine, self._snapshot, message)
            self.call = service.bound(engine.settings.services, served.participant, command, grant)
        except Exception as error:
            return Answer(Outcome.UNBOUND, describe(error))
        if served.barrier and not message.lookup:
            answer = served.barrier.run(self.call, grant)
        else:
            framework = installation.framework()
            answer = framework.call(self.call, framework.finish_in_test)
        return inbox.reported(engine, command.address, answer)

    @contextmanager
    def _transaction(self, only_starts_a_child: bool) -> Iterator[Atomic]:
        own: AbstractContextManager[Atomic] | None = None
        if self._database and not only_starts_a_child:
            with self._database.begin() as connection, guarded(connection) as atomic:
                yield atomic
        elif not only_starts_a_child and (own := installation.framework().own_transaction()):
            with own as atomic:
                yield atomic
        else:
            yield Atomic(_NoConnection(), no_database)


class _NoConnection:
    def __getattr__(self, name: str) -> Any:
        return no_database()
