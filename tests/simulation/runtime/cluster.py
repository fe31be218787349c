"""What Celery and the broker do: queues, pools and time limits. The rest is the product's."""

from collections import deque
from contextlib import contextmanager, suppress
from itertools import count
from types import SimpleNamespace
from typing import NamedTuple

from billiard.exceptions import SoftTimeLimitExceeded
from celery.app.task import Context
from greenlet import getcurrent

from sagas.runtime import coordinator, journal
from sagas.runtime.broker import HARD_LIMIT_MARGIN, SOFT_LIMIT_MARGIN, Broker
from sagas.runtime.celery import in_place, internals, turn
from sagas.runtime.celery.host import Host
from sagas.runtime.engine import Engine
from sagas.runtime.framework import Atomic, Framework
from sagas.runtime.messages import QUEUE, SENT_AT
from sagas.runtime.poller import Poller
from sagas.runtime.relay import Relay
from sagas.runtime.settings import Settings
from sagas.store.database import DEFAULT_LEASE
from sagas.store.failures import UNAVAILABLE
from tests.simulation.runtime.definitions import QUEUES
from tests.simulation.runtime.kernel import Condition
from tests.simulation.runtime.patches import SortedFolder

SWEEP_INTERVAL = 2  # twice the default, which halves the statements of an idle second
RESTART_SECONDS = 3
_STORAGE = SimpleNamespace(keyring=None)
_NO_INBOX = SimpleNamespace(stubs={}, served=[], reached={}, store_kept_reports=lambda: None)


class Pool(NamedTuple):
    is_prefork: bool  # or else it has threads
    size: int


POOLS = (Pool(True, 1), Pool(True, 2), Pool(False, 1), Pool(False, 4))


class Queues:
    """An item is a `TaskMessage`, or a function that takes the engine of the slot that gets it."""

    def __init__(self, world):
        self._world, self.changed = world, Condition(world.kernel)
        self.items = {name: deque() for name in QUEUES}
        self.events = set()

    def put(self, queue, item):
        self.items[queue].append(item)
        self.changed.notify_all()

    def publish(self, message):
        for delay in self._world.faults.of_message(message):
            self._world.kernel.after(delay, lambda: self.put(message.queue, message))

    def take(self):
        waiting = [each for each in self.items.values() if each]
        return self._world.random.choice(waiting).popleft() if waiting else None


class SimulatedBroker(Broker):
    """The production sender, with `Queues` in place of kombu's connection."""

    def __init__(self, app, confirms=False):
        super().__init__(app, confirms)
        self._world = app.world

    def _attempt(self, job):
        world = self._world
        world.faults.strike(0.005)
        world.kernel.sleep(world.latency())
        world.faults.reach_broker()
        publish = lambda body, key, message_id, **_: world.queues.events.add(message_id)  # noqa: E731
        return job(SimpleNamespace(channel=None, publish=publish))

    def _publish(self, messages, producer):
        for each in messages:
            self._world.queues.publish(each)
        return []


class _WithoutConnection(Atomic):
    def call(self, call):
        return call(self.finish)


class _Framework(Framework):
    @contextmanager
    def atomic(self, engine, seconds):
        with engine.database.writing() as execute:
            engine.database.limit_idling(execute, seconds)
            yield _WithoutConnection(None, execute)


class SimulatedEngine(Engine):
    def __init__(self, world):
        app = SimpleNamespace(world=world, tasks=_Tasks())
        app.amqp = SimpleNamespace(queues=SimpleNamespace(consume_from=QUEUES))
        super().__init__(app, None, world.definitions, _Framework())
        self.settings = Settings(None, "", _STORAGE, DEFAULT_LEASE, SWEEP_INTERVAL, None, "events")
        self._store, self.listener = world.server.new_store(self.under_deployed_code), Relay(self)

    def new_run_id(self):
        """The trace shows its last two digits."""
        return f"{super().new_run_id()[:24]}{next(self.app.world.numbers):012x}"

    def declare(self, queue):
        pass

    def check_schema(self, again=False):
        pass

    def _unchecked_store(self):
        return self._store


class _Tasks:
    def __getitem__(self, name):
        return SimpleNamespace(name=name)


