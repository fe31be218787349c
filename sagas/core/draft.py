"""A run being changed by one event. The run that came in is left as it was."""

from sagas.core import keys
from sagas.core.events import Admission, Effects, Entry, Errand, Letter, Message, Notice, Offer
from sagas.core.state import Attempt, Claim, Operation, Queued, RunState, shallow_copy


class Draft:
    def __init__(self, before: RunState, now: float) -> None:
        self.before = before
        self.now = now
        self.plan = before.plan
        self.run = shallow_copy(before)
        self.run.progress = self.progress = shallow_copy(before.progress)
        self.run.operations = before.operations.copy()
        self.notices: list[Notice] = []
        self.letters: list[Letter] = []
        self.claims: Admission | None = None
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
            self._originals[name] = original = self.before.operations[name]
            self.run.operations[name] = self._edited[name] = original.copy()
        if name not in self.progress.live:
            self.progress.live += (name,)
        return self._edited[name]

    def edit_live(self) -> list[Operation]:
        return [self.edit(name) for name in self.progress.live]

    def original(self, name: str) -> Operation | None:
        return self._originals[name]

    def note(
        self,
        event: str,
        operation: str | None = None,
        attempt: int | None = None,
        detail: str = "",
        by: str = "",
    ) -> None:
        self._notes.append(Entry(event, self.run.state, operation, attempt, detail, by))

    def effects(self) -> Effects:
        changed, send, withdraw, letters = [], [], [], list(self.letters)
        for name, operation in self._edited.items():
            earlier = self._originals[name]
            if earlier is not None and operation == earlier:
                continue
            changed.append(name)
            if (was := earlier and earlier.queued) is not operation.queued:
                old = [self.message(name, was)] if was else []
                new = [self.message(name, operation.queued)] if operation.queued else []
                if old != new:
                    withdraw += old
                    send += new
            for attempt in earlier.attempts if earlier else ():
                if _counts(attempt) and not _counts(operation.claim(attempt.token)):
                    task, token = keys.task_name(self.plan.saga, name), attempt.token
                    letters.append(Letter(token, Errand.VACATE, self.run.id, task, token))
        for entry in self._notes:
            entry.state = self.run.state
        mail = (tuple(send), tuple(withdraw), tuple(self.notices), tuple(letters))
        return Effects(frozenset(changed), tuple(self._notes), *mail, self.claims)

    def message(self, name: str, work: Queued) -> Message:
        policy = self.plan.policy(name)
        remote = policy.remote_lookup if work.lookup else policy.remote
        address = (self.run.id, self.plan.saga, name, work.lookup, work.number)
        batchable = policy.batchable and work.number == 1 and not work.lookup
        ahead = batchable and policy.claimable_ahead
        return Message(*address, work.queue, policy.timeout, remote, batchable, ahead)


def _counts(claim: Claim | None) -> bool:
    """Against `max_in_flight`."""
    return (
        isinstance(claim, Attempt)
        and claim.counted
        and not claim.reported
        and claim.stopped_at is None
    )
