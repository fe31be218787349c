"""Sends remote work to its service. The queue holds only its ids, and the data is bound here."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from secrets import token_hex
from typing import NamedTuple

from sagas.core.draft import work_of
from sagas.core.events import Answer, ClaimRequested, Outcome, ReconcileResult, Report, Work
from sagas.core.plan import action_of
from sagas.core.run import RunState
from sagas.definition.arguments import Arguments
from sagas.definition.calls import describe
from sagas.runtime import headers
from sagas.runtime.broker import UNREACHABLE
from sagas.runtime.engine import Engine
from sagas.runtime.logs import log_damage
from sagas.runtime.messages import message_for
from sagas.runtime.remote.envelopes import MAX_LIST, Address, Command, in_lists
from sagas.runtime.remote.pacing import pacer
from sagas.store.failures import UNAVAILABLE
from sagas.store.reads import Snapshot
from sagas.store.work import Lane, Ready

BATCH = 500
# Of commands that each wait for their own grant. Other slots could be asking meanwhile.
MAX_LIST_ONE_BY_ONE = 20


class _Kind(NamedTuple):
    """What the commands of one list have in common."""

    task: str
    remote: str
    queue: str
    timeout: float
    ahead: bool


def send_new(engine: Engine, ready: Sequence[Work]) -> None:
    """At once, except for those that wait a moment for others to share a list."""
    if not engine.framework.under_test:  # whose database may be dropped next
        ready = pacer().hold_back(ready, partial(_send_held, engine))
    send_unsent(engine, [(work.task, work.id) for work in ready])


def send_unsent(engine: Engine, ready: Sequence[tuple[str, str]]) -> None:
    """By task and id, those whose stubs this process has. A worker sends the others."""

    @cache
    def may_send(task: str) -> bool:
        if (info := engine.task(task)) is None:
            return False
        return not info.policy.limited or engine.store.limits.room(task, info.policy).claims > 0

    if ids := [work_id for task, work_id in ready if may_send(task)]:
        _send(engine, engine.store.work.take_unsent(ids, log_damage), resent=False)


def send_waiting(engine: Engine, lane: Lane, sent_before: float = 0, most: int = BATCH) -> int:
    """Those that have not been sent since that time, as far as the limits have room."""
    info = engine.task(lane.task)
    if info and info.policy.limited and not info.lookup:
        most = min(most, engine.store.limits.room(lane.task, info.policy).claims)
    taken = engine.store.work.take_commands(lane, sent_before, most, log_damage) if most else []
    _send(engine, taken, resent=sent_before > 0)
    return len(taken)


def command_for(engine: Engine, snapshot: Snapshot, work: Work) -> Command:
    saga, own, run = engine.sagas[work.saga], engine.settings.storage.keyring, snapshot.run
    bind = partial(Arguments, saga, run, snapshot.input, work.operation, work.lookup)
    arguments = engine.store.reads.with_items(run, bind)
    service = engine.settings.services.storage_for(work.remote).keyring
    address = Address(**{name: getattr(work, name) for name in Address.model_fields})
    data = own.pass_on(arguments.json(), service)
    carry = run.operations[action_of(work.operation)].carry
    return Command(
        address=address,
        data=data,
        sent_at=snapshot.now,
        headers=headers.stored_in(run),
        carry=carry and own.resealed(carry, service),
        untyped=arguments.untyped(),
        ahead=may_claim_ahead(run, address),
    )


def may_claim_ahead(run: RunState, to: Address) -> bool:
    """A repeated attempt may be what killed the last process, and a sibling may stop the run."""
    is_plain = to.number == 1 and not to.lookup and len(run.progress.live) == 1
    return is_plain and run.plan.policy(to.operation).claimable_ahead


def _send_held(engine: Engine, held: Sequence[Work]) -> None:
    with suppress(*UNAVAILABLE):  # then a worker's poll finds them unsent
        send_unsent(engine, [(work.task, work.id) for work in held])


def _send(engine: Engine, taken: Sequence[Ready], resent: bool) -> None:
    alike: dict[_Kind, list[tuple[Work, str]]] = defaultdict(list)
    for snapshot, task, name, _ in taken:
        if (operation := snapshot.run.operations.get(name)) and operation.queued:
            work = work_of(snapshot.run, name, operation.queued)
            try:
                command = command_for(engine, snapshot, work)
                kind = _Kind(task, work.remote, work.queue, work.timeout, command.ahead)
                alike[kind].append((work, command.model_dump_json()))
            except UNAVAILABLE:
                raise
            except Exception as error:
                _park(engine, work, operation.key, describe(error))
    messages, carried = [], {}
    for kind, some in alike.items():
        works = (work for work, _ in some)
        for lines in in_lists((line for _, line in some), _list_length(engine, kind, len(some))):
            own = list(islice(works, len(lines)))
            messages.append(message_for(own[0], taken[0].snapshot.now, "\n".join(lines), resent))
            carried[messages[-1].id] = [work.id for work in own]
    broker = engine.broker()
    for each in broker.send(messages, wait=True):
        problem = broker.problems.get(each.queue, UNREACHABLE)
        engine.store.work.mark_unsent(carried[each.id], problem)


def _list_length(engine: Engine, kind: _Kind, count: int) -> int:
    if (info := engine.task(kind.task)) is None or info.policy.limited:
        return 1
    longest = MAX_LIST if kind.ahead else MAX_LIST_ONE_BY_ONE
    return min(pacer().room_for(kind.remote, count), longest)


def _park(engine: Engine, work: Work, key: int, reason: str) -> None:
    """As a service would that could not bind the arguments."""
    name, token, answer = work.operation, token_hex(8), Answer(Outcome.UNBOUND, reason)
    claim = ClaimRequested(name, work.lookup, work.number, token, 0, guarded=True)
    end = ReconcileResult(name, token, key, answer) if work.lookup else Report(name, token, answer)
    engine.apply(work.run_id, claim, end)
