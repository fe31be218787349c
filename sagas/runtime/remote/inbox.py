"""Answers other services from a thread outside the pool, which they must never wait behind."""

from contextlib import suppress
from threading import Event
from time import monotonic
from typing import Any

from kombu import Consumer, Producer, Queue
from msgspec.structs import replace
from pydantic import BaseModel

from sagas.core import keys
from sagas.core.cached import cached_property
from sagas.core.decide import held, is_queued
from sagas.core.errors import InvalidInput, NotFound, Refused, SagaError
from sagas.core.events import Answer, ClaimRequested, Outcome, ReconcileResult, Report
from sagas.core.plan import COMPENSATE, action_of, handler_of
from sagas.core.state import Attempt, Claim, RunState, Standing
from sagas.definition import data as untyped
from sagas.definition.arguments import context_of
from sagas.definition.calls import describe, follows_unknown
from sagas.definition.codec import Validated
from sagas.definition.names import service_of
from sagas.runtime import replying
from sagas.runtime.broker import connect, hang_up
from sagas.runtime.engine import Engine, TaskInfo
from sagas.runtime.logs import log_error, logger
from sagas.runtime.remote import commands, envelopes
from sagas.runtime.remote.client import post
from sagas.runtime.remote.envelopes import (
    Address,
    ClaimRequest,
    Grant,
    ReplyRequest,
    ReportRequest,
    Request,
    Response,
)
from sagas.runtime.unit_of_work import UnitOfWork
from sagas.store.failures import UNAVAILABLE
from sagas.store.outbox import REPORT

# A service has no lease. It counts as alive for this long after it last asked for a claim.
HEARD_FOR = 600


class _NotOurs(Exception):
    """This worker's code lacks the stub."""


class Inbox:
    def __init__(self, engine: Engine, stopped: Event) -> None:
        self._engine, self._stopped = engine, stopped
        self._seen: dict[tuple[str, str], float] = {}
        self.reached: dict[str, float] = {}  # by queue: when its latest claimed command was sent

    @cached_property
    def stubs(self) -> dict[str, TaskInfo]:
        known = self._engine.all_tasks().items()
        return {name: info for name, info in known if info.policy.remote}

    @property
    def queues(self) -> list[Queue]:
        return [envelopes.inbox_of(saga) for saga in {each.saga for each in self.stubs.values()}]

    @property
    def served(self) -> list[tuple[str, str]]:
        """The queues and tasks that services have lately taken."""
        return [pair for pair, at in list(self._seen.items()) if monotonic() - at < HEARD_FOR]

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
        except _NotOurs:  # the service asks again, and may reach another worker
            logger.warning("cannot answer a service, since this worker lacks the stub")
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

                changed = replying.reply(UnitOfWork(self._engine), body.key, body.id, answer)
                return Response(id=request.id, changed=changed)

    def store_kept_reports(self) -> None:
        """Those that have reached a worker without the stub."""
        outbox = self._engine.store.outbox
        for id, body in (outbox.take(REPORT, 100, self.stubs) if self.stubs else {}).items():
            with suppress(NotFound, Refused):
                self._record(envelopes.parse(ReportRequest, body))
            outbox.drop([id])

    def _grant(self, request: ClaimRequest) -> Grant | None:
        to, engine = request.address, self._engine
        policy = _stub(engine, to.saga, to.operation, to.lookup).policy
        self.reached[policy.queue] = max(request.sent_at, self.reached.get(policy.queue, 0))
        self._seen[policy.queue, to.task] = monotonic()
        grant = claim_for_service(engine, to, request.token, request.guarded)
        if grant:
            engine.heartbeat().work_on(request.token, (policy.queue, to.task), grant.seconds)
        return grant

    def _record(self, request: ReportRequest) -> None:
        to, engine = request.address, self._engine
        try:
            policy = _stub(engine, to.saga, to.operation, to.lookup).policy
        except _NotOurs:
            logger.info("run=%s keeps a report for a worker that has %s", to.run_id, to.task)
            kept = f"{to.run_id}:report:{request.token}"
            engine.store.outbox.post(kept, REPORT, to.task, request.model_dump_json())
            return
        answer = reported(engine, to, request.said.answer)
        event: ReconcileResult | Report = Report(to.operation, request.token, answer)
        if to.lookup:
            event = ReconcileResult(to.operation, request.token, request.key, answer)
        engine.heartbeat().stop_working(request.token)
        if engine.apply(to.run_id, event, saga=to.saga).effects.released:
            for lane in engine.store.work.lanes(policy.queue):
                if lane.task == to.task:
                    commands.send_waiting(engine, lane)


def claim_for_service(engine: Engine, to: Address, token: str, guarded: bool) -> Grant | None:
    asked = ClaimRequested(to.operation, to.lookup, to.number, token, 0, guarded)
    run = engine.apply(to.run_id, asked, saga=to.saga).after.run
    if (found := held(run, token)) is None:
        if engine.store.reads.with_items(run, lambda: is_queued(run, asked)):
            if run.plan.policy(to.operation).limited or to.task in engine.store.limits.paused():
                work_id = keys.command_key(to.run_id, to.operation, to.number, to.lookup)
                engine.store.work.mark_unsent([work_id])  # until there is room
        return None
    name, claim = found
    if isinstance(claim, Attempt) and (claim.reported or claim.standing is not Standing.RUNNING):
        return None
    return engine.store.reads.with_items(run, lambda: _grant_for(run, name, claim))


def _grant_for(run: RunState, name: str, claim: Claim) -> Grant:
    context = vars(context_of(run, name, claim))
    return Grant(
        seconds=max(0, claim.deadline - claim.claimed_at),
        key=claim.key,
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
        if answer.outcome is Outcome.DONE:
            return Answer(Outcome.DONE, describe(error), finishes=answer.finishes)
        if answer.outcome is Outcome.AGAIN:
            return Answer(Outcome.UNBOUND, describe(error))
        return replace(answer, value=None, emits="", data=None, error=describe(error))


def _received(
    engine: Engine, saga: str, operation: str, lookup: bool, answer: Answer, validated: bool = False
) -> Answer:
    """The service's result, held to the stub's annotation and sealed with our own key."""
    policy, settings = _stub(engine, saga, operation, lookup).policy, engine.settings
    command = policy.remote_lookup if lookup else policy.remote
    keyring = settings.services.storage_for(command).keyring
    data = untyped.encode(untyped.decode(answer.data, keyring), settings.storage, "its data")
    if answer.outcome is not Outcome.DONE or answer.value is None:
        return replace(answer, value=None, emits="", data=data)
    definition = engine.sagas[saga]
    step = definition.steps.get(handler_of(operation))
    value = step.restore(answer.value, answer.emits, keyring) if step else None
    if validated and not isinstance(value, BaseModel | None):
        value = Validated(value)
    done = definition.done(operation, value, settings.storage)
    said = {"finishes": done.finishes or answer.finishes, "progress": answer.progress}
    return replace(done, reason=done.reason or answer.reason, **said)


def _stub(engine: Engine, saga: str, operation: str, lookup: bool) -> TaskInfo:
    if (info := engine.task(keys.task_name(saga, operation, lookup))) is None:
        raise _NotOurs
    if not info.policy.remote:
        raise Refused(f"{operation} is not remote")
    return info


def _undoes_guarded(run: RunState, name: str) -> bool:
    action, plan = run.operations[action_of(name)], run.plan
    return (
        name.endswith(COMPENSATE)
        and service_of(plan.policy(name).remote) == service_of(plan.policy(action.name).remote)
        and {attempt.guarded for attempt in action.attempts} == {True}
    )
