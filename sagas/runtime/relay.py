"""What follows a commit: workers are woken, commands sent and internal messages delivered.

All of it is in the database already. If this process dies first, a worker does it soon after.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from threading import Lock
from time import monotonic

from msgspec.structs import replace

from sagas.core.errors import NotFound
from sagas.core.events import Effects, InternalMessage, MessageKind
from sagas.runtime import threads
from sagas.runtime.broker import LINGER
from sagas.runtime.engine import Committed, Decision, Engine, Proposal
from sagas.runtime.logs import log_damage
from sagas.runtime.remote import commands
from sagas.store.failures import UNAVAILABLE
from sagas.store.reads import Snapshot

SECONDS = 1  # one message may lead to the next, and the caller may be a web request
FIRST_LOOK = 0.002
LAST_LOOK = 0.5  # for a commit that was announced before it happened


class Relay:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._waiting = threads.PerProcess(_Waiting)

    def follow(self, committed: Sequence[Committed], wait: bool) -> None:
        self._pass_on(committed, wait)
        if senders := [each for each in committed if each.effects.messages]:
            _deliver_from(self._engine, self._without_burst(senders))
            self._waiting().delivered_at = monotonic()
            if self._engine.framework.under_test:  # whose database may be dropped next
                threads.flush_all()

    def follow_once_visible(self, committed: Sequence[Committed]) -> None:
        """SQLAlchemy tells of a commit just before it happens, and a savepoint may be undone."""
        waiting, until = self._waiting(), monotonic() + LAST_LOOK
        with waiting.lock:
            if not waiting.commits:
                in_burst = monotonic() - waiting.looked_at < LINGER
                pause = LINGER if in_burst else FIRST_LOOK
                waiting.thread.call_later(pause, partial(self._look, pause))
            waiting.commits += ((until, each) for each in committed if _ids(each.effects))

    def _pass_on(self, committed: Sequence[Committed], wait: bool) -> None:
        engine = self._engine
        if not (ready := [work for _, effects in committed for work in effects.send]):
            return
        if (
            engine.database.timer() - committed[0].after.read_at
            > engine.settings.sweep_interval / 2
        ):
            with suppress(*UNAVAILABLE):  # the era in which it was queued may have ended since
                engine.store.eras.bring_forward(work.id for work in ready)
        if local := [work for work in ready if not work.remote]:
            # The async worker's attempts outlive a message, so none may bear their ids.
            infos = (engine.task(task) for task in {work.task for work in local})
            named = not any(map(engine.runs_beside_the_pool, infos))
            engine.broker().announce(local, committed[-1].after.now, wait, named)
        if len(local) < len(ready):
            with suppress(*UNAVAILABLE):
                commands.send_new(engine, [work for work in ready if work.remote])

    def _without_burst(self, senders: list[Committed]) -> list[Committed]:
        """In a burst, the thread takes those that tell only of locks, to share its statements."""
        waiting, others = self._waiting(), []
        with waiting.lock:
            if not waiting.locks and monotonic() - waiting.delivered_at > LINGER:
                return senders
            for each in senders:
                if any(message.kind is not MessageKind.LOCKS for message in each.effects.messages):
                    others.append(each)
                    continue
                if not waiting.locks:
                    waiting.thread.call_later(0, self._deliver_waiting)
                waiting.locks.append(each)
        return others

    def _deliver_waiting(self) -> None:
        waiting = self._waiting()
        with waiting.lock:
            senders, waiting.locks = waiting.locks, []
        _deliver_from(self._engine, senders)

    def _look(self, pause: float) -> None:
        waiting, store = self._waiting(), self._engine.store
        with waiting.lock:
            commits, waiting.commits, waiting.looked_at = waiting.commits, [], monotonic()
        visible: set[str] = set()
        with suppress(*UNAVAILABLE):
            if ready := [work.id for _, each in commits for work in each.effects.send]:
                visible |= store.work.visible(ready)
            if posted := [message.id for _, each in commits for message in each.effects.messages]:
                visible |= store.outbox.visible(posted)
        unseen = [each for each in commits if visible.isdisjoint(_ids(each[1].effects))]
        seen = [each for _, each in commits if not visible.isdisjoint(_ids(each.effects))]
        with waiting.lock:
            if unseen := [each for each in unseen if each[0] > monotonic()]:
                if not waiting.commits:
                    pause = min(2 * pause, LINGER)
                    waiting.thread.call_later(pause, partial(self._look, pause))
                waiting.commits += unseen
        self._engine.record(seen)
        self._pass_on(seen, wait=False)
        deliver(self._engine, _messages_of(seen))


class _Waiting:
    def __init__(self) -> None:
        self.thread, self.lock = threads.Background("sagas-relay"), Lock()
        self.locks: list[Committed] = []
        self.commits: list[tuple[float, Committed]] = []  # each with when to give up on it
        self.delivered_at = self.looked_at = -inf


def _ids(effects: Effects) -> list[str]:
    return [*(each.id for each in effects.send), *(each.id for each in effects.messages)]


def _messages_of(committed: Sequence[Committed]) -> list[InternalMessage]:
    return [message for each in committed for message in each.effects.messages]


def _deliver_from(engine: Engine, senders: Sequence[Committed]) -> None:
    deliver(engine, _messages_of(senders), {each.after.run.id: each.after for each in senders})


def deliver(
    engine: Engine, messages: Sequence[InternalMessage], known: Mapping[str, Snapshot] = {}
) -> None:
    """And those that follow from them. What there is no time for is left to the next sweep.

    `known` has runs as they were when they sent these, which saves reading them.
    """
    out_of_time, outbox = engine.database.timer() + SECONDS, engine.store.outbox
    with suppress(*UNAVAILABLE):
        while messages:
            about_locks = [each for each in messages if each.kind is MessageKind.LOCKS]
            committed, failed = _admit(engine, about_locks, known)
            done = [] if failed else [each.id for each in about_locks]
            for each in messages:
                if each.kind is not MessageKind.LOCKS and engine.database.timer() < out_of_time:
                    if (found := _tell(engine, each)) is not None:
                        committed += found
                        done.append(each.id)
            outbox.drop(done)
            messages, known = _messages_of(committed), {}
            quiet = [Committed(a, replace(e, messages=())) for a, e in committed]
            engine.announce(quiet, wait=False)
            if messages and engine.database.timer() > out_of_time:
                outbox.hurry([each.id for each in messages])
                return


def _tell(engine: Engine, message: InternalMessage) -> list[Committed] | None:
    """None if the run cannot take it."""
    try:
        return [engine.commit(message.run_id, [Proposal(message)], patient=False)]
    except NotFound:
        return []
    except Exception as error:
        log_damage(message.run_id, error)
        return None


def _admit(
    engine: Engine, messages: list[InternalMessage], known: Mapping[str, Snapshot]
) -> tuple[list[Committed], bool]:
    """Admits whoever is next for the locks of these runs. Also says whether any could not be."""
    if not messages:
        return [], False
    store, damaged = engine.store, list[str]()

    def on_damage(run_id: str, error: Exception) -> None:
        damaged.append(run_id)
        log_damage(run_id, error)

    ids = {each.run_id for each in messages}
    changed = {run_id: known[run_id] for run_id in known if run_id in ids}
    changed |= store.reads.load(ids - changed.keys(), on_damage=on_damage)
    tenures = store.locks.grant({n for each in changed.values() for n in each.run.progress.locks})
    holders = {
        run_id: each
        for run_id, each in changed.items()
        if each.run.progress.tenure == tenures.get(run_id) and each.run.lacks_locks
    }
    holders |= store.reads.load(tenures.keys() - holders.keys(), on_damage=on_damage)
    admissions, changes = {}, []
    for run_id, before in holders.items():
        admissions[run_id] = InternalMessage("", MessageKind.ADMIT, run_id, tenure=tenures[run_id])
        (decision := Decision(store, before)).add(Proposal(admissions[run_id]))
        changes += [decision.change()] if decision.effects else []
    read_at, committed = store.database.timer(), []
    for change, at in zip(changes, store.commits.save_together(changes), strict=True):
        if at is not None:
            committed.append(Committed(change.after(at, read_at), change.effects))
        elif (found := _tell(engine, admissions[change.run.id])) is not None:
            committed += found
        else:
            damaged.append(change.run.id)
    return committed, bool(damaged)
