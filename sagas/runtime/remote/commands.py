"""Sends remote work to its service. The queue holds only its ids, and the data is bound here."""

from collections.abc import Sequence
from functools import partial
from secrets import token_hex

from sagas.core.draft import work_of
from sagas.core.events import Answer, ClaimRequested, Outcome, ReconcileResult, Report, Work
from sagas.core.plan import action_of
from sagas.definition.arguments import Arguments
from sagas.definition.calls import describe
from sagas.runtime import headers
from sagas.runtime.broker import UNREACHABLE
from sagas.runtime.engine import Engine
from sagas.runtime.logs import log_damage
from sagas.runtime.messages import message_for
from sagas.runtime.remote.envelopes import Address, Command
from sagas.store.failures import UNAVAILABLE
from sagas.store.reads import Snapshot
from sagas.store.work import Lane, Ready

BATCH = 500


def send_new(engine: Engine, ready: Sequence[Work]) -> None:
    """Those whose stubs this process has. A worker that has the others sends them."""
    ids = [
        work.id
        for work in ready
        if (info := engine.task(work.task))
        and not (
            info.policy.limited and not engine.store.limits.room(work.task, info.policy).claims
        )
    ]
    if ids:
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
    )


def _send(engine: Engine, taken: Sequence[Ready], resent: bool) -> None:
    messages = {}
    for snapshot, _, name, _ in taken:
        if (operation := snapshot.run.operations.get(name)) and operation.queued:
            work = work_of(snapshot.run, name, operation.queued)
            try:
                command = command_for(engine, snapshot, work).model_dump_json()
            except UNAVAILABLE:
                raise
            except Exception as error:
                _park(engine, work, operation.key, describe(error))
            else:
                messages[work.id] = message_for(work, snapshot.now, command, resent)
    broker = engine.broker()
    failed = {each.id for each in broker.send(list(messages.values()), wait=True)}
    for work_id, each in messages.items():
        if each.id in failed:
            engine.store.work.mark_unsent([work_id], broker.problems.get(each.queue, UNREACHABLE))


def _park(engine: Engine, work: Work, key: int, reason: str) -> None:
    """As a service would that could not bind the arguments."""
    name, token, answer = work.operation, token_hex(8), Answer(Outcome.UNBOUND, reason)
    claim = ClaimRequested(name, work.lookup, work.number, token, 0, guarded=True)
    end = ReconcileResult(name, token, key, answer) if work.lookup else Report(name, token, answer)
    engine.apply(work.run_id, claim, end)