class Worker:
    """A main process with a pool of threads, or with prefork children. It restarts if it ends."""

    def __init__(self, world, name, pool):
        self._world, self._kernel, self.name = world, world.kernel, name
        self.is_prefork, self.size = pool
        self._journals, self._numbers = SortedFolder(world.folder, name), count()
        self._journals.mkdir()
        world.supervisor.spawn(self._supervise)

    @property
    def processes(self):
        return [self.main, *self._children]

    def stop(self):
        """A warm shutdown."""
        self._host.begin_stopping()
        self._world.queues.changed.notify_all()

    def _supervise(self):
        while True:
            self.main, self._children = self._new_process(), []
            self.main.spawn(self._serve).ended.wait()
            for each in self.processes:
                self._world.faults.kill(each)
            self._kernel.sleep(RESTART_SECONDS)

    def _new_process(self, parent=None):
        process = self._kernel.process(f"{self.name}.{next(self._numbers)}")
        process.engine, process.worker, process.parent = SimulatedEngine(self._world), self, parent
        return process

    def _serve(self):
        main, slots = self.main, 1 if self.is_prefork else self.size
        folder = self._world.folder / main.name
        self._host = Host(folder, self._journals, self.is_prefork, slots=slots)
        main.spawn(self._poll, Poller(main.engine, _NO_INBOX, self._journals, frozenset))
        if self.is_prefork:
            pool = [main.spawn(self._keep_a_child) for _ in range(self.size)]
        else:
            shared = turn.Process(main.engine)
            shared.pool = SimpleNamespace(invited=(invited := deque()), queues=self._world.queues)
            pool = [main.spawn(self._work, shared, invited) for _ in range(slots)]
        for thread in pool:
            thread.ended.wait()
        with suppress(*UNAVAILABLE):
            journal.recover(main.engine, self._journals)

    def _poll(self, poller):
        while True:
            self._kernel.sleep(poller.poll())

    def _keep_a_child(self):
        while not self._host.stopping:
            self._children.append(child := self._new_process(self.main))
            child.spawn(lambda: self._work(turn.Process(getcurrent().process.engine))).ended.wait()
            self._world.faults.kill(child)
            self._children.remove(child)

    def _work(self, shared, invited=()):
        queues, engine, host = self._world.queues, getcurrent().process.engine, self._host
        while not host.stopping:
            item = invited.popleft() if invited else queues.take()
            if item is None:
                queues.changed.wait()
            elif callable(item):
                item(engine)
            else:
                limits = (item.timeout + HARD_LIMIT_MARGIN, item.timeout + SOFT_LIMIT_MARGIN)
                headers = {SENT_AT: repr(item.sent_at), QUEUE: item.queue, "timelimit": limits}
                internals.stamp(SimpleNamespace(request_dict=headers), host)
                request = Context(headers, id=item.id, args=item.args, kwargs={})
                with suppress(SoftTimeLimitExceeded), self._time_limits(*limits):
                    turn.Turn(engine, shared, engine.app.tasks[item.name], request).take()

    @contextmanager
    def _time_limits(self, hard, soft):
        slot, running, faults = getcurrent(), [True], self._world.faults

        def limit(seconds, action):
            def fire():
                if running and not faults.must_live(slot.process):
                    faults.harm(slot.process, "reaches a time limit")
                    action()

            self._world.kernel.after(seconds, lambda main=self.main: running and main.spawn(fire))

        if self.is_prefork:
            limit(soft, lambda: slot.interrupt(SoftTimeLimitExceeded()))
            limit(hard, slot.process.kill)
        try:
            yield
        finally:
            running.clear()
            slot.error = None


def beat(world):
    def sweep(engine):
        with suppress(*UNAVAILABLE):
            coordinator.sweep(engine, by=coordinator.TASK)

    while True:
        world.kernel.sleep(SWEEP_INTERVAL)
        if not world.queues.items[QUEUES[0]]:
            world.queues.put(QUEUES[0], sweep)


def keep_busy(world):
    """With a task of the project's own, so that a queue is never empty."""

    def task(engine):
        world.queues.put(QUEUES[0], task)
        world.kernel.sleep(0.3)

    world.queues.put(QUEUES[0], task)


def install(patch):
    for module in ("engine", "poller"):
        patch.setattr(f"sagas.runtime.{module}.Broker", SimulatedBroker)
    patch.setattr(in_place, "run_job", _run_job)
    patch.setattr(internals, "give_to_a_slot", _give_to_a_slot)


def _run_job(task, job, perform, **request):
    """As Celery's tracer, which lets no time limit through."""
    with suppress(SoftTimeLimitExceeded):
        perform()
    return in_place.Ended("", False)


def _give_to_a_slot(pool, call, time_limit):
    pool.invited.append(lambda engine: call())
    pool.queues.changed.notify_all()
    return True
