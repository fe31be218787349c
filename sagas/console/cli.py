"""The `sagas` command."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import click
from celery.app.utils import find_app
from sqlalchemy.exc import DBAPIError

from sagas.api.run import Run, get
from sagas.api.saga import start_accepted
from sagas.api.status import Status
from sagas.console import render
from sagas.core.errors import InvalidInput, NotFound, SagaError
from sagas.core.state import State
from sagas.definition.limits import MAX_DEPTH, check_size
from sagas.definition.names import suggestion
from sagas.definition.outcomes import Done, NotDone, Rejected
from sagas.runtime import installation
from sagas.runtime.engine import Engine
from sagas.store.reads import Summary

# Indentation and escapes make a file larger than its value, which has the real limit.
FILE_SLACK = 8

run_argument = click.argument("run")
reason_option = click.option("--reason", default="", help="Why; kept in the run's history.")


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (SagaError, TimeoutError) as error:
            raise click.ClickException(render.printable(str(error))) from None
        except DBAPIError as error:
            cause = str(error.orig).strip().partition("\n")[0]
            database = installation.current().database
            raise click.ClickException(f"cannot use the database {database}: {cause}") from None


@click.group(cls=Commands)
@click.option("-A", "--app", envvar="CELERY_APP", help="The Celery app, as for `celery -A`.")
@click.version_option(package_name="celery-sagas")
def main(app: str | None) -> None:
    """Start, inspect and repair sagas."""


def hosted() -> click.Group:
    """The same commands inside a framework's own command line, which has loaded the app."""
    return Commands("sagas", commands=main.commands, help=main.help)


