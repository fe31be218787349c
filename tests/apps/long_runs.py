"""Runs with many steps, progress or a long sleep. Each function makes them in the sandbox."""

import re

import sagas
from sagas.runtime import registry
from tests.apps.incidents import add, new, settled

# Of `counted_attempts`: a minute's attempts, the errors, the mean and the bound on 95%.
FIGURES = re.compile(r"2\.\d\s*20%\s*500 ms\s*250 ms")


def many_steps(sandbox):
    """Parked at the last of 60."""
    saga = new("long")
    for number in range(59):
        add(saga, f"step-{number}", undone=False)

    @saga.step(name="step-59")
    def last() -> None:
        raise TimeoutError

    return settled(sandbox, saga)


def progressing(sandbox):
    saga = new("exporting")

    @saga.step
    def export(ctx: sagas.Context) -> sagas.Accepted | None:
        ctx.progress(1200, 5000)
        return sagas.Accepted(within=600)

    return settled(sandbox, saga)


def sleeping_by_guest(sandbox, *guests):
    saga = new("sleepy", labels=["guests"])
    for name in ("first", "second"):
        add(saga, name, delay=3600)
    return [settled(sandbox, saga, f"for {guest}", guests=[guest]) for guest in guests]


def counted_attempts(sandbox):
    add(new("counted"), "call")
    counts = {"done": 24, "rejected": 6, "seconds": 15, "0.25": 30}
    store = registry.current().store
    store.counters.add({("sagas.counted.call", name): n for name, n in counts.items()})
