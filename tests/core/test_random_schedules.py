"""Seeded schedules of crashes, freezes, lost replies and operators, judged by a model provider."""

from contextlib import suppress
from random import Random

import pytest

from sagas import Refused
from sagas.core.state import Attempt
from tests.core.driver import DONE, ERROR, NOT_DONE, PARKED, REJECTED, SETTLE, TRY_AGAIN, Driver


class World:
    def __init__(self, seed):
        self.random = random = Random(seed)

        def options():
            flags = {name: random.random() < 0.5 for name in ("idempotent", "reconciled")}
            return flags | {"attempts": random.choice([1, 2, 3])}

        shape = random.choice([{}, {}, {"pivot": True}, {"best_effort": True}])
        self.d = Driver(undo=options(), **shape, **options())
        self.effects = [("a", 0, self.d.now)]  # operation, key, when it lands
        self.unsent, self.unreported = [], []

    def landed(self, name, key=None):
        mine = [each for each in self.effects if each[0] == name and key in (None, each[1])]
        return [each for each in mine if each[2] <= self.d.now]

    def send(self, taken, faults):
        name, claim = taken
        if not isinstance(claim, Attempt):
            found = DONE if self.landed(name, claim.key) else NOT_DONE
            return ERROR if faults and self.random.random() < 0.2 else found
        known = claim.key_ttl and any(each[:2] == (name, claim.key) for each in self.effects)
        fate = self.random.choice("ddrtlsn" if faults else "d")
        if fate == "r" and known and self.landed(name, claim.key):
            fate = "d"
        if fate in "dls" and not known:
            delay = self.random.uniform(0, SETTLE) if fate == "s" else 0
            self.effects.append((name, claim.key, self.d.now + delay))
        return {"d": DONE, "r": REJECTED, "t": TRY_AGAIN}.get(fate, ERROR)

    def step(self, faults):
        d, random = self.d, self.random
        move = random.choice("tttssssrrrrwwfkco" if faults else "tsrw")
        if move == "t" and d.queued and (taken := d.take(random.choice(d.queued))):
            self.unsent.append(d.keep_alive(taken))
        elif move == "s" and self.unsent:
            taken = self.unsent.pop(random.randrange(len(self.unsent)))
            # A frozen attempt that wakes is assumed to live to report.
            self.unreported.append((taken, self.send(taken, faults), taken[1].token not in d.alive))
        elif move == "r" and self.unreported:
            d.report(*self.unreported.pop(random.randrange(len(self.unreported)))[:2])
        elif move == "w":
            d.wait(random.choice([1, 15, 100]) if faults else 5)
        elif move == "f" and self.unsent:
            d.alive.discard(random.choice(self.unsent)[1].token)
            d.wait(100)
        elif move == "k" and self.unreported and not self.unreported[0][2]:
            d.alive.discard(self.unreported.pop(0)[0][1].token)
        elif move in "co":
            with suppress(Refused):
                d.retry() if move == "o" else random.random() < 0.3 and d.cancel()

    def play(self):
        for _ in range(70):
            self.step(faults=True)
        for _ in range(5000):
            idle = not (self.unsent or self.unreported or self.d.queued)
            if idle and self.d.run.due_at == float("inf"):
                break
            self.d.wait(self.d.run.due_at - self.d.now + 1e-6) if idle else self.step(faults=False)
        self.d.now += SETTLE


@pytest.mark.parametrize("block", range(4))
def test_every_run_rests_and_its_state_matches_the_ledger(block):
    states = set()
    for seed in range(block * 300, (block + 1) * 300):
        world = World(seed)
        world.play()
        run, count = world.d.run, lambda name: len(world.landed(name))  # noqa: B023
        states.add(run.state)
        if run.state == "completed":
            optional = run.plan.action("b").best_effort and run.operations["b"].result is None
            assert [count(name) for name in "abc"] == [1, 0 if optional else 1, 1], seed
            assert count("a.compensate") == count("b.compensate") == 0, seed
        elif run.state == "failed":
            assert count("a") == count("a.compensate") == 1, seed
            assert count("b") == count("b.compensate") <= 1, seed
        else:
            assert run.state == PARKED, seed
    assert states == {"completed", "failed", PARKED}
