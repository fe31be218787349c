"""The runtime mode must notice each of these faults in the runtime and the store."""

from dataclasses import replace
from itertools import count, islice

import pytest
from sqlalchemy import select

from sagas.core.run import DEFAULT_PRIORITY
from sagas.runtime.committer import Committer
from sagas.runtime.group_commit import GroupCommit
from sagas.runtime.heartbeat import Heartbeat
from sagas.runtime.journal import Journal
from sagas.runtime.poller import Poller
from sagas.store import bookmarks, changes, limits, work
from sagas.store.bookmarks import SINCE
from sagas.store.commits import Commits
from sagas.store.eras import Eras
from sagas.store.leases import Leases
from sagas.store.locks import Locks
from sagas.store.outbox import Outbox
from sagas.store.reads import Reads
from sagas.store.tables import locks, runs
from tests.simulation.__main__ import play
from tests.simulation.runtime.cluster import Pool
from tests.simulation.runtime.world import RuntimeWorld


def _instead(owner, name, value):
    return lambda patch: patch.setattr(owner, name, value)


def _skipping(owner, name):
    return _instead(owner, name, lambda *_, **__: None)


def _changing(owner, name, change):
    """`change` takes what the function returns, and its arguments."""

    def plant(patch):
        real = getattr(owner, name)
        patch.setattr(owner, name, lambda *given, **more: change(real(*given, **more), *given))

    return plant


def _without_rows(kind):
    return _changing(changes, "_carried", lambda rows, _: (e for e in rows if e[0] != kind))


def _limit(kind, change):
    return _changing(
        limits, "of", lambda found, _: {k: change(*v) if k == kind else v for k, v in found.items()}
    )


def _without_the_version(update, *_):
    kept = (e for e in update._where_criteria if getattr(e, "left", None) is not runs.c.version)
    update._where_criteria = tuple(kept)
    return update


def _renewing_for_ever(patch):
    def init(self, database):
        real(self, database)
        self._renew = self._renew.values(until=1e9)

    real = Leases.__init__
    patch.setattr(Leases, "__init__", init)


def _to_all_who_wait(self, names):
    rows = self._database.execute(select(locks.c.run_id, locks.c.tenure), {})
    return {row[0]: row[1] for row in rows}


def _dropping(taken, outbox, *_):
    outbox.drop(taken)
    return taken


def _answering_the_wrong_thread(patch):
    real = GroupCommit.__init__
    patch.setattr(GroupCommit, "__init__", lambda self, do: real(self, lambda all: do(all)[::-1]))


def _with_one_priority(rows, _):
    return (
        (kind, row | {"priority": DEFAULT_PRIORITY} if kind == "queued" else row)
        for kind, row in rows
    )


def _as_failed(found, *_):
    return {key: replace(each, has_failed=True) for key, each in found.items()}


def _renewing_no_claims(patch):
    real = Leases.renew
    patch.setattr(Leases, "renew", lambda self, id, claims, *more: real(self, id, (), *more))


def _skipping_rows(patch):
    patch.setattr(bookmarks, "LOOKBACKS", ())
    patch.setattr(bookmarks, "OVERLAP", -1)


def _moving_nothing(_, eras, database):
    eras._move = select(SINCE)


def _with(*kinds, also=lambda world: True):
    """Whether a seed has these kinds of fault."""
    return lambda world: {*kinds} <= {*world.faults.kinds} and also(world)


def _is_calm(world):
    return {"kills", "freezes", "partitions", "outages"}.isdisjoint(world.faults.kinds)


def _has_a_backlog(world):
    return _is_calm(world) and [pool.size for pool in world.pools] == [1]


def _claims_ahead(world):
    is_calm = {"freezes", "partitions", "statements"}.isdisjoint(world.faults.kinds)
    return is_calm and world.plans.is_bulk and world.pools == [Pool(True, 1)]


def _shares_statements(world):
    return world.plans.is_bulk and world.pools == [Pool(False, 4)]


def _has(limit):
    return lambda world: any(getattr(each, limit) for each in world.plans.root.policies.values())


def _any(world):
    return True


def _small(world):
    return not world.plans.is_bulk


# How to plant it, which seeds could show it, and the seed to try first. When the runtime changes,
# the search goes on from there, and the test's output has the new seed.
PLANTED = {
    "a compare-and-swap ignores the version": (
        _changing(Commits, "_update_runs", _without_the_version),
        _any,
        1,
    ),
    "a lease never expires": (_renewing_for_ever, _with("kills", also=_small), 34),
    "a lease lists no claims": (_renewing_no_claims, _with("hangs", also=_is_calm), 274),
    "a lease keeps the claims that have ended": (_skipping(Heartbeat, "release"), _small, 0),
    "no grace follows an outage": (_changing(Leases, "pulse", lambda *_: 0), _with("outages"), 63),
    "a report is dropped in an outage": (_skipping(Committer, "postpone"), _with("outages"), 8),
    "no queue is woken again": (_skipping(Poller, "_wake"), _with("messages", "broker"), 10),
    "a reservation never lapses": (_instead(work, "RESERVED_FOR", 10**6), _with("kills"), 11),
    "the queue ignores priorities": (
        _changing(changes, "_carried", _with_one_priority),
        _with("pauses", also=_has_a_backlog),
        129,
    ),
    "a limit is not released": (_without_rows("released"), _has("max_in_flight"), 0),
    "max_in_flight has one slot too many": (
        _limit(limits.IN_FLIGHT, lambda n, _: (n + 1, 0.0)),
        _has("max_in_flight"),
        11,
    ),
    "a rate's slot is free too soon": (
        _limit(limits.RATE, lambda n, period: (n, period / 2)),
        _has("rate"),
        5,
    ),
    "a claim ignores pauses": (
        _changing(changes.Change, "run_row", lambda row, _: row | {"claims": None}),
        _with("pauses"),
        4,
    ),
    "a lock is not passed on": (_without_rows("unlocked"), _small, 2),
    "a lock is granted to all who wait": (_instead(Locks, "grant", _to_all_who_wait), _small, 2),
    "an outbox row is deleted before it is sent": (
        _changing(Outbox, "take", _dropping),
        _with("broker", "kills"),
        13,
    ),
    "again=True takes the key of any run": (_changing(Reads, "find", _as_failed), _small, 0),
    "a shared statement answers the wrong thread": (
        _answering_the_wrong_thread,
        _shares_statements,
        102,
    ),
    "claims that are made ahead have no journal": (
        _skipping(Journal, "restart"),
        _with("kills", also=_claims_ahead),
        1113,
    ),
    "a bookmark skips rows": (_skipping_rows, _small, 0),
    "work is left in an era that has ended": (
        _changing(Eras, "__init__", _moving_nothing),
        _with("pauses", also=_small),
        7,
    ),
}
ON_POSTGRESQL = ("a compare-and-swap ignores the version", "work is left in an era that has ended")


@pytest.mark.parametrize("fault", PLANTED)
def test_the_simulation_notices_a_planted_fault(fault, open_server, monkeypatch):
    plant, could_show_it, known = PLANTED[fault]
    database = "postgresql" if fault in ON_POSTGRESQL else "sqlite"
    with monkeypatch.context() as patch:
        plant(patch)
        with open_server(database) as server:
            seeds = (each for each in count(known) if could_show_it(RuntimeWorld(each, server)))
            found = ((each, p) for each in islice(seeds, 100) if (p := play(each, server)[1]))
            seed, problem = next(found, (None, "nothing was noticed"))
    print(problem)
    assert "Violation" in problem
    with open_server(database) as server:
        assert play(seed, server)[1] is None, "this seed fails without the planted fault too"
