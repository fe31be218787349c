"""The verbs that change runs."""

import sys
from io import StringIO

import click

from sagas.api.run import Run
from sagas.console import bulk, parsing, render
from sagas.console.admin_service import OUTCOMES, AdminService, Verb
from sagas.console.commands.shared import (
    answer,
    by_option,
    confirm,
    dry_run_option,
    duration_option,
    failure,
    filtered,
    json_option,
    open_service,
    reason_option,
    saga_option,
)
from sagas.console.views import Changed
from sagas.core.errors import InvalidInput
from sagas.core.state import State
from sagas.store.queries import Filter

MAX_LISTED = 50


def _one_or_many(verb: Verb) -> click.Command:
    done, _, about = bulk.VERBS[verb]
    asks = verb != "retry"  # which ends nothing, and sends nothing before its time

    @click.command(
        verb, help=f"{about} Give a run id or business key as RUN, or filters to choose many runs."
    )
    @click.argument("run", required=False)
    @filtered
    @click.option(
        "--all", "everything", is_flag=True, help="Choose every run that this repair can apply to."
    )
    @click.option(
        "--yes", is_flag=True, hidden=not asks, help="Change many runs without asking to confirm."
    )
    @dry_run_option
    @reason_option
    @by_option
    @json_option
    def command(
        run: str | None,
        where: Filter,
        everything: bool,
        yes: bool,
        dry_run: bool,
        reason: str,
        by: str | None,
    ) -> None:
        # Beside RUN, --saga only says whose key it is.
        chooses = everything or where != Filter(saga=None if run is None else where.saga)
        if (run is None) != chooses:
            raise click.UsageError("give either RUN, --all, or filters such as --saga and --step")
        service = open_service(by)
        if run is not None:
            changed = service.repair(verb, service.find(run, where.saga), reason, dry_run)
            _report(service, f"Would be {done}" if dry_run else done.capitalize(), changed, dry_run)
            return
        ids = service.ids(bulk.aimed(verb, where))
        if ids and asks and not (yes or dry_run):
            confirm(f"{verb} {render.counted(len(ids))}")
        each = service.repair_each(verb, ids, reason, dry_run)
        shown_on = sys.stderr if sys.stderr.isatty() else StringIO()  # click 8.1 has no `hidden`
        with click.progressbar(each, len(ids), file=shown_on, show_pos=True) as bar:
            results = list(bar)
        count = sum(result.changed for result in results)
        lines = [*_listed(results, dry_run), bulk.summary(verb, count, len(results), dry_run)]
        answer(results, "\n".join(map(render.printable, lines)))
        if not count:
            raise failure(f"no run could be {done}" if results else "no run matches")

    return command


def _listed(results: list[Changed], dry_run: bool) -> list[str]:
    """Every refusal, last so that it stays on the screen. A dry run also shows some of the rest."""
    accepted = [each for each in results if each.changed and dry_run]
    refused = [each for each in results if not each.changed]
    lines = [
        f"{each.id}  {each.saga} {each.key}  {each.refused or each.state}"
        for each in (*accepted[:MAX_LISTED], *refused)
    ]
    if len(accepted) > MAX_LISTED:
        lines.insert(MAX_LISTED, f"and {len(accepted) - MAX_LISTED:,} more; see --json")
    return lines


retry = _one_or_many("retry")
cancel = _one_or_many("cancel")
finish = _one_or_many("finish")
wake = _one_or_many("wake")


@click.command()
@click.argument("run")
@click.argument("operation")
@click.argument("outcome", type=click.Choice(OUTCOMES))
@saga_option
@click.option(
    "--result",
    metavar="JSON",
    help="With done or finish: the step's result. With again: its carry.",
)
@duration_option("--after", "With again: the wait before the next round, such as 3d.")
@click.option("--new-key", is_flag=True, help="With not-done: retry under a new idempotency key.")
@click.option(
    "--attempt",
    type=click.IntRange(0),
    metavar="N",
    help="The attempt that you checked with the provider. It must still be the latest.",
)
@reason_option
@by_option
@json_option
def resolve(
    run: str,
    operation: str,
    outcome: str,
    saga: str | None,
    result: str | None,
    after: float | None,
    new_key: bool,
    attempt: int | None,
    reason: str,
    by: str | None,
) -> None:
    """Say what an operation really did.

    Check with its provider first. OPERATION is a step, such as charge, or its compensation,
    such as charge.compensate. `sagas show RUN` prints the commands that fit a parked run.

    \b
    done      It took effect.
    finish    It took effect, and completes the run early.
    not-done  It had no effect, and may be sent again.
    again     This round had no effect, so the next may begin.
    rejected  It had no effect, and has failed.
    """
    service, value = (
        open_service(by),
        None if result is None else parsing.json_value(result, "--result"),
    )
    found = service.find(run, saga)
    try:
        changed = service.resolve(
            found, operation, outcome, reason, value, new_key, attempt, after=after or 0
        )
    except InvalidInput as error:
        if outcome not in ("done", "finish") or new_key or after:
            raise
        raise InvalidInput(f"{error}. Give the step's result as JSON, with --result") from None
    _report(service, "Resolved", changed)


@click.command()
@click.argument("run")
@click.argument("name")
@click.argument("value", metavar="[JSON]", default="null")
@saga_option
@by_option
@json_option
def signal(run: str, name: str, value: str, saga: str | None, by: str | None) -> None:
    """Send a signal to a run. One that comes early is kept."""
    service = open_service(by)
    changed = service.signal(service.find(run, saga), name, parsing.json_value(value, "the value"))
    if not changed.changed:
        raise failure(f"nothing was sent: the run has already had {name}")
    _report(service, "Sent", changed)


@click.command()
@click.argument("saga")
@click.argument("operation")
@reason_option
@by_option
@json_option
def pause(saga: str, operation: str, reason: str, by: str | None) -> None:
    """Pause an operation in every run.

    Use it while a provider is down. `sagas resume` ends the pause.
    """
    open_service(by).pause(saga, operation, reason)
    answer({"saga": saga, "operation": operation, "paused": True}, f"Paused {operation} of {saga}.")


@click.command()
@click.argument("saga")
@click.argument("operation")
@json_option
def resume(saga: str, operation: str) -> None:
    """Let a paused operation go on."""
    open_service().resume(saga, operation)
    answer(
        {"saga": saga, "operation": operation, "paused": False}, f"Resumed {operation} of {saga}."
    )


def _report(service: AdminService, done: str, changed: Changed, dry_run: bool = False) -> None:
    def text() -> None:
        click.echo(
            f"{done}. Run {changed.id} {'would then be' if dry_run else 'is now'} {changed.state}."
        )
        if changed.state is State.MANUAL_INTERVENTION and not dry_run:
            render.ways_out(service.view(Run(service.engine, changed.id)))

    answer(changed, text)
