"""Forgets finished runs, and re-encrypts the rest."""

from collections.abc import Iterator

from sagas.core.errors import Refused
from sagas.core.events import Entry
from sagas.core.run import RunState
from sagas.core.state import State
from sagas.definition.inputs import digests_of_json
from sagas.definition.secrets import MARKER
from sagas.runtime.engine import Engine
from sagas.runtime.unit_of_work import UnitOfWork
from sagas.store.queries import Filter
from sagas.store.reads import Snapshot

MAX_TRIES = 100_000


def prune(engine: Engine, older_than: float) -> Iterator[int]:
    """Gives the size of each batch as it commits."""

    def leave(saga: str, stored: str, generated: list[str]) -> str:
        if saga not in engine.sagas:
            return digests_of_json(stored, generated)
        return engine.sagas[saga].input.digests(stored, generated, engine.settings.storage.keyring)

    while pruned := engine.store.upkeep.prune(older_than, leave):
        yield pruned


def erase(unit: UnitOfWork, run_id: str, reason: str, by: str) -> None:
    """With its child runs, whose data came from it, and the earlier tries at its key."""
    engine = unit.engine
    with unit.writing(several=True) as execute:
        family: list[Snapshot] = [engine.load(run_id, execute)]
        if (parent := family[0].run.progress.parent) and not engine.load(
            parent.run_id, execute
        ).run.progress.pruned:
            raise Refused(f"the run is a step of run {parent.run_id}; erase that one")
        same_key = Filter(saga=family[0].run.plan.saga, key=family[0].key)
        earlier = engine.store.queries.runs(execute, same_key, MAX_TRIES, before=run_id)
        tries = engine.store.reads.load((each.id for each in earlier), execute).values()
        family += (each for each in tries if not each.run.progress.parent)
        for each in family:
            _check_over(each.run)
            operations = engine.store.reads.whole(each.run, execute).values()
            children = (op.child.run_id for op in operations if op.child)
            family += engine.store.reads.load(children, execute).values()
        entry = Entry("erased", family[0].run.state, detail=reason, by=by)
        versions = {each.run.id: each.version for each in family}
        if not engine.store.upkeep.erase(execute, versions, digests_of_json(), entry):
            raise Refused("the run has just changed; look at it again")


def rekey(engine: Engine) -> Iterator[int]:
    """Gives the number of values in each batch as it commits."""
    rotated, last = engine.settings.storage.keyring.rotated, ""
    while True:
        found, values = engine.store.upkeep.rewrite(last, MARKER, rotated)
        if found is None:
            return
        last = found
        yield values


def _check_over(run: RunState) -> None:
    if run.state not in (State.COMPLETED, State.FAILED):
        raise Refused(f"run {run.id} is {run.state}; only a completed or failed run can be erased")
    if run.progress.live:
        raise Refused(f"run {run.id} still has {run.progress.live[0]} in flight")
