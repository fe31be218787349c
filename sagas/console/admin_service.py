"""The operator's queries and verbs, once, for the command line, the API and the pages."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from math import inf
from typing import Any, Literal

from sagas.api import pausing
from sagas.api.remote import reply_as_json
from sagas.api.run import Run, get, who
from sagas.api.saga import start_accepted
from sagas.console import parsing
from sagas.console.paging import Window
from sagas.console.views import Changed, Health, Overview, Page, RunView, run_view
from sagas.core import repairs
from sagas.core.errors import InvalidInput, NotFound, Refused
from sagas.core.events import Cancel, Event, FinishRequested, RetryRequested, WakeRequested
from sagas.core.run import DEFAULT_PRIORITY
from sagas.core.state import State
from sagas.definition.blueprint import Blueprint
from sagas.definition.durations import seconds
from sagas.definition.names import suggestion
from sagas.definition.outcomes import Again, Done, Finish, NotDone, Rejected, TryAgain
from sagas.runtime import registry, stalls
from sagas.runtime.coordinator import STALE_SWEEPS
from sagas.runtime.engine import Decision, Proposal
from sagas.runtime.framework import framework_of
from sagas.store.database import Execute, storable
from sagas.store.queries import MAX_GROUPS, Filter, Group, keys_typed_as
from sagas.store.work import Backlog

Verb = Literal["retry", "cancel", "finish", "wake"]
OUTCOMES = ("done", "finish", "not-done", "again", "rejected")  # that an operator may give
UNFINISHED = (State.STARTED, State.PENDING, State.COMPENSATING, State.MANUAL_INTERVENTION)
MAX_PAGE = 100_000
MAX_TOTAL = 1000  # to which a list is counted, so that a page costs the same at any size
MAX_LABELS = 20  # in one filter; each is a subquery
_EVENTS: dict[Verb, Event] = {
    "retry": RetryRequested(),
    "cancel": Cancel(),
    "finish": FinishRequested(),
    "wake": WakeRequested(),
}


@dataclass(frozen=True)
class Causes:
    groups: list[Group]  # the largest
    other_runs: int  # that are in none of them

    @property
    def rest(self) -> str:
        runs = "run has another cause" if self.other_runs == 1 else "runs have other causes"
        return f"{self.other_runs:,} more {runs}."


class AdminService:
    def __init__(self, by: str | None = None) -> None:
        self.engine, self.by = registry.current(), who(by)

    @property
    def execute(self) -> Execute:
        return framework_of(self.engine).unit(self.engine).search

    def saga(self, name: str) -> Blueprint:
        if name not in self.engine.sagas:
            raise NotFound(f"there is no saga {name!r}. {suggestion(name, self.engine.sagas)}")
        return self.engine.sagas[name]

    def find(self, name: str, saga: str | None = None) -> Run:
        """By id or, failing that, by a business key that only one run has."""
        parsing.not_blank(name, "the run")
        with suppress(NotFound):
            run = get(name)
            if saga is None or run.status().saga == saga:
                return run
        found = self.with_key(name, saga)
        if len(found) > 1:
            choices = ", ".join(f"{run_id} ({of})" for run_id, of in found.items())
            raise NotFound(f"several runs have this key; give an id: {choices}")
        if not found:
            raise NotFound(f"no run {f'of {saga} ' if saga else ''}has the id or key {name!r}")
        return Run(self.engine, next(iter(found)))

    def with_key(self, key: str, saga: str | None = None) -> dict[str, str]:
        """The saga of each run that is the newest of its saga with this key, by the run's id."""
        where = Filter(typed_key=key, saga=saga)
        listed = self.engine.store.queries.runs(self.execute, where, 100)
        # Pruned runs are not listed, and one of them may be the run that is meant.
        names = [saga] if saga else {*self.engine.sagas, *(each.saga for each in listed)}
        find, keys = self.engine.store.reads.find, keys_typed_as(storable(key))
        return {
            each.id: name
            for name in sorted(names)
            for each in find(storable(name), keys, self.execute).values()
        }

    def with_labels(self, where: Filter, given: Sequence[str]) -> Filter:
        """Each is typed as `name=value`. A name that no saga has would match nothing in silence."""
        if len(given) > MAX_LABELS:
            raise InvalidInput(f"the filter has more than the limit of {MAX_LABELS} labels")
        labels = []
        for name, value in map(parsing.label, given):
            sagas = [self.saga(where.saga)] if where.saga else self.engine.sagas.values()
            known = [each for each in sagas if name in each.labels.stored_names]
            if not (stored := {each.labels.stored_names[name] for each in known}):
                names = [name for each in sagas for name in each.labels.stored_names]
                raise InvalidInput(f"there is no label {name!r}. {suggestion(name, names)}")
            if name not in stored or len(stored) > 1:  # a part of a key is stored by its place
                if len(known) > 1:
                    raise InvalidInput(f"several sagas have {name} in their key; name the saga")
                where = replace(where, saga=known[0].name)
            labels.append((stored.pop(), value))
        return replace(where, labels=tuple(labels))

    def view(self, run: Run, payloads: bool = False, window: Window | None = None) -> RunView:
        return run_view(run.status(), self.engine.command, payloads, window)

    def runs(self, where: Filter, limit: int, before: str | None = None) -> Page:
        found = self.engine.store.queries.runs(self.execute, where, limit + 1, before)
        has_more = len(found) > limit
        total = self.total(where) if has_more or before else (len(found), False)
        return Page(found[:limit], found[limit - 1].id if has_more else None, *total)

    def total(self, where: Filter) -> tuple[int, bool]:
        """How many runs match, and whether there are more than that."""
        count = self.engine.store.queries.count(self.execute, where, MAX_TOTAL + 1)
        return min(count, MAX_TOTAL), count > MAX_TOTAL

    def causes(self, where: Filter, most: int = MAX_GROUPS) -> Causes:
        groups, runs = self.engine.store.queries.groups(self.execute, where, most)
        return Causes(groups, runs - sum(each.count for each in groups))

    def ids(self, where: Filter, most: int | None = None) -> list[str]:
        return self.engine.store.queries.ids(self.execute, where, most)

    def health(self) -> Health:
        age, _ = self.engine.store.leases.last_sweep(self.execute)
        settings = self.engine.settings
        patience = settings.lease + 3 * STALE_SWEEPS * settings.sweep_interval
        sweeping, stalled = age < patience, stalls.find(self.engine, self.execute)
        return Health(sweeping and not stalled, None if age == inf else age, sweeping, stalled)

    def overview(self) -> Overview:
        store, execute = self.engine.store, self.execute
        now, backlogs = store.queries.now(execute), self._backlogs()
        counts, estimated = store.queries.counts(execute)
        paused = store.limits.paused(execute)
        return Overview(
            datetime.fromtimestamp(now, UTC),
            counts,
            store.queries.oldest_parked(execute),
            {queue: each.count_ready for queue, each in backlogs.items()},
            {queue: each.age for queue, each in backlogs.items()},
            paused,
            self.health(),
            estimated,
            self._workers(backlogs),
            store.work.held_back(execute) if paused else {},
        )

    def _workers(self, queues: Iterable[str]) -> dict[str, int]:
        alive = self.engine.store.leases.workers(self.execute).capabilities
        readers = Counter(queue for each in alive for queue in set(each.queues))
        policies = [each.policy for each in self.engine.all_tasks().values()]
        theirs = {each.queue for each in policies if each.remote}
        theirs -= {each.queue for each in policies if not each.remote}
        return {queue: readers[queue] for queue in queues if queue not in theirs}

    def _backlogs(self) -> dict[str, Backlog]:
        """What more workers could take. Every queue is listed: an autoscaler needs the zero too."""
        store = self.engine.store
        plans = (self.engine.plan(saga).plan for saga in self.engine.sagas.values())
        found = {each.queue: Backlog(0, 0) for plan in plans for each in plan.policies.values()}
        for (queue, task), (count, age) in store.work.backlogs(self.execute).items():
            if (info := self.engine.task(task)) and info.policy.limited and not info.lookup:
                count = min(count, store.limits.room(task, info.policy, self.execute).claims)
            others = found.get(queue, Backlog(0, 0))
            found[queue] = Backlog(others.count_ready + count, max(others.age, count and age))
        return found

    def start(
        self, saga: str, input: object, priority: int = DEFAULT_PRIORITY, again: bool = False
    ) -> Run:
        definition, engine = self.saga(saga), self.engine
        valid = definition.accept(input, engine.settings.storage, as_json=True)
        return start_accepted(
            definition, [valid], framework_of(engine).unit(engine), priority, again
        )[0]

    def repair(self, verb: Verb, run: Run, reason: str, dry_run: bool = False) -> Changed:
        if dry_run:
            before = self.engine.load(run.id, self.execute)
            decision = Decision(self.engine.store, before, self.execute)
            if verb == "finish":
                run._check_can_finish()
            decision.add(Proposal(_EVENTS[verb]))
            state = decision.run.state
        else:
            state = getattr(run, verb)(reason, self.by).state
        return Changed(run.id, True, state)

    def repair_each(
        self, verb: Verb, ids: Sequence[str], reason: str, dry_run: bool = False
    ) -> Iterator[Changed]:
        """It takes ids and no filter, so that it acts on the runs that were counted."""
        for each in self.named([Changed(run_id, False) for run_id in dict.fromkeys(ids)]):
            try:
                if each.key is None:
                    raise NotFound("there is no run with this id")
                done = self.repair(verb, Run(self.engine, each.id), reason, dry_run)
            except (Refused, NotFound) as refusal:
                yield replace(each, refused=str(refusal))
            else:
                yield replace(each, changed=True, state=done.state)

    def named(self, results: list[Changed]) -> list[Changed]:
        """With the saga and the business key of each, which is how people know a run."""
        names = self.engine.store.queries.named(self.execute, [each.id for each in results])
        return [
            replace(each, saga=saga, key=key)
            for each in results
            for saga, key in [names.get(each.id, (None, None))]
        ]

    def resolve(
        self,
        run: Run,
        operation: str,
        outcome: str,
        reason: str,
        result: object = None,
        new_key: bool = False,
        attempt: int | None = None,
        cause: str | None = None,
        after: float = 0,
    ) -> Changed:
        said = _outcome(outcome, result, reason or "rejected by an operator", new_key, after=after)
        status = run._resolve(operation, said, reason, self.by, attempt, as_json=True, cause=cause)
        return Changed(run.id, True, status.state)

    def check_unchanged(
        self, run: Run, operation: str, attempt: int | None, cause: str | None
    ) -> None:
        state = self.engine.load(run.id, self.execute).run
        reads = self.engine.store.reads
        if found := reads.with_items(state, lambda: state.operations.get(operation), self.execute):
            repairs.check_unchanged(found, attempt, cause)

    def signal(self, run: Run, name: str, value: object) -> Changed:
        status, changed = run._send(name, value, self.by, as_json=True)
        return Changed(run.id, changed, status.state)

    def reply(
        self, key: str, outcome: str, result: object, reason: str, id: str, **details: Any
    ) -> bool:
        return reply_as_json(key, _outcome(outcome, result, reason or "rejected", **details), id)

    def pause(self, saga: str, operation: str, reason: str) -> None:
        pausing.pause(self.engine, saga, operation, reason, self.by)

    def resume(self, saga: str, operation: str) -> None:
        pausing.resume(self.engine, saga, operation)


def _outcome(
    word: str,
    result: object,
    reason: str,
    new_key: bool = False,
    code: str | None = None,
    data: object = None,
    after: float = 0,
) -> Any:
    outcomes = {
        "done": Done(result),
        "not-done": NotDone(new_key),
        "finish": Finish(result),
        "again": Again(seconds("after", after, error=InvalidInput), result),
        "rejected": Rejected(reason, code=code, data=data),
        "try-again": TryAgain(),
    }
    word = word.replace("_", "-")
    if word not in outcomes:
        raise InvalidInput(f"{word[:40]!r} is not an outcome. {suggestion(word, outcomes)}")
    if (result is not None and word not in ("done", "finish", "again")) or (
        new_key and word != "not-done"
    ):
        raise InvalidInput("a result goes with done, and a new key with not-done")
    if ((code or data is not None) and word != "rejected") or (after and word != "again"):
        raise InvalidInput("a code and data go with rejected, and a wait with again")
    return outcomes[word]
