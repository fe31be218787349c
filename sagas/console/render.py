"""Runs as text. Lines are never wrapped or cut, so that ids survive a pipe."""

from collections.abc import Iterable, Iterator, Sequence

import click

from sagas.api.status import HistoryEntry
from sagas.console.listings import Listing, Row
from sagas.console.paging import Paging
from sagas.console.views import RunView
from sagas.console.wording import moment as moment
from sagas.console.wording import utc
from sagas.core.plan import StepPlan, Subscription
from sagas.store.queries import Group, Summary

_COLOURS = {
    **dict.fromkeys(("completed", "done"), "green"),
    **dict.fromkeys(("compensating", "compensated", "unknown"), "yellow"),
    **dict.fromkeys(("failed", "rejected", "manual_intervention", "parked"), "red"),
}


def printable(text: str) -> str:
    """Users' text must not move the cursor or forge a line."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def table(runs: Sequence[Summary]) -> None:
    rows = [
        (run.id, run.saga, run.state, ",".join(run.steps), moment(run.created_at), run.key)
        for run in runs
    ]
    _columns([("RUN", "SAGA", "STATE", "AT", "STARTED (UTC)", "KEY"), *rows])


def groups(found: Sequence[Group]) -> None:
    rows = [
        (
            f"{each.count:,}",
            each.saga,
            each.state,
            ",".join(each.steps),
            moment(each.since),
            each.error,
        )
        for each in found
    ]
    _columns([("RUNS", "SAGA", "STATE", "AT", "SINCE (UTC)", "ERROR"), *rows])


def subscribers(subscriptions: Sequence[Subscription]) -> None:
    rows = [
        (each.name, each.policies[each.name].queue, step.on, ", ".join(step.emits), step.failure)
        for each in subscriptions
        for step in [each.step or StepPlan(each.name)]
    ]
    _columns([("SUBSCRIBER", "QUEUE", "TAKES", "EMITS", "ON FAILURE"), *rows])


def show(run: RunView) -> None:
    _columns([(run.saga, run.key, run.state, f"run {run.id}")])
    lines = [f"A step of run {run.parent}."] if run.parent else []
    for line in (*lines, *run.notes, *run.waits, ""):
        click.echo(printable(line))
    _listing(run.operations, "--steps-page")
    for each in run.fan_outs:
        click.echo(f"\nItems of {each.step}: {each.summary}")
        _listing(each, "--items-page")
    if run.events:
        click.echo("\nEvents:")
        names = {each.id: f"after {each.name}" for each in run.events}
        _columns(
            ((each.name, each.id, names.get(each.causation_id or "", "")) for each in run.events),
            indent="  ",
        )
    if run.history_paging.pages > 1 and run.interventions:
        click.echo("\nWhat people did:")
        _timeline(run, run.interventions)
    click.echo(f"\nTimeline, from {utc(run.created_at)}:")
    _timeline(run, run.history)
    _more(run.history_paging, "--history-page")
    ways_out(run)


def errors(run: RunView) -> None:
    for each in run.errors or ():
        click.echo(f"\n{each.operation} #{each.attempt}, at {utc(each.at)}:")
        for line in each.traceback.split("\n"):
            click.echo("  " + printable(line))


def ways_out(run: RunView) -> None:
    for parked in run.parked:
        click.echo("\n" + printable(f"Parked at {parked.operation}: {parked.reason}."))
        click.echo(f"{parked.known} {parked.not_known}")
        _columns(((f"{way.when}:", way.command) for way in parked.ways_out), indent="  ")
        if parked.advice:
            click.echo(parked.advice)


def counted(runs: int) -> str:
    return f"{runs:,} run{'' if runs == 1 else 's'}"


def _listing(listing: Listing, option: str) -> None:
    _columns(map(_row, listing.rows), indent="  ")
    _more(listing.paging, option)


def _row(row: Row) -> tuple[str, ...]:
    attempts = f"{row.attempts} attempt{'' if row.attempts == 1 else 's'}"
    begun = (attempts, f"key {row.idempotency_key}") if row.idempotency_key else ("", "")
    note = f"{row.note}  {row.value}".strip()
    return row.name, row.state, *(("", f"run {row.child}") if row.child else begun), note


def _timeline(run: RunView, entries: Iterable[HistoryEntry]) -> None:
    rows = (
        (
            f"+{max(0, (entry.at - run.created_at).total_seconds()):.2f}s",
            (entry.operation or "") + (f" #{entry.attempt}" if entry.attempt else ""),
            entry.event,
            f"{entry.detail} (by {entry.by})".lstrip() if entry.by else entry.detail,
        )
        for entry in entries
    )
    _columns(rows, indent="  ")


def _more(paging: Paging, option: str) -> None:
    if paging.pages > 1:
        following = f"{option} {paging.page + 1} or " * (paging.page < paging.pages)
        click.echo(f"  {paging}. Add {following}--all for more.")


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
