"""The sweep: fires the timers and deadlines that are due, delivers what was left, and prunes.

Any number may run at once, in any process that has the database.
"""

from collections.abc import Callable, Collection
from time import monotonic

from sagas.core.events import Tick
from sagas.runtime import relay, retention
from sagas.runtime.engine import Committed, Decision, Engine, Proposal
from sagas.runtime.logs import log_damage
from sagas.store import records
from sagas.store.changes import Change
from sagas.store.failures import UNAVAILABLE
from sagas.store.outbox import MESSAGE
from sagas.store.reads import Snapshot

TASK = "sagas.coordinate"
STALE_SWEEPS = 3  # intervals without a sweep, after which workers sweep for themselves
BATCH = 200


def sweep(engine: Engine, by: str) -> None:
    settings, store = engine.settings, engine.store
    out_of_time = monotonic() + max(1, settings.sweep_interval)
    engine.heartbeat()  # which counts the attempts that turn out unknown
    _grace_until(engine)
    store.eras.advance()
    while fire_due(engine, lambda due: _tick(engine, due)) == BATCH and monotonic() < out_of_time:
        pass
    while (left := store.outbox.take(MESSAGE, BATCH)) and monotonic() < out_of_time + 1:
        relay.deliver(engine, [records.INTERNAL_MESSAGE.load(each) for each in left.values()])
    if settings.retention is not None:
        for _ in retention.prune(engine, settings.retention):
            if monotonic() > out_of_time:
                break
    store.leases.finish_sweep(by)


def fire_due(engine: Engine, tick_for: Callable[[Collection[Snapshot]], Tick]) -> int:
    """One batch of the runs whose time has come. Returns how many there were."""
    store = engine.store
    ids = store.reads.take_due(BATCH, seconds=max(2, 2 * engine.settings.sweep_interval))
    if not (due := store.reads.load(ids, on_damage=log_damage).values()):
        return len(ids)
    # Made after the runs are read, so that no claim is newer than the leases that it is judged by.
    read_at, tick, changes = store.database.timer(), tick_for(due), []
    for each in due:
        try:
            decision = Decision(store, each)
            decision.now = each.now
            decision.add(Proposal(tick))
            changes.append(decision.change(estimated=False))
        except Exception as error:
            log_damage(each.run.id, error)
    # A run that changed meanwhile has been given a new due time by whoever changed it.
    saved = zip(changes, _save(engine, changes), strict=True)
    committed = [Committed(each.after(at, read_at), each.effects) for each, at in saved if at]
    # Another app may share the database, and its workers read another broker.
    engine.announce([each for each in committed if each.after.run.plan.saga in engine.sagas], False)
    engine.record([each for each in committed if each.after.run.plan.saga not in engine.sagas])
    return len(ids)


def _save(engine: Engine, changes: list[Change]) -> list[float | None]:
    try:
        return engine.store.commits.save_together(changes)
    except UNAVAILABLE:
        raise
    except Exception as error:
        if len(changes) > 1:  # one run must not hold up the others
            return [at for each in changes for at in _save(engine, [each])]
        log_damage(changes[0].run.id, error)
        return [None]


def _tick(engine: Engine, due: Collection[Snapshot]) -> Tick:
    store = engine.store
    queued = any(operation.queued for each in due for operation in each.run.live())
    flows = {each.run.plan.saga for each in due if each.run.plan.flow}
    return Tick(
        store.leases.workers().leases,
        store.leases.served() if queued else {},
        _grace_until(engine),
        {flow: [each for _, each in store.subscriptions.of(flow)] for flow in flows},
        store.limits.holding_back() if queued else (),
    )


def _grace_until(engine: Engine) -> float:
    settings = engine.settings
    # A break this short costs no lease, and it is longer than the wait for a worker's own sweep.
    gap = max(settings.lease / 2, (STALE_SWEEPS + 2) * settings.sweep_interval)
    return engine.store.leases.pulse(gap) + settings.lease
