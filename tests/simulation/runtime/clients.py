"""Those who start runs and pause steps, and the web process that serves them."""

from contextlib import suppress

from greenlet import getcurrent

from sagas import Refused
from sagas.api import pausing
from sagas.core import keys
from sagas.core.run import Progress
from sagas.definition.inputs import ValidInput
from sagas.runtime import starting
from sagas.runtime.unit_of_work import UnitOfWork
from sagas.store.failures import UNAVAILABLE
from tests.simulation.runtime import cluster

TROUBLED_SECONDS = 30
LOCKS = ("account", "stock", "seat")


class Clients:
    def __init__(self, world):
        self._world, self._kernel, self.threads = world, world.kernel, []
        self.paused, self.started, self.priorities = set(), set(), {}
        self._web = self._new_web()

    def send(self):
        random, has_locks = (
            self._world.random,
            self._world.random.random() < 0.6 and not self._world.plans.is_bulk,
        )
        for burst in range(random.randint(2, 4)):
            plan, at = (
                random.choice(self._world.plans.roots),
                random.uniform(0, TROUBLED_SECONDS / 2),
            )
            inputs = []
            for number in range(
                random.choice([10, 16] if self._world.plans.is_bulk else [1, 3, 6, 10])
            ):
                locks = random.sample(LOCKS, random.randint(0, 2) * (has_locks and not plan.flow))
                inputs.append(input_for(f"{burst}-{number}", tuple(locks), random.randrange(3)))
            singly = [[each] for each in inputs]
            for some in [inputs] if random.random() < 0.4 else singly + singly[:1]:
                self.priorities |= dict.fromkeys([e.key for e in some], random.randint(1, 5))
                self.after(at, self._start, plan.saga, some, False)
            for some in singly[:1] * 2:
                self.after(TROUBLED_SECONDS * 0.8, self._start, plan.saga, some, True)
        if "pauses" in self._world.faults.kinds:
            plan = random.choice(self._world.plans.roots)
            name = random.choice(plan.names)
            self.after(random.uniform(0, TROUBLED_SECONDS / 2), self._pause, plan.saga, name)

    def after(self, delay, program, *arguments):
        def wait_and_run():
            self._kernel.sleep(delay)
            program(*arguments)

        self.threads.append(self._world.supervisor.spawn(wait_and_run))

    def _start(self, saga, inputs, again):
        def start(engine):
            origin = Progress(priority=self.priorities[inputs[0].key])
            found = starting.start(
                self._world.definitions[saga], inputs, UnitOfWork(engine), origin, again
            )
            self.started |= {each.run_id for each in found}

        self._insist(start)

    def _pause(self, saga, operation):
        self._insist(lambda engine: pausing.pause(engine, saga, operation, "", ""))
        self.paused.add(task := keys.task_name(saga, operation))
        self._world.log(f"{task} is paused")
        self._kernel.sleep(self._world.random.uniform(3, TROUBLED_SECONDS / 2))
        self.paused.remove(task)
        self._world.log(f"{task} is resumed")
        self._insist(lambda engine: pausing.resume(engine, saga, operation))

    def _insist(self, request):
        """Asks again until it has an answer."""
        answered = []
        while not answered:
            self.request(lambda engine: answered.append(self.unless_refused(request, engine)))
            self._kernel.sleep(0 if answered else 0.5)

    def request(self, request):
        """It may fail, or die with the web process."""

        def serve():
            with suppress(*UNAVAILABLE):
                request(getcurrent().process.engine)

        if self._web.is_dead:
            self._web = self._new_web()
        self._web.spawn(serve).ended.wait()

    def unless_refused(self, request, engine):
        try:
            request(engine)
        except Refused as refusal:
            self._world.log(f"refused: {refusal}")

    def _new_web(self):
        process = self._kernel.process("web")
        process.engine = cluster.SimulatedEngine(self._world)
        return process


def input_for(key, locks=(), tenant=0):
    return ValidInput(key, None, "{}", [], locks, tenant=tenant)
