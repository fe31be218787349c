"""Starting runs and looking at them."""

import json
from typing import Any

import click

from sagas.console import diagram as diagrams
from sagas.console import parsing, render
from sagas.console.admin_service import MAX_PAGE
from sagas.console.commands.shared import (
    NOT_BLANK,
    answer,
    failure,
    filtered,
    json_option,
    open_service,
    read_source,
    saga_option,
    wants_json,
)
from sagas.console.paging import Window
from sagas.core.errors import InvalidInput, NotFound
from sagas.core.run import DEFAULT_PRIORITY
from sagas.core.state import State
from sagas.definition.durations import seconds
from sagas.store.queries import Filter

_PAGE = click.IntRange(1)


@click.command()
@click.argument("saga")
@click.argument("source", metavar="[JSON | FILE | -]", default="-")
@click.option("--wait", is_flag=True, help="Wait for the run; exit 0 only if it completes.")
@click.option(
    "--timeout",
    type=click.FloatRange(0),
    help="Wait for at most this many seconds. Implies --wait.",
)
@click.option(
    "--priority",
    default=DEFAULT_PRIORITY,
    show_default=True,
    type=click.IntRange(1, 5),
    help="From 1, which goes first, to 5.",
)
@click.option("--again", is_flag=True, help="Start a new run if this key's last run failed.")
@json_option
def start(
    saga: str, source: str, wait: bool, timeout: float | None, priority: int, again: bool
) -> None:
    """Start a run and print its id. The input is JSON: an argument, a file or stdin."""
    service = open_service()
    service.saga(saga)
    if timeout is not None:  # before the run exists
        seconds("--timeout", timeout, error=InvalidInput)
    text = read_source(source, service.engine.settings.storage.max_bytes)
    run = service.start(saga, parsing.json_value(text, "the input"), priority, again)
    if not wants_json():
        click.echo(run.id)
    if waits := wait or timeout is not None:
        try:
            run.wait(timeout)
        except TimeoutError as error:
            waiting = " ".join(service.view(run, window=Window()).waits)
            raise failure(f"{error}, and goes on. {waiting}".rstrip()) from None
    view = service.view(run, window=None if wants_json() else Window())
    answer(view, lambda: render.show(view) if waits else None)
    if not run.created:
        raise failure(f"nothing was started: this key already has that run ({view.state})")
    if waits and view.parked:
        raise failure(f"the run is parked at {view.parked[0].operation}: {view.parked[0].reason}")
    if waits and view.state is not State.COMPLETED:
        raise failure(f"the run failed: {view.failure}")


@click.command("list")
@filtered
@click.option("--group", is_flag=True, help="Count the runs by step and error.")
@click.option(
    "--limit",
    default=50,
    show_default=True,
    type=click.IntRange(1, MAX_PAGE),
    help="The most runs to list.",
)
@click.option(
    "--before", type=NOT_BLANK, metavar="RUN_ID", help="The next page: runs older than this one."
)
@json_option
def list_runs(where: Filter, group: bool, limit: int, before: str | None) -> None:
    """List runs, newest first."""
    service = open_service()
    if group:
        causes = service.causes(where)
        answer(causes.groups, lambda: render.groups(causes.groups))
        if causes.other_runs:
            click.echo(causes.rest, err=True)
        return
    page = service.runs(where, limit, before)
    answer(page, lambda: render.table(page.runs) if page.runs else click.echo("No runs.", err=True))
    if page.next and not wants_json():
        total = f"{'over ' * page.total_is_capped}{page.total:,} in all"
        click.echo(f"There are more ({total}); add --before {page.next} to see them.", err=True)


@click.command()
@click.argument("run")
@saga_option
@click.option(
    "--payloads", is_flag=True, help="Also print input, results and errors, secrets masked."
)
@click.option(
    "--items-page",
    type=_PAGE,
    metavar="N",
    help="The page of each step's items, failing ones first.",
)
@click.option("--steps-page", type=_PAGE, metavar="N", help="The page of a long flow's steps.")
@click.option(
    "--history-page", type=_PAGE, metavar="N", help="The page of the timeline; 1 is the newest."
)
@click.option("--all", "whole", is_flag=True, help="Print every page.")
@json_option
def show(run: str, saga: str | None, payloads: bool, whole: bool, **pages: int | None) -> None:
    """Show a run's steps and timeline. RUN is a run id or a business key."""
    service = open_service()
    asked: dict[str, Any] = {name: page for name, page in pages.items() if page}
    if asked and whole:
        raise click.UsageError("give either a page or --all")
    window = None if wants_json() and not (asked or whole) else Window(**asked, whole=whole)
    view = service.view(service.find(run, saga), payloads, window)
    answer(view, lambda: render.show(view))
    if payloads and not wants_json():
        click.echo("\n" + json.dumps(view.payloads, indent=2))
        render.errors(view)


@click.command()
@click.argument("name", metavar="SAGA|RUN")
@json_option
def diagram(name: str) -> None:
    """Draw a saga, or a run coloured by state, in Mermaid."""
    service = open_service()
    try:
        service.saga(name)
    except NotFound as no_saga:
        try:
            chart = diagrams.of_run(service.view(service.find(name)))
        except NotFound as no_run:
            raise NotFound(f"{no_run}, and {no_saga}") from None
    else:
        chart = diagrams.of_saga(service, name)
    answer({"mermaid": chart}, chart)


@click.command()
@click.argument("flow", type=NOT_BLANK)
@click.option("--remove", metavar="NAME", help="Remove a subscriber whose code is gone.")
@json_option
def subscribers(flow: str, remove: str | None) -> None:
    """List the subscribers that a new run of a flow gets."""
    subscriptions = open_service().engine.store.subscriptions
    if remove is not None and not subscriptions.remove(flow, remove):
        raise NotFound(f"{flow} has no subscriber {remove!r}")
    found = [each for _, each in subscriptions.of(flow)]
    answer(found, lambda: render.subscribers(found))
