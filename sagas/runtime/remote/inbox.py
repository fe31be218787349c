"""Answers other services from a thread outside the pool, which they must never wait behind."""

from contextlib import suppress
from dataclasses import replace
from threading import Event
from time import monotonic
from typing import Any

from kombu import Consumer, Producer
from pydantic import BaseModel

from sagas.core import keys
from sagas.core.decide import deciding, held
from sagas.core.errors import InvalidInput, NotFound, Refused, SagaError
from sagas.core.events import Answer, Finding, Outcome, Report, Take
from sagas.core.plan import COMPENSATE, action_of, handler_of
from sagas.core.state import Attempt, Claim, RunState, Standing
from sagas.definition.arguments import context_of
from sagas.definition.calls import describe, follows_unknown
from sagas.definition.codec import Validated
from sagas.definition.names import service_of
from sagas.runtime import replying
from sagas.runtime.engine import Engine
from sagas.runtime.links import Committed, Link
from sagas.runtime.logs import log_error, logger
from sagas.runtime.publisher import connect, hang_up
from sagas.runtime.remote import envelopes
from sagas.runtime.remote.envelopes import (
    Address,
    ClaimRequest,
    Grant,
    ReplyRequest,
    ReportRequest,
    Request,
    Response,
)
from sagas.runtime.remote.line import post
from sagas.store.database import UNAVAILABLE

# A service has no lease. It counts as alive for this long after it last asked for a claim.
SEEN_FOR = 600


class _NotOurs(Exception):
    """This worker's code lacks the stub. The service asks again, and may reach another."""


class Inbox:
    def __init__(self, engine: Engine, stopped: Event) -> None:
        self._engine, self._stopped = engine, stopped
        self._seen: dict[tuple[str, str], float] = {}
        self.queues = [
            envelopes.inbox_of(saga.name)
            for saga in engine.sagas.values()
            if any(each.operation.policy.remote for each in saga.operations.values())
        ]

    @property
    def served(self) -> list[tuple[str, str]]:
        """The queues and tasks that services have lately taken."""
        return [pair for pair, at in list(self._seen.items()) if monotonic() - at < SEEN_FOR]

    def serve(self) -> None:
        while not self._stopped.is_set():
            connection = connect(self._engine.app)
            try:
                self._producer = Producer(connection.default_channel, auto_declare=False)
                with Consumer(connection, self.queues, on_message=self._hear, prefetch_count=4):
                    while not self._stopped.is_set():
                        with suppress(TimeoutError):
                            connection.drain_events(timeout=1)
            except Exception as error:
                logger.debug("the inbox reconnects (%s)", type(error).__name__)
                self._stopped.wait(0.5)
            finally:
                hang_up(connection)

    def _hear(self, message: Any) -> None:
        try:
            request = envelopes.parse(Request, message.body)
            response = self._outlasting_the_database(request)
        except envelopes.Malformed:
            logger.warning("dropped a malformed message from a service")
        except _NotOurs:
            pass
        except Exception as error:
            log_error("cannot answer a service", error)
        else:
            post(self._producer, request.respond_to, response, delivery_mode=1)
        message.ack()

    def _outlasting_the_database(self, request: Request) -> Response:
        while True:
            try:
                return self._respond(request)
            except (NotFound, Refused, InvalidInput) as error:
                logger.warning("refused a message from a service (%s)", type(error).__name__)
                return Response(id=request.id, error=(type(error).__name__, str(error)))
            except UNAVAILABLE:
                if self._stopped.wait(0.5):
                    raise

    def _respond(self, request: Request) -> Response:
        match body := request.body:
            case ClaimRequest():
                return Response(id=request.id, grant=self._grant(body))
            case ReportRequest():
                self._record(body)
                return Response(id=request.id)
            case ReplyRequest():
                said = body.said.answer

                def answer(run: RunState, name: str) -> Answer:
                    return _received(self._engine, run.plan.saga, name, False, said)

                changed = replying.reply(Link(self._engine), body.key, body.id, answer)
                return Response(id=request.id, changed=changed)

    def _grant(self, request: ClaimRequest) -> Grant | None:
        to, engine = request.address, self._engine
        _command(engine, to.saga, to.operation, to.lookup)
        take = Take(to.operation, to.lookup, to.number, request.token, 0, request.guarded)
        snapshot, effects = engine.commit(to.run_id, deciding(take, to.saga))
        engine.announce([Committed.of(snapshot, effects)])
        run, found = snapshot.run, held(snapshot.run, request.token)
        if found is None:
            return None
        name, claim = found
        if isinstance(claim, Attempt) and (
            claim.reported or claim.standing is not Standing.RUNNING
        ):
            return None
        queue = run.plan.policy(name).queue
        self._seen[queue, keys.task_name(to.saga, name, to.lookup)] = monotonic()
        return grant_for(run, name, claim)

    def _record(self, request: ReportRequest) -> None:
        to = request.address
        _command(self._engine, to.saga, to.operation, to.lookup)
        answer = reported(self._engine, to, request.said.answer)
        event: Finding | Report = Report(to.operation, request.token, answer)
        if to.lookup:
            event = Finding(to.operation, request.token, request.key, answer)
        self._engine.apply(to.run_id, event, saga=to.saga)


def grant_for(run: RunState, name: str, claim: Claim) -> Grant:
    context = vars(context_of(run, name, claim))
    return Grant(
        seconds=max(0, claim.deadline - claim.claimed_at),
        key=claim.key,
        trace=run.progress.trace,
        renewed=run.operations[name].forgiven,
        undoes_guarded=_undoes_guarded(run, name),
        follows_unknown=follows_unknown(run, name, claim),
        **{field: context[field] for field in context.keys() & Grant.model_fields.keys()},
    )


def reported(engine: Engine, to: Address, answer: Answer) -> Answer:
    """A result that does not fit is still an effect."""
    try:
        return _received(engine, to.saga, to.operation, to.lookup, answer, validated=True)
    except (SagaError, ValueError, TypeError) as error:
        return Answer(Outcome.DONE, describe(error))


def _received(
    engine: Engine, saga: str, operation: str, lookup: bool, answer: Answer, validated: bool = False
) -> Answer:
    """The service's result, held to the stub's annotation and sealed with our own key."""
    command, settings = _command(engine, saga, operation, lookup), engine.settings
    if answer.outcome is not Outcome.DONE or answer.value is None:
        return replace(answer, value=None, emits="")
    definition = engine.sagas[saga]
    step = definition.steps.get(handler_of(operation))
    keyring = settings.services.storage_for(command).keyring
    value = step.restore(answer.value, answer.emits, keyring) if step else None
    if validated and not isinstance(value, BaseModel | None):
        value = Validated(value)
    done = definition.done(operation, value, settings.storage)
    return replace(done, reason=done.reason or answer.reason)


def _command(engine: Engine, saga: str, operation: str, lookup: bool) -> str:
    if not engine.has_handler(saga, operation, lookup):
        raise _NotOurs
    policy = engine.sagas[saga].operations[handler_of(operation)].operation.policy
    if not policy.remote:
        raise Refused(f"{operation} is not remote")
    return policy.remote_lookup if lookup else policy.remote


def _undoes_guarded(run: RunState, name: str) -> bool:
    action, plan = run.operations[action_of(name)], run.plan
    return (
        name.endswith(COMPENSATE)
        and service_of(plan.policy(name).remote) == service_of(plan.policy(action.name).remote)
        and {attempt.guarded for attempt in action.attempts} == {True}
    )
