"""The sweep: fires what is due, resends what the broker lost, and publishes lifecycle events.

Any number may run at once.
"""

from contextlib import suppress
from time import monotonic

from sagas.core.decide import decide
from sagas.core.events import Tick
from sagas.runtime import gating, letters, lifecycle, retention
from sagas.runtime.engine import Engine
from sagas.runtime.links import Committed
from sagas.runtime.logs import log_error
from sagas.runtime.publisher import BrokerUnavailable
from sagas.store.commits import Change
from sagas.store.database import UNAVAILABLE
from sagas.store.outbox import GATED, INTERNAL, LETTERS, NOTICES
from sagas.store.reads import Snapshot

TASK = "sagas.coordinate"
STALE_SWEEPS = 3  # intervals without a sweep, after which workers sweep for themselves
BATCH = 200
RESENDS_PER_QUEUE = 500


def sweep(engine: Engine, by: str) -> None:
    out_of_time = monotonic() + max(1, engine.settings.sweep_interval)
    outbox = engine.store.outbox
    queues = dict(outbox.queues())
    gated = {name.removeprefix(GATED) for name in queues if name.startswith(GATED)}
    while _fire_due(engine, gated) == BATCH and monotonic() < out_of_time:
        pass
    if LETTERS in queues:
        letters.deliver(engine, outbox.take_letters(letters.BATCH))
    for task in gated:
        gating.let_through(engine, task)
    with suppress(BrokerUnavailable):  # the messages stay in the outbox
        _resend_lost(
            engine, {name: at for name, at in queues.items() if not name.startswith(INTERNAL)}
        )
        while NOTICES in queues and lifecycle.publish_some(engine) == lifecycle.BATCH:
            if monotonic() > out_of_time:
                break
    if engine.settings.retention is not None:
        for _ in retention.prune(engine, engine.settings.retention):
            if monotonic() > out_of_time:
                break
    engine.store.liveness.finish_sweep(by)


def send_own_commands(engine: Engine) -> None:
    """Only a process with the stub can fill a command in, and the sweeper may be another."""
    plans = [engine.plan(saga).plan for saga in list(engine.sagas.values())]
    queues = {each.queue for plan in plans for each in plan.policies.values() if each.remote}
    for queue in queues:
        engine.publish(engine.store.outbox.take_unsent(queue, RESENDS_PER_QUEUE, wait=False))


def _fire_due(engine: Engine, gated: set[str]) -> int:
    settings, store = engine.settings, engine.store
    # A break this short costs no lease, and it is longer than the wait for a worker's own sweep.
    gap = max(settings.lease / 2, (STALE_SWEEPS + 2) * settings.sweep_interval)
    store.liveness.pulse(gap)
    engine.lease  # noqa: B018  # which counts the attempts that turn out unknown
    ids = store.reads.take_due(BATCH, seconds=max(2, 2 * settings.sweep_interval))
    if not ids:
        return 0
    due = _load(engine, ids)
    waiting = any(operation.queued for each in due for operation in each.run.live())
    served = store.liveness.served() if waiting else {}
    flows = {each.run.plan.saga for each in due if each.run.plan.flow}
    subscriptions = {flow: [each for _, each in store.subscriptions.of(flow)] for flow in flows}
    # Read after the runs, so that no claim is newer than the leases that it is judged by.
    workers = store.liveness.workers()
    tick = Tick(
        workers.leases, served, store.liveness.pulse(gap) + settings.lease, subscriptions, gated
    )
    changes = []
    for each in due:
        try:
            changes.append(Change(*decide(each.run, tick, workers.now), each.version, workers.now))
        except Exception as error:
            log_error(f"cannot sweep run {each.run.id}", error)
    # A run that changed meanwhile has been given a new due time by whoever changed it.
    saved = store.commits.save(changes)
    engine.announce(
        [
            Committed(each.run, each.effects, saved[each.run.id])
            for each in changes
            if each.run.id in saved
        ]
    )
    return len(ids)


def _load(engine: Engine, ids: list[str]) -> list[Snapshot]:
    """One damaged run must not hold up the others."""
    try:
        return engine.store.reads.load(ids)
    except UNAVAILABLE:
        raise
    except Exception as error:
        if len(ids) > 1:
            return [snapshot for run_id in ids for snapshot in _load(engine, [run_id])]
        log_error(f"cannot read run {ids[0]}", error)
        return []


def _resend_lost(engine: Engine, queues: dict[str, float]) -> None:
    """A backlog is not a loss: a message goes again only on evidence that it is gone."""
    outbox, settings = engine.store.outbox, engine.settings
    if not queues:
        return
    workers = engine.store.liveness.workers()
    for queue, oldest in queues.items():
        empty = engine.publisher.backlog(queue) == 0
        lost = outbox.take_unsent(queue, RESENDS_PER_QUEUE)
        overtaken = workers.reached.get(queue, 0) - settings.lease
        before = workers.now - settings.resend_after if empty else overtaken
        if oldest < before:
            lost += outbox.take_older(queue, before, RESENDS_PER_QUEUE - len(lost))
        engine.publish(lost)
