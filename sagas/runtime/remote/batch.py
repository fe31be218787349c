"""Requests from services that have arrived together. They share one load and one commit."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from sagas.core.decide import is_queued
from sagas.core.errors import InvalidInput, NotFound, Refused
from sagas.core.events import Answer, ClaimRequested, Outcome, ReconcileResult, Report
from sagas.core.run import RunState
from sagas.runtime import replying
from sagas.runtime.engine import Committed, Decision, Engine, Proposal, TaskInfo
from sagas.runtime.logs import log_error, logger
from sagas.runtime.remote import commands, stubs
from sagas.runtime.remote.envelopes import (
    Address,
    ClaimRequest,
    ReplyRequest,
    ReportRequest,
    Request,
    Response,
)
from sagas.runtime.remote.pacing import pacer
from sagas.runtime.unit_of_work import UnitOfWork
from sagas.store.failures import UNAVAILABLE
from sagas.store.outbox import REPORT

T = TypeVar("T")


class _Asked(NamedTuple):
    request: Request
    to: Address
    stub: TaskInfo
    event: ClaimRequested | Report | ReconcileResult


class Batch:
    def __init__(self, engine: Engine, requests: Iterable[Request]) -> None:
        self._engine, self._requests = engine, {each.id: each for each in requests}
        self.responses: dict[str, Response] = {}  # by id; a service repeats what has none
        self._committed: list[Committed] = []
        self._returned: dict[str, str] = {}  # the tasks of commands to send again, by id
        self._freed: set[tuple[str, str]] = set()  # queues and tasks whose limits have room

    def decide(self) -> None:
        """Raises only for want of the database, and may then be called again."""
        waiting = [each for id, each in self._requests.items() if id not in self.responses]
        asked = list(filter(None, (self._alone(each, self._read, each) for each in waiting)))
        shared: dict[str, list[_Asked]] = defaultdict(list)
        for each in asked:
            # A commit takes at most one place under a limit.
            if not (each.stub.policy.limited and isinstance(each.event, ClaimRequested)):
                shared[each.to.run_id].append(each)
        done = self._commit_together(shared) if len(asked) > 1 else {}
        for each in asked:
            self._alone(each.request, self._respond, each, done.get(each.request.id))

    def follow(self) -> None:
        """Sends the commands that are now due. What it leaves undone, a worker's poll does."""
        engine = self._engine
        try:
            with suppress(*UNAVAILABLE):
                if self._committed:
                    engine.announce(self._committed)
                if self._returned:
                    engine.store.work.mark_unsent(list(self._returned))
                    commands.send_unsent(engine, [(t, id) for id, t in self._returned.items()])
                for queue, task in self._freed:
                    for lane in engine.store.work.lanes(queue):
                        if lane.task == task:
                            commands.send_waiting(engine, lane)
        except Exception as error:
            log_error(
                "could not send the work that follows a service's report; workers will find it",
                error,
            )

    def _alone(self, request: Request, act: Callable[..., T], *arguments: object) -> T | None:
        """One request's error is no other's."""
        try:
            return act(*arguments)
        except UNAVAILABLE:
            raise
        except (NotFound, Refused, InvalidInput) as error:
            logger.warning("refused a message from a service (%s)", type(error).__name__)
            refusal = type(error).__name__, str(error)
            self.responses[request.id] = Response(id=request.id, error=refusal)
        except stubs.NotOurs:  # the service asks again, and may reach another worker
            logger.warning("cannot answer a service, since this worker lacks the stub")
        except Exception as error:
            log_error("cannot answer a service", error)
            if isinstance(request.body, ClaimRequest):  # or the rest of its list would wait
                self.responses[request.id] = Response(id=request.id)
        return None

    def _read(self, request: Request) -> _Asked | None:
        """None for one that is answered without an event of ours."""
        body, engine = request.body, self._engine
        if isinstance(body, ReplyRequest):
            self.responses[request.id] = Response(id=request.id, changed=self._reply(body))
            return None
        to = body.address
        if isinstance(body, ReportRequest) and engine.task(to.task) is None:
            logger.info("run=%s keeps a report for a worker that has %s", to.run_id, to.task)
            kept = f"{to.run_id}:report:{body.token}"
            engine.store.outbox.post(kept, REPORT, to.task, body.model_dump_json())
            self.responses[request.id] = Response(id=request.id)
            return None
        stub = stubs.stub(engine, to.saga, to.operation, to.lookup)
        if isinstance(body, ClaimRequest):
            if body.ahead and not stub.policy.claimable_ahead:  # as it was when it was sent
                self._returned[to.id], self.responses[request.id] = to.task, Response(id=request.id)
                return None
            lease = min(engine.settings.lease, stub.policy.timeout)
            return _Asked(
                request, to, stub, _claim(to, body.token, lease, body.guarded, body.ahead)
            )
        answer = stubs.reported(engine, to, body.said.answer)
        if to.lookup:
            found = ReconcileResult(to.operation, body.token, body.key, answer)
            return _Asked(request, to, stub, found)
        return _Asked(request, to, stub, Report(to.operation, body.token, answer))

    def _reply(self, request: ReplyRequest) -> bool:
        def answer(run: RunState, name: str) -> Answer:
            return stubs.received(self._engine, run.plan.saga, name, False, request.said.answer)

        return replying.reply(UnitOfWork(self._engine), request.key, request.id, answer)

    def _commit_together(self, by_run: dict[str, list[_Asked]]) -> dict[str, Committed]:
        """By request. One that is left out is then tried by itself, and meets its own error."""
        store, done, changes = self._engine.store, dict[str, Committed](), []
        with suppress(Exception):
            for run_id, before in store.reads.load(by_run, on_damage=lambda *_: None).items():
                if any(each.to.saga != before.run.plan.saga for each in by_run[run_id]):
                    continue
                with suppress(Exception):
                    decision = Decision(store, before)
                    for each in by_run[run_id]:
                        decision.add(Proposal(each.event))
                    if decision.effects:
                        changes.append(decision.change(estimated=False))
                    else:
                        done[run_id] = Committed(before, decision.effects)
            read_at = store.database.timer()
            for change, at in zip(changes, store.commits.save_together(changes), strict=True):
                if at is not None:
                    done[change.run.id] = Committed(change.after(at, read_at), change.effects)
        self._committed += done.values()
        return {each.request.id: done[run_id] for run_id in done for each in by_run[run_id]}

    def _respond(self, asked: _Asked, committed: Committed | None) -> None:
        (request, to, stub, event), engine = asked, self._engine
        if committed is None:
            committed = engine.commit(to.run_id, [Proposal(event)], saga=to.saga)
            self._committed.append(committed)
        run, lane, grant = committed.after.run, (stub.policy.queue, to.task), None

        def is_waiting() -> bool:
            return engine.store.reads.with_items(run, lambda: is_queued(run, _claim(to, "", 0)))

        if isinstance(event, ClaimRequested):
            if isinstance(body := request.body, ClaimRequest) and body.sent_at:
                pacer().note_wait(stub.policy.queue, committed.after.now - body.sent_at)
            if grant := stubs.grant_in(engine, run, event.token):
                seconds = event.lease if event.ahead else grant.seconds
                engine.heartbeat().work_on(event.token, lane, seconds)
            elif is_waiting() and (stub.policy.limited or to.task in engine.store.limits.paused()):
                engine.store.work.mark_unsent([to.id])  # until there is room
        else:
            engine.heartbeat().stop_working(event.token)
            if committed.effects.released:
                self._freed.add(lane)
            if event.answer.outcome is Outcome.HANDED_BACK and is_waiting():
                # One that had been claimed is new work, and is sent as such.
                if all(each.id != to.id for each in committed.effects.send):
                    self._returned[to.id] = to.task
        self.responses[request.id] = Response(id=request.id, grant=grant)


def _claim(
    to: Address, token: str, lease: float, guarded: bool = False, ahead: bool = False
) -> ClaimRequested:
    return ClaimRequested(to.operation, to.lookup, to.number, token, lease, guarded, ahead)
