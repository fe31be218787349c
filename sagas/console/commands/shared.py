"""What the commands have in common: the app, options, input, output and errors."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import click
from celery.app.utils import find_app
from sqlalchemy.exc import DBAPIError

from sagas.console import filters, parsing, render
from sagas.console.admin_service import AdminService
from sagas.core.errors import InvalidInput, SagaError
from sagas.core.state import State
from sagas.definition.limits import check_size
from sagas.definition.public import strict_json
from sagas.runtime import registry
from sagas.runtime.framework import framework_of
from sagas.store.queries import Filter

F = TypeVar("F", bound=Callable[..., Any])
_JSON = "sagas.json"
_UNAVAILABLE = "sagas.unavailable"  # known only once the app is loaded


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (SagaError, TimeoutError) as error:
            raise failure(str(error)) from None
        except (DBAPIError, *ctx.meta.get(_UNAVAILABLE, ())) as error:
            cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
            database = registry.current().database
            raise failure(f"cannot use the database {database}: {cause}") from None


class _NotBlank(click.types.StringParamType):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            return parsing.not_blank(super().convert(value, param, ctx), "it")
        except InvalidInput as error:
            self.fail(str(error), param, ctx)


NOT_BLANK = _NotBlank()


def failure(message: str) -> click.ClickException:
    return click.ClickException(render.printable(message))


def confirm(action: str) -> None:
    """Returns only if someone at a terminal agrees to `action`, such as "cancel 3 runs"."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise failure(f"this would {action}, and there is no terminal to ask at; add --yes")
    with suppress(click.Abort):  # which `manage.py` would show as a traceback
        if click.confirm(f"{action.capitalize()}?", err=True):
            return
    raise failure("nothing was changed")


def open_service(by: str | None = None) -> AdminService:
    """Imports the app only now, so that --help needs none."""
    group = click.get_current_context().parent
    assert group
    program = group.command_path
    if "app" in group.params:
        name = group.params["app"]
        if not name:
            raise click.UsageError(
                "name your Celery app with `sagas -A module ...`, or set CELERY_APP"
            )
        try:
            app = find_app(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise failure(f"cannot load the Celery app {name}: {error}") from None
        program = f"sagas -A {name}"
    else:
        app = registry.current().app
    app.loader.import_default_modules()
    registry.current().program = program
    group.meta[_UNAVAILABLE] = framework_of(registry.current()).unavailable
    return AdminService(by)


def _remember_json(ctx: click.Context, _: object, value: bool) -> None:
    ctx.meta[_JSON] = value


json_option = click.option(
    "--json", is_flag=True, expose_value=False, callback=_remember_json, help="Print JSON."
)
saga_option = click.option(
    "--saga", type=NOT_BLANK, help="The run's saga, if several sagas have this key."
)
by_option = click.option("--by", help="The name to record. The default is your account's.")
reason_option = click.option("--reason", default="", help="The reason to record.")
dry_run_option = click.option(
    "--dry-run", is_flag=True, help="Say what would change, and change nothing."
)


def wants_json() -> bool:
    return bool(click.get_current_context().meta.get(_JSON))


def answer(data: object, text: str | Callable[[], object]) -> None:
    if wants_json():
        click.echo(json.dumps(strict_json(data), indent=2))
    elif callable(text):
        text()
    else:
        click.echo(text)


def duration_option(name: str, help: str) -> Callable[[F], F]:
    return _parsed_option(name, "AGE", parsing.duration, help)


def _parsed_option(
    name: str, metavar: str, parse: Callable[[str], object], help: str
) -> Callable[[F], F]:
    return click.option(
        name,
        metavar=metavar,
        help=help,
        callback=lambda _, __, text: None if text is None else parse(text),
    )


def filtered(command: F) -> F:
    """Turns the options that choose runs into `where`."""

    @click.option(
        "--state",
        "states",
        multiple=True,
        type=click.Choice([each.value for each in State]),
        help="Only runs in this state. You can give several.",
    )
    @click.option("--saga", type=NOT_BLANK, help="Only runs of this saga.")
    @click.option(
        "--step", type=NOT_BLANK, help="Only runs that are at this step, or parked or failed at it."
    )
    @click.option(
        "--search", type=NOT_BLANK, help="Only runs whose key, or a part of it, begins with this."
    )
    @click.option(
        "--key", type=NOT_BLANK, help="Only runs with this whole key, such as o-1 or acme/o-1."
    )
    @click.option(
        "--label", "labels", multiple=True, metavar="NAME=VALUE", help="Only runs with this label."
    )
    @_parsed_option(
        "--since", "TIME", parsing.moment, "Only runs started at or after this time, in UTC."
    )
    @_parsed_option("--until", "TIME", parsing.moment, "Only runs started before this time.")
    @duration_option("--older-than", "Only runs started more than AGE ago, such as 15m or 2d.")
    @duration_option("--newer-than", "Only runs started less than AGE ago.")
    @_parsed_option(
        "--cause",
        "JSON",
        parsing.cause,
        "Only runs with this cause, as `list --group --json` gives it.",
    )
    @click.option(
        "--waiting-for",
        type=NOT_BLANK,
        metavar="TASK",
        help="Only runs that wait for a worker to take this task, such as sagas.order.ship.",
    )
    @wraps(command)
    def with_filter(
        states: tuple[str, ...], key: str | None, labels: tuple[str, ...], **options: Any
    ) -> Any:
        chosen = {n: options.pop(n) for n in filters.NAMES if n not in ("state", "key", "label")}
        where = Filter(states=tuple(map(State, states)), typed_key=key, **chosen)
        return command(
            where=open_service().with_labels(where, labels) if labels else where, **options
        )

    return with_filter  # type: ignore[return-value]


def read_source(source: str, max_bytes: int) -> str | bytes:
    if source.lstrip().startswith(("{", "[")):
        return source
    if source == "-" and sys.stdin.isatty():
        raise click.UsageError("give the input as JSON, name a file, or pipe it in")
    try:
        with click.open_file(source.removeprefix("@"), "rb") as file:
            content: bytes = file.read(parsing.SLACK * max_bytes + 1)
    except OSError as error:
        shown = f" {source!r}" if Path(source).suffix == ".json" else ""  # else it may be a payload
        raise InvalidInput(
            f"the input{shown} is neither a JSON object nor a readable file ({error.strerror})"
        ) from None
    check_size(-(-len(content) // parsing.SLACK), max_bytes, "the input")
    return content