def _engine() -> Engine:
    """Imports the app only now, so that --help needs none."""
    group = click.get_current_context().parent
    assert group
    program = group.command_path
    if group.command is main:
        name = group.params["app"]
        if not name:
            raise click.UsageError("name the Celery app: sagas -A module ...")
        try:
            app = find_app(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise click.ClickException(f"cannot load the Celery app {name}: {error}") from None
        program = f"sagas -A {name}"
    else:
        app = installation.current().app
    app.loader.import_default_modules()
    engine = installation.current()
    engine.program = program
    return engine


@main.command()
def migrate() -> None:
    """Create or upgrade the saga tables."""
    engine = _engine()
    changed = engine.migrate()
    click.echo(f"{'Migrated' if changed else 'Already up to date:'} {engine.database}")


@main.command()
@click.option("--concurrency", "-c", default=4, type=click.IntRange(1), help="Pool processes.")
def dev(concurrency: int) -> None:
    """Migrate, then run a worker and beat until Ctrl-C."""
    from sagas.console.dev import serve

    sys.exit(serve(_engine(), concurrency))


@main.command()
@click.argument("saga")
@click.argument("source", metavar="[JSON | FILE | -]", default="-")
@click.option("--wait", is_flag=True, help="Wait for the run; exit 0 only if it completes.")
@click.option(
    "--timeout", type=click.FloatRange(0), help="Seconds to wait at most; implies --wait."
)
def start(saga: str, source: str, wait: bool, timeout: float | None) -> None:
    """Start a run and print its id. The input is JSON: an argument, a file or stdin."""
    engine = _engine()
    if saga not in engine.sagas:
        raise NotFound(f"there is no saga {saga!r}. {suggestion(saga, engine.sagas)}")
    definition, storage = engine.sagas[saga], engine.settings.storage
    data = _parse(_read(source, storage.max_bytes), "the input")
    accepted = definition.accept(data, storage, as_json=True)
    [run] = start_accepted(definition, [accepted], engine.framework.link(engine))
    click.echo(run.id)
    status = run.wait(timeout) if wait or timeout is not None else None
    if status:
        render.show(status, engine.command)
    if not run.created:
        state = (status or run.status()).state
        raise click.ClickException(f"nothing was started: this key already has that run ({state})")
    if status and status.state is not State.COMPLETED:
        raise click.ClickException(render.printable(f"the run is {status.state}: {status.failure}"))


@main.command("list")
@click.option("--state", type=click.Choice([state.value for state in State]))
@click.option("--saga", help="Only runs of this saga.")
@click.option("--limit", default=50, show_default=True, type=click.IntRange(1, 100_000))
def list_runs(state: str | None, saga: str | None, limit: int) -> None:
    """List runs, newest first."""
    runs = _summaries(_engine(), limit + 1, state=state, saga=saga)
    render.table(runs[:limit])
    if len(runs) > limit:
        click.echo(f"There are more than {limit}; raise --limit to see them.", err=True)


@main.command()
@run_argument
@click.option("--payloads", is_flag=True, help="Also print the input and results, secrets masked.")
def show(run: str, payloads: bool) -> None:
    """Show a run's steps and timeline. RUN is a run id or a business key."""
    engine = _engine()
    status = _find(engine, run).status()
    render.show(status, engine.command)
    if payloads:
        click.echo("\n" + json.dumps(status.payloads(), indent=2))


@main.command()
@run_argument
@reason_option
def retry(run: str, reason: str) -> None:
    """Give a parked run fresh attempts."""
    _report("Retried", _find(_engine(), run).retry(reason))


@main.command()
@run_argument
@reason_option
def cancel(run: str, reason: str) -> None:
    """Unwind a run that has not reached its pivot."""
    _report("Cancelled", _find(_engine(), run).cancel(reason))


@main.command()
@run_argument
@click.argument("operation")
@click.argument("outcome", type=click.Choice(["done", "not-done", "rejected"]))
@click.option("--result", metavar="JSON", help="With done: what the step would have returned.")
@click.option("--new-key", is_flag=True, help="With not-done: retry under a new idempotency key.")
@reason_option
def resolve(
    run: str, operation: str, outcome: str, result: str | None, new_key: bool, reason: str
) -> None:
    """Say what an operation really did, after checking with its provider."""
    if (result is not None and outcome != "done") or (new_key and outcome != "not-done"):
        raise click.UsageError("--result goes with done, and --new-key with not-done")
    answers = {
        "done": Done(None if result is None else _parse(result, "--result")),
        "not-done": NotDone(new_key),
        "rejected": Rejected(reason or "rejected by an operator"),
    }
    try:
        status = _find(_engine(), run)._resolve(operation, answers[outcome], reason, as_json=True)
    except InvalidInput as error:
        raise InvalidInput(f"{error}. Give it as JSON with --result") from None
    _report("Resolved", status)


@main.command()
@click.argument("flow")
@click.option("--remove", metavar="NAME", help="Forget a subscriber whose code is gone.")
def subscribers(flow: str, remove: str | None) -> None:
    """List the subscribers that a new run of a flow gets."""
    subscriptions = _engine().store.subscriptions
    if remove is not None and not subscriptions.remove(flow, remove):
        raise NotFound(f"{flow} has no subscriber {remove!r}")
    render.subscribers([each for _, each in subscriptions.of(flow)])


def _report(verb: str, status: Status) -> None:
    click.echo(f"{verb}. Run {status.id} is now {status.state}.")
    render.ways_out(status, installation.current().command)


def _summaries(engine: Engine, most: int, **equal: str | None) -> list[Summary]:
    execute = engine.framework.link(engine).execute
    return engine.store.reads.summaries(execute, most, **equal)


def _find(engine: Engine, name: str) -> Run:
    try:
        return get(name)
    except NotFound:
        found = _summaries(engine, 10, key=name) if name.isprintable() else []
    if not found:
        raise NotFound(f"no run has the id or key {name!r}")
    if len(found) > 1:
        choices = ", ".join(f"{each.id} ({each.saga})" for each in found)
        raise NotFound(f"several runs have this key; give an id: {choices}")
    return Run(engine, found[0].id)


def _read(source: str, max_bytes: int) -> str | bytes:
    if source.lstrip().startswith(("{", "[")):
        return source
    if source == "-" and sys.stdin.isatty():
        raise click.UsageError("give the input as JSON, name a file, or pipe it in")
    try:
        with click.open_file(source.removeprefix("@"), "rb") as file:
            content: bytes = file.read(FILE_SLACK * max_bytes + 1)
    except OSError as error:
        shown = f" {source!r}" if Path(source).suffix == ".json" else ""  # else it may be a payload
        raise InvalidInput(
            f"the input{shown} is neither a JSON object nor a readable file ({error.strerror})"
        ) from None
    check_size(-(-len(content) // FILE_SLACK), max_bytes, "the input")
    return content


def _parse(text: str | bytes, label: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for name, count in Counter(name for name, _ in pairs).most_common(1):
            if count > 1:
                raise InvalidInput(f"{label} gives {name!r} twice")
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise InvalidInput(f"{label} is not valid JSON: {error}") from None
    except UnicodeDecodeError:
        raise InvalidInput(f"{label} is not valid JSON: save it as UTF-8") from None
    except RecursionError:
        raise InvalidInput(
            f"{label} is nested deeper than the limit of {MAX_DEPTH} levels"
        ) from None
