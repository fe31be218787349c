"""One claim in a worker's hands: its arguments are bound, and its handler is called."""

from collections.abc import Callable
from functools import partial

from msgspec import Struct

from sagas.core import keys
from sagas.core.decide import ending, held
from sagas.core.events import Answer, Outcome, ReconcileResult, Report
from sagas.core.run import RunState
from sagas.core.state import Attempt, Claim, Standing
from sagas.definition.calls import Call, bound_call, describe
from sagas.runtime import headers, tracing
from sagas.runtime.engine import Committed, Engine
from sagas.runtime.framework import RollBack, framework_of
from sagas.runtime.starting import start_child
from sagas.runtime.unit_of_work import InsideOperation
from sagas.store.database import Execute
from sagas.store.failures import UNAVAILABLE
from sagas.store.reads import Snapshot
from sagas.store.store import Store

CommitWith = Callable[[Answer, Execute], Committed]  # inside the transaction of an atomic operation


class Job(Struct, eq=False):
    """A claim that this process holds."""

    snapshot: Snapshot
    run: RunState  # the snapshot's
    operation: str
    claim: Claim
    lookup: bool
    task: str
    call: Call | None = None  # once its arguments are bound
    is_entered: bool = False  # for the test kit: past the last look at its deadline

    @property
    def atomic(self) -> bool:
        return isinstance(self.claim, Attempt) and self.claim.atomic

    @property
    def id(self) -> str:
        return keys.command_key(self.run.id, self.operation, self.claim.number, self.lookup)

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    def ending(self, answer: Answer) -> Report | ReconcileResult:
        return ending(self.operation, self.claim, answer)


def job_in(snapshot: Snapshot, token: str) -> Job | None:
    if (found := held(snapshot.run, token)) is None:
        return None
    name, claim = found
    run, lookup = snapshot.run, not isinstance(claim, Attempt)
    return Job(snapshot, run, name, claim, lookup, keys.task_name(run.plan.saga, name, lookup))


def seconds_left(store: Store, job: Job) -> float:
    return job.claim.deadline - job.snapshot.now - (store.database.timer() - job.snapshot.read_at)


def perform(engine: Engine, job: Job, commit: CommitWith) -> tuple[Answer, list[Committed]]:
    """The answer and, if the operation is atomic and done, the commits that hold it."""
    if refusal := _bind(engine, job):
        return refusal, []
    run, call, framework, committed = job.run, job.call, framework_of(engine), list[Committed]()
    assert call
    call.on_progress = partial(engine.heartbeat().note_progress, job.claim.token)
    span = tracing.attempt(
        job.task, headers.stored_in(run), run.id, job.operation, job.claim.number
    )
    with span as finish, framework.around_handler():
        if job.atomic:
            answer, committed = _call_atomically(engine, job, call, commit)
        else:
            answer = framework.call(call, framework.finish)
        finish(answer)
    return answer, committed


def _bind(engine: Engine, job: Job) -> Answer | None:
    """Returns the answer for a handler that must not be entered."""
    run, claim, store = job.run, job.claim, engine.store
    try:
        given = (engine.sagas[run.plan.saga], engine.settings.storage, run, job.snapshot.input)
        job.call = store.reads.with_items(run, partial(bound_call, *given, job.operation, claim))
    except UNAVAILABLE:
        return Answer(Outcome.HANDED_BACK)
    except Exception as error:
        return Answer(Outcome.UNBOUND, describe(error))
    given_up = isinstance(claim, Attempt) and claim.standing is not Standing.RUNNING
    is_late = given_up or seconds_left(store, job) <= 0
    return Answer(Outcome.HANDED_BACK) if is_late and not job.is_entered else None


def _call_atomically(
    engine: Engine, job: Job, call: Call, commit: CommitWith
) -> tuple[Answer, list[Committed]]:
    database, timeout = engine.database, job.claim.deadline - job.claim.claimed_at
    try:
        with framework_of(engine).atomic(engine, timeout + database.lease) as atomic:
            answer, inside = atomic.call(call), InsideOperation(engine, atomic.execute)
            if answer.outcome is Outcome.ACCEPTED:
                answer = Answer(Outcome.UNBOUND, "it is atomic, and returned Accepted")
            if answer.outcome is not Outcome.DONE:
                raise RollBack
            database.limit_idling(atomic.execute, database.lease)  # it is about to lock runs
            if call.spawn:
                answer = start_child(call.spawn, job.run, job.operation, inside)
                if answer.outcome is not Outcome.DONE:
                    raise RollBack
            own = commit(answer, atomic.execute)
    except RollBack:
        return answer, []
    except Exception as error:
        # If the commit went through after all, this second report is ignored.
        return Answer(Outcome.TRY_AGAIN, describe(error), error=call.note_error(error)), []
    return answer, [own, *inside.committed]
