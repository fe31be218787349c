"""Runs as text. Lines are never wrapped or cut, so that ids survive a pipe."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime

import click

from sagas.api.status import OperationStatus, Status
from sagas.core.plan import COMPENSATE, StepPlan, Subscription
from sagas.core.state import Cause
from sagas.store.reads import Summary

_COLOURS = {
    **dict.fromkeys(("completed", "done"), "green"),
    **dict.fromkeys(("compensating", "compensated", "unknown"), "yellow"),
    **dict.fromkeys(("failed", "rejected", "manual_intervention", "parked"), "red"),
}


def printable(text: str) -> str:
    """Users' text must not move the cursor or forge a line."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def table(runs: Sequence[Summary]) -> None:
    if not runs:
        click.echo("No runs.", err=True)
        return
    rows = [
        (run.id, run.saga, run.state, _moment(datetime.fromtimestamp(run.created_at, UTC)), run.key)
        for run in runs
    ]
    _columns([("RUN", "SAGA", "STATE", "STARTED (UTC)", "KEY"), *rows])


def subscribers(subscriptions: Sequence[Subscription]) -> None:
    rows = [
        (each.name, each.policies[each.name].queue, step.on, ", ".join(step.emits), step.failure)
        for each in subscriptions
        for step in [each.step or StepPlan(each.name)]
    ]
    _columns([("SUBSCRIBER", "QUEUE", "TAKES", "EMITS", "ON FAILURE"), *rows])


def show(status: Status, command: Callable[[str], str]) -> None:
    _columns([(status.saga, status.key, status.state, f"run {status.id}")])
    if status.failure and not any(each.reason == status.failure.reason for each in status.parked):
        click.echo(printable(f"Cause: {status.failure}"))
    click.echo()
    steps = [each for step in status.steps.values() for each in (step, step.compensation) if each]
    _columns(map(_step_row, [*steps, *status.hooks.values()]), indent="  ")
    if status.events:
        click.echo("\nEvents:")
        names = {each.id: each.name for each in status.events}
        causes = {
            each.id: f"after {names[each.causation_id]}" if each.causation_id else ""
            for each in status.events
        }
        _columns(((each.name, each.id, causes[each.id]) for each in status.events), indent="  ")
    click.echo(f"\nTimeline, from {_moment(status.created_at)} UTC:")
    timeline = (
        (
            f"+{max(0, (entry.at - status.created_at).total_seconds()):.2f}s",
            (entry.operation or "") + (f" #{entry.attempt}" if entry.attempt else ""),
            entry.event,
            entry.detail,
        )
        for entry in status.history
    )
    _columns(timeline, indent="  ")
    ways_out(status, command)


def ways_out(status: Status, command: Callable[[str], str]) -> None:
    for parked in status.parked:
        name = parked.operation
        resolve = command(f"resolve {status.id} {name}")
        done = f"{resolve} done" + ("" if name.endswith(COMPENSATE) else " --result JSON")
        retry = command(f"retry {status.id}")
        ways = [("Once the cause is fixed", retry), ("If it was done by hand", done)]
        if parked.cause == Cause.PIVOT:
            ways = [("Once it is undone by hand", f"{resolve} rejected"), ("To let it stand", done)]
        elif parked.cause == Cause.STALLED:
            ways = [ways[0], ("To unwind it", command(f"cancel {status.id}"))]
        elif parked.cause == Cause.UNSTORABLE:
            ways = [("To give its result", done)]
        elif parked.cause in (Cause.UNKNOWN, Cause.DISPUTED):
            ways = [("If it took effect, exactly once", done)]
            step = status.steps[name.removesuffix(COMPENSATE)]
            operation = step.compensation if step.compensation and name != step.name else step
            if operation.state not in ("done", "compensated"):
                ways.append(("If it did not, to try again", f"{resolve} not-done"))
                ways.append(("If it did not, to give up", f"{resolve} rejected"))
                ways.append(("To apply the rules again", retry))
        click.echo("\n" + printable(f"Parked at {name}: {parked.reason}."))
        _columns(((f"{when}:", what) for when, what in ways), indent="  ")


def _step_row(each: OperationStatus) -> tuple[str, ...]:
    attempts = f"{each.attempts} attempt{'' if each.attempts == 1 else 's'}"
    begun = (attempts, f"key {each.idempotency_key}") if each.attempts else ("", "")
    return (each.name, each.state, *begun, each.reason)


def _moment(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}"


def aligned(rows: Iterable[Sequence[str]], styled: bool = False) -> Iterator[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            (click.style(cell, _COLOURS[cell]) if styled and cell in _COLOURS else cell)
            + " " * (width - len(cell))
            for cell, width in zip(row, widths, strict=True)
        )
        yield "  ".join(padded).rstrip()


def _columns(rows: Iterable[Sequence[str]], indent: str = "") -> None:
    for line in aligned(rows, styled=True):
        click.echo(indent + line)
