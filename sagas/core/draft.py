"""A run being changed by one event. The run that came in is left as it was."""

from copy import copy

from sagas.core.events import Effects, Entry, Message, Notice
from sagas.core.plan import Plan
from sagas.core.state import Operation, RunState


class Draft:
    def __init__(self, before: RunState, now: float) -> None:
        self.before = before
        self.now = now
        self.run = copy(before)
        self.run.progress = self.progress = copy(before.progress)
        self.run.operations = dict(before.operations)
        self.notices: list[Notice] = []
        self._edited: dict[str, Operation] = {}
        self._notes: list[tuple[str, str | None, int | None, str]] = []

    @property
    def plan(self) -> Plan:
        return self.run.plan

    def edit(self, name: str) -> Operation:
        """The operation, opened if it is new, and live until the flow has looked at it."""
        if name not in self._edited:
            known = self.before.operations.get(name)
            self._edited[name] = known.copy() if known else Operation(name)
            self.run.operations[name] = self._edited[name]
        if name not in self.progress.live:
            self.progress.live += (name,)
        return self._edited[name]

    def edit_live(self) -> list[Operation]:
        return [self.edit(name) for name in self.progress.live]

    def note(
        self, event: str, operation: str | None = None, attempt: int | None = None, detail: str = ""
    ) -> None:
        self._notes.append((event, operation, attempt, detail))

    def effects(self) -> Effects:
        changed, send, withdraw = set(), [], []
        for name, operation in self._edited.items():
            earlier = self.before.operations.get(name)
            if operation != earlier:
                changed.add(name)
                was, now = self._message(earlier), self._message(operation)
                if was != now:
                    withdraw += was
                    send += now
        history = tuple(Entry(note[0], self.run.state, *note[1:]) for note in self._notes)
        return Effects(
            frozenset(changed), history, tuple(send), tuple(withdraw), tuple(self.notices)
        )

    def _message(self, operation: Operation | None) -> list[Message]:
        if operation is None or operation.queued is None:
            return []
        name, work = operation.name, operation.queued
        policy = self.plan.policy(name)
        remote = policy.remote_lookup if work.lookup else policy.remote
        address = (self.run.id, self.plan.saga, name, work.lookup, work.number)
        return [Message(*address, work.queue, policy.timeout, remote)]
