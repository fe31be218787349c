"""A run being changed by one event. The run that came in is left as it was."""

from msgspec.structs import replace

from sagas.core.events import (
    Admission,
    Effects,
    Entry,
    InternalMessage,
    LifecycleEvent,
    Offer,
    Work,
)
from sagas.core.run import RunState
from sagas.core.state import Attempt, Claim, Operation, Queued


class Draft:
    def __init__(self, before: RunState, now: float) -> None:
        self.before = before
        self.now = now
        self.plan = before.plan
        self.progress = replace(before.progress)
        self.run = replace(before, progress=self.progress, operations=before.operations.copy())
        self.lifecycle: list[LifecycleEvent] = []
        self.messages: list[InternalMessage] = []
        self.claims: tuple[Admission, ...] = ()
        self.grace_until = 0.0  # no claim lapses before this
        self.offer: Offer | None = None
        self._edited: dict[str, Operation] = {}
        self._originals: dict[str, Operation | None] = {}
        self._notes: list[Entry] = []  # each gets the state that the decision ends in

    def open(self, name: str) -> Operation:
        """An operation that the run has not had before."""
        self._originals[name] = None
        self.run.operations[name] = self._edited[name] = Operation(name)
        return self.edit(name)

    def edit(self, name: str) -> Operation:
        """The operation, which is live until `advance` has looked at it."""
        if name not in self._edited:
            self._originals[name] = original = self.run.operations[name]
            self.run.operations[name] = self._edited[name] = original.copy()
        if name not in self.progress.live:
            self.progress.live += (name,)
        return self._edited[name]

    def edit_live(self) -> list[Operation]:
        return [self._edited.get(name) or self.edit(name) for name in self.progress.live]

    def edit_movable(self) -> list[Operation]:
        """The live operations, without those that nothing but their own report can move.

        So the report of one item does not look at all the others that are running.
        """
        run, edited = self.run, self._edited
        if len(self.progress.live) == 1 or run.is_stopping or self.plan.has_voids:
            return self.edit_live()
        return [
            edited.get(name) or self.edit(name)
            for name in self.progress.live
            if name in edited or not run.operations[name].is_running
        ]

    def has_opened(self, name: str) -> bool:
        return self._originals.get(name, True) is None

    def original(self, name: str) -> Operation | None:
        return self._originals[name]

    def note(
        self,
        event: str,
        operation: str | None = None,
        attempt: int | None = None,
        detail: str = "",
        by: str = "",
        error: str = "",
    ) -> None:
        self._notes.append(Entry(event, self.run.state, operation, attempt, detail, by, error))

    def effects(self) -> Effects:
        changed, send, withdraw, released = [], [], [], []
        for name, operation in self._edited.items():
            earlier = self._originals[name]
            if earlier is not None and operation == earlier:
                continue
            changed.append(name)
            if (was := earlier and earlier.queued) is not operation.queued:
                old = [work_of(self.run, name, was)] if was else []
                new = [work_of(self.run, name, operation.queued)] if operation.queued else []
                if old != new:
                    withdraw += old
                    send += new
            for attempt in earlier.attempts if earlier else ():
                if _counts(attempt) and not _counts(operation.claim(attempt.token)):
                    released.append(attempt.token)
        for entry in self._notes:
            entry.state = self.run.state
        return Effects(
            frozenset(changed),
            tuple(self._notes),
            tuple(send),
            tuple(withdraw),
            tuple(self.lifecycle),
            tuple(self.messages),
            self.claims,
            tuple(released),
        )


def work_of(run: RunState, name: str, queued: Queued) -> Work:
    policy = run.plan.policy(name)
    remote = policy.remote_lookup if queued.lookup else policy.remote
    address = (run.id, run.plan.saga, name, queued.lookup, queued.number)
    order = (run.progress.priority, run.progress.tenant)
    return Work(*address, queued.queue, policy.timeout, remote, *order)


def _counts(claim: Claim | None) -> bool:
    """Against `max_in_flight`."""
    return (
        isinstance(claim, Attempt)
        and claim.counted
        and not claim.reported
        and claim.stopped_at is None
    )
