"""The shared handlers, as the executor calls them."""

from dataclasses import dataclass
from functools import partial
from math import inf

from billiard.exceptions import SoftTimeLimitExceeded
from greenlet import GreenletExit, getcurrent

from sagas import Refused
from sagas.definition.waits import Spawn
from sagas.store.failures import UNAVAILABLE
from tests.simulation.providers import ERROR


@dataclass
class Call:
    """In place of a handler with its arguments."""

    handle: object
    spawn: object = None
    error: object = None
    lease_lapsed: bool = True
    must_report: bool = False

    def __call__(self, finish):
        return self.handle(self)

    def note_error(self, error):
        if not isinstance(error, (*UNAVAILABLE, Refused, SoftTimeLimitExceeded)):
            getcurrent().process.kernel.fail(error)
        return ""


class Handlers:
    def __init__(self, world):
        self._world, self._slowness = world, 0.001 if world.plans.is_bulk else 0.3
        self.ended_at = {}  # by token, for those that were entered
        self.died_inside = set()  # processes
        self._owed = {}  # by token: attempts that only their own report can bring to light

    @property
    def owed_reports(self):
        return [self._world.claimants[token] for token in self._owed]

    def note_commit(self, run):
        for token, (run_id, name) in list(self._owed.items()):
            if run_id == run.id and getattr(run.operations[name].claim(token), "reported", True):
                del self._owed[token]

    def bind(self, saga, storage, run, input, name, claim):
        return Call(partial(self._handle, run.id, name, claim))

    def _handle(self, run_id, name, claim, call):
        """A request leaves some time after the handler is entered, and its reply takes time too."""
        run, transaction = self._world.runs[run_id], self._world.network.transaction
        self.ended_at[claim.token] = inf
        try:
            self._take_time(name)
            with self._world.kernel.checked():
                answer, with_it = self._world.call(call, self._world.runs[run_id], name, claim)
                answer = self._world.perhaps_again(run, name, answer)
            if isinstance(with_it, Spawn):
                call.spawn = with_it
            elif transaction:
                transaction.on_commit.append(partial(with_it, run))
            if call.must_report:
                self._owed[claim.token] = run_id, name
            self._take_time(name)
        except SoftTimeLimitExceeded:
            return ERROR
        except GreenletExit:
            self.died_inside.add(getcurrent().process)
            raise
        finally:
            self.ended_at[claim.token] = self._world.now
        return answer

    def _take_time(self, name):
        if self._world.server.has_row_locks or not self._world.network.transaction:
            self._world.faults.strike(0.04)
            self._world.kernel.sleep(
                self._world.random.uniform(0, self._slowness if "b" in name else 0.001)
            )
            self._world.faults.hang()
