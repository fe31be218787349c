"""What goes wrong. Each seed has some of the kinds, so that no kind always hides another."""

from math import inf

from greenlet import getcurrent

from sagas.store.database import DEFAULT_LEASE
from tests.simulation.runtime.cluster import Worker

KINDS = (
    *("kills", "freezes", "statements", "messages", "outages", "partitions"),
    *("broker", "restarts", "hangs", "pauses", "operators"),
)
_OF_STATEMENTS = (
    *("fails", "is not acknowledged", "is sent again", "arrives late"),
    *["commits slowly"] * 3,
)


class Faults:
    def __init__(self, world):
        self._world, self._kernel, self._random = world, world.kernel, world.random
        share = self._random.choice([0.25, 0.5, 0.8])
        self.kinds = [each for each in KINDS if self._random.random() < share]
        self.over_at = 0  # when the last that has begun will end
        self._struck_at = 0
        self._harmed_until, self._cut_off_until, self._failed_at = {}, {}, {}  # by process
        self._database_back_at = self._broker_back_at = 0
        self._has_lost_a_worker = False

    def happens(self, kind, share):
        if does := kind in self.kinds and self._world.trouble(share):
            self._struck_at = self._kernel.now
        return does

    @property
    def last_at(self):
        return max(self._struck_at, self.over_at)

    def delay(self):
        return self._lasting(0.01, 0.1, 0.6, 2) - self._kernel.now

    def harm(self, process, what, until=0):
        """Its attempts may now turn unknown, and nobody else's."""
        self._world.log(f"{process.name} {what}")
        until = max(until, self._kernel.now, self._harmed_until.get(process, 0))
        self._harmed_until[process] = until

    def was_harmed(self, process, since):
        return process.is_dead or self._harmed_until.get(process, 0) >= since - DEFAULT_LEASE

    def spared_the_journal(self, process, since):
        """Whether only a pool's child has died, and its main process could store what it left."""
        is_child = process.parent is process.worker.main and process.frozen_until < since
        is_clean = self._failed_at.get(process, 0) < since - DEFAULT_LEASE
        return is_child and is_clean and not self.was_harmed(process.parent, since)

    def must_live(self, process):
        """It has sent a request that only its report can bring to light."""
        return any(
            each in self._world.handlers.owed_reports for each in self._with_children(process)
        )

    def kill(self, process):
        if not process.is_dead:
            self.harm(process, "ends")
            process.kill()

    def strike(self, share):
        """Perhaps at the process that is running, at this very point."""
        process = getcurrent().process
        if not hasattr(process, "engine"):
            return
        if self.happens("kills", share) and not self.must_live(process):
            for each in self._with_children(process):
                self.kill(each)
        elif self.happens("freezes", share):
            self._freeze(process)
        elif self._random.random() < 4 * share:
            self.disturb()

    def of_statement(self, is_commit):
        if self.happens("statements", 0.15 if is_commit else 0.03):
            fault, process = self._random.choice(_OF_STATEMENTS), getcurrent().process
            self._failed_at[process] = self._kernel.now
            if fault == "arrives late" and is_commit:  # a claim that its worker has given up on
                self.harm(process, "gives up on a commit")
            self._world.log(f"a {'commit' if is_commit else 'statement'} of {process.name} {fault}")
            return fault
        return None

    def of_message(self, message):
        """The delay of each copy that arrives."""
        if not self.happens("messages", 0.4):
            return [self._world.latency()]
        delays = self._random.choice([[], [], [0, 0], [0, 3], [0.3], [12]])
        self._world.log(f"the message {message.name} arrives after {delays} s")
        return delays

    def is_cut_off(self):
        process, now = getcurrent().process, self._kernel.now
        if is_away := now < max(self._database_back_at, self._cut_off_until.get(process, 0)):
            self._failed_at[process] = now
        return is_away

    def reach_broker(self):
        if self._kernel.now < self._broker_back_at:
            self._kernel.sleep(self._random.choice([0.001, 5]))
            raise ConnectionError

    def hang(self):
        if self.happens("hangs", 0.06):
            until = self._lasting(0.5, 0.5, 12, 35)
            self._world.log(f"a handler of {getcurrent().process.name} hangs until {until:.2f}")
            self._kernel.sleep(until - self._kernel.now)

    def disturb(self):
        """The database, the broker or a whole worker."""
        world, worker = self._world, self._random.choice(self._world.workers)
        if self.happens("outages", 0.03):
            self._database_back_at = max(self._database_back_at, self._lasting(1, 8, 25))
            world.log(f"the database is away until {self._database_back_at:.2f}")
        if self.happens("partitions", 0.05):
            until = self._lasting(3, 15, 25)
            for each in worker.processes:
                self._cut_off_until[each] = until
                self.harm(each, f"is cut off from the database until {until:.2f}", until)
        if self.happens("broker", 0.06):
            self._broker_back_at = max(self._broker_back_at, self._lasting(0, 4, 20))
            world.log(f"the broker is flushed, and away until {self._broker_back_at:.2f}")
            for queue in world.queues.items.values():
                queue.clear()
        if self.happens("restarts", 0.05) and not self.must_live(worker.main):
            world.log(f"{worker.name} is told to stop")
            worker.stop()

    def _freeze(self, process):
        world, until = self._world, self._lasting(0.4, 2, 12, 30)
        worker = getattr(process, "worker", None)
        frozen = worker.processes if worker and self._random.random() < 0.5 else [process]
        if worker and self._random.random() < 0.15 and not self._has_lost_a_worker:
            if not self.must_live(worker.main):
                until, frozen, self._has_lost_a_worker = inf, worker.processes, True
                world.workers.append(Worker(world, "spare", world.pools[0]))
        for each in frozen:
            each.frozen_until = max(each.frozen_until, until)
            self.harm(each, f"is frozen until {until:.2f}", until)

    def _lasting(self, *seconds):
        until = self._kernel.now + self._random.choice(seconds) * self._random.uniform(0.8, 1.2)
        self.over_at = max(self.over_at, until)
        return until

    def _with_children(self, process):
        worker = getattr(process, "worker", None)
        return worker.processes if worker and process is worker.main else [process]
