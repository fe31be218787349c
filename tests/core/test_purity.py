"""`decide` leaves its arguments as they were, and equal arguments give equal results.

The engine relies on both when it decides again after a commit that lost a race.
"""

import pickle
from itertools import count

import pytest

from sagas import Refused
from sagas.core.decide import decide
from sagas.core.events import Report
from sagas.core.state import Operation
from tests.simulation import operators, world


def deep_copy(value):
    """Several times as fast as `copy.deepcopy`."""
    return pickle.loads(pickle.dumps(value))


def check_purity(function, seeds, monkeypatch):
    """Plays schedules with `function` as `decide`. Dataclasses compare fields, and not caches."""

    def outcome(arguments):
        try:
            return function(*arguments)
        except Refused as refusal:
            return str(refusal)

    def checked(*arguments):
        before = deep_copy(arguments)
        first = outcome(arguments)
        assert arguments == before, "it changed its arguments"
        assert outcome(before) == first, "it gave another result the second time"
        if isinstance(first, str):
            raise Refused(first)
        return first

    monkeypatch.setattr(world, "decide", checked)
    monkeypatch.setattr(operators, "decide", checked)
    for seed in seeds:
        print("seed", seed)
        world.World(seed).play()


def test_decide_is_pure(monkeypatch):
    check_purity(decide, range(300), monkeypatch)


def test_a_change_to_the_run_is_noticed(monkeypatch):
    monkeypatch.setattr(Operation, "copy", lambda operation: operation)
    with pytest.raises(AssertionError, match="changed its arguments"):
        check_purity(decide, range(10), monkeypatch)


def test_a_change_to_the_event_is_noticed(monkeypatch):
    def impure(run, event, *rest):
        if isinstance(event, Report):
            event.token += "!"
        return decide(run, event, *rest)

    with pytest.raises(AssertionError, match="changed its arguments"):
        check_purity(impure, range(10), monkeypatch)


def test_a_hidden_input_is_noticed(monkeypatch):
    clock = count()

    def impure(run, event, now, *rest):
        return decide(run, event, now + next(clock), *rest)

    with pytest.raises(AssertionError, match="another result"):
        check_purity(impure, range(10), monkeypatch)
