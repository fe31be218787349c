"""A run being changed by one event. The run that came in is left as it was."""

from sagas.core import keys
from sagas.core.events import Admission, Effects, Entry, Errand, Letter, Message, Notice
from sagas.core.plan import Plan
from sagas.core.state import Operation, RunState, shallow_copy


class Draft:
    def __init__(self, before: RunState, now: float) -> None:
        self.before = before
        self.now = now
        self.run = shallow_copy(before)
        self.run.progress = self.progress = shallow_copy(before.progress)
        self.run.operations = before.operations.copy()
        self.notices: list[Notice] = []
        self.letters: list[Letter] = []
        self.claims: Admission | None = None
        self._edited: dict[str, Operation] = {}
        self._originals: dict[str, Operation | None] = {}
        self._notes: list[tuple[str, str | None, int | None, str, str]] = []

    @property
    def plan(self) -> Plan:
        return self.run.plan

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
        self._notes.append((event, operation, attempt, detail, by))

    def effects(self) -> Effects:
        changed, send, withdraw, letters = set(), [], [], list(self.letters)
        for name, operation in self._edited.items():
            earlier = self._originals[name]
            if operation != earlier:
                changed.add(name)
                if operation.queued != (earlier and earlier.queued):
                    was, now = self._message(earlier), self._message(operation)
                    if was != now:
                        withdraw += was
                        send += now
                if earlier and (counted := _counted(earlier)):
                    task = keys.task_name(self.plan.saga, name)
                    for token in sorted(counted - _counted(operation)):
                        letters.append(Letter(token, Errand.VACATE, self.run.id, task, token))
        history = tuple(Entry(note[0], self.run.state, *note[1:]) for note in self._notes)
        mail = (tuple(send), tuple(withdraw), tuple(self.notices), tuple(letters))
        return Effects(frozenset(changed), history, *mail, self.claims)

    def _message(self, operation: Operation | None) -> list[Message]:
        if operation is None or operation.queued is None:
            return []
        name, work = operation.name, operation.queued
        policy = self.plan.policy(name)
        remote = policy.remote_lookup if work.lookup else policy.remote
        address = (self.run.id, self.plan.saga, name, work.lookup, work.number)
        batchable = policy.batchable and work.number == 1 and not work.lookup
        return [Message(*address, work.queue, policy.timeout, remote, batchable)]


def _counted(operation: Operation) -> set[str]:
    return {
        each.token
        for each in operation.attempts
        if each.counted and not each.reported and each.stopped_at is None
    }
