"""Looking after the database."""

import click

from sagas.console import checkup, render
from sagas.console.commands.shared import (
    answer,
    by_option,
    dry_run_option,
    duration_option,
    failure,
    json_option,
    open_service,
    reason_option,
    saga_option,
)
from sagas.runtime import retention


@click.command()
@json_option
def migrate() -> None:
    """Create or upgrade the saga tables."""
    engine = open_service().engine
    changed = engine.migrate(lambda line: click.echo(line, err=True))
    answer(
        {"changed": changed},
        f"{'Migrated' if changed else 'Already up to date:'} {engine.database}",
    )


@click.command()
@json_option
def check() -> None:
    """Check that this code is safe to deploy.

    Exits non-zero if runs in flight could not go on with it, or if something else is wrong.
    """
    found = checkup.check(open_service())
    lines = [f"error: {each}" for each in found.errors] + [
        f"warning: {each}" for each in found.warnings
    ]
    lines += map(str, found.stalls)
    swept = "never" if found.last_sweep_age is None else f"{found.last_sweep_age:.0f} s ago"
    lines.append(f"Runs in flight: {found.runs_in_flight:,}. Last sweep: {swept}.")
    answer(found, "\n".join(map(render.printable, lines)))
    if found.errors:
        raise failure("this code is not safe to deploy")
    if found.is_stalled:
        raise failure("some work is stalled")


@click.command()
@duration_option(
    "--older-than",
    "Prune runs that ended more than AGE ago, such as 90d. The default is saga_retention.",
)
@dry_run_option
@json_option
def prune(older_than: float | None, dry_run: bool) -> None:
    """Delete the data of old finished runs.

    Their business keys are kept, so starting one again runs nothing.
    """
    engine = open_service().engine
    age = engine.settings.retention if older_than is None else older_than
    if age is None:
        raise click.UsageError("give --older-than, or set saga_retention")
    count = (
        engine.store.upkeep.count_prunable(age) if dry_run else sum(retention.prune(engine, age))
    )
    answer({"runs": count}, f"{'Would prune' if dry_run else 'Pruned'} {count:,} runs.")
    if not count:
        raise failure("no finished run is that old")


@click.command()
@click.argument("run")
@saga_option
@reason_option
@by_option
@json_option
def erase(run: str, saga: str | None, reason: str, by: str | None) -> None:
    """Delete a finished run's input, results and history.

    This cannot be undone.
    """
    service = open_service(by)
    found = service.find(run, saga)
    found.erase(reason, service.by)
    answer({"id": found.id}, f"Erased run {found.id}. Its key stays taken.")


@click.command()
@json_option
def rekey() -> None:
    """Encrypt every stored secret again, with the current key.

    That is the first key in saga_secret_keys.
    """
    count = sum(retention.rekey(open_service().engine))
    answer({"values": count}, f"Encrypted {count:,} values again.")
    if not count:
        raise failure("no stored value holds a secret")
