"""The HTTP API. Each endpoint's annotations are its part of the OpenAPI document."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeVar, get_type_hints

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json
from werkzeug.exceptions import BadRequest
from werkzeug.wrappers import Response

from sagas.console import activity, bulk, filters, parsing
from sagas.console.admin_service import Verb
from sagas.console.paging import PARAMETERS, asked_for
from sagas.console.views import Changed, Overview, Page, RunView
from sagas.console.web.request_context import RequestContext
from sagas.core.errors import Conflict, InvalidInput
from sagas.core.run import DEFAULT_PRIORITY
from sagas.core.state import State
from sagas.definition.codec import Codec
from sagas.store.queries import Group

F = TypeVar("F", bound=Callable[..., Any])
MAX_PAGE = 1000


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Start(Body):
    saga: str
    input: dict[str, Any]
    priority: int = Field(default=DEFAULT_PRIORITY, ge=1, le=5, description="1 goes first.")
    again: bool = Field(default=False, description="A new run if the key's last one has failed.")


class Repair(Body):
    reason: str = ""
    by: str = ""


class BulkRepair(Repair):
    ids: list[str] = Field(max_length=MAX_PAGE, description="Run ids, as a preview gives them.")
    dry_run: bool = False


class Resolution(Repair):
    operation: str
    outcome: Literal["done", "finish", "not-done", "again", "rejected"]
    result: Any = None
    after: float = Field(default=0, description="With again: seconds until the next round.")
    new_key: bool = False
    attempt: int | None = Field(
        default=None,
        ge=0,
        description="The attempt that was checked, as in the run's `parked`. It must be the "
        "latest. Only an operation's first not-done may leave it out.",
    )


class Signal(Body):
    value: Any = None
    by: str = ""


class Reply(Body):
    key: str
    outcome: Literal["done", "finish", "rejected", "again", "try-again", "not-done"]
    result: Any = None
    reason: str = ""
    id: str = ""
    code: str | None = None
    data: Any = None
    after: float = 0


@dataclass(frozen=True)
class Started:
    id: str
    created: bool
    state: State


@dataclass(frozen=True)
class Acknowledged:
    changed: bool = True


@dataclass(frozen=True)
class Problem:
    error: str
    message: str


@dataclass(frozen=True)
class Endpoint:
    method: str
    path: str
    function: Callable[..., Any]
    query: tuple[str, ...]

    @property
    def hints(self) -> dict[str, Any]:
        return get_type_hints(self.function)

    def __call__(self, context: RequestContext, **arguments: Any) -> Response:
        context.check_query(self.query)
        if model := self.hints.get("body"):
            try:
                data = parsing.json_value(context.request.get_data() or "{}", "the body")
            except InvalidInput as error:
                raise BadRequest(str(error)) from None
            arguments["body"] = _codec(model).parse(data)
        result = self.function(context, **arguments)
        return as_json(result, 201 if isinstance(result, Started) and result.created else 200)


ENDPOINTS: list[Endpoint] = []


def as_json(data: object, status: int = 200) -> Response:
    return Response(to_json(data, inf_nan_mode="strings"), status, mimetype="application/json")


@cache
def _codec(model: type[Body]) -> Codec:
    return Codec(model, "the body")


def _endpoint(method: str, path: str, *query: str) -> Callable[[F], F]:
    def declare(function: F) -> F:
        ENDPOINTS.append(Endpoint(method, f"/api{path}", function, query))
        return function

    return declare


@_endpoint("GET", "/runs", *filters.NAMES, "limit", "before")
def list_runs(context: RequestContext) -> Page:
    """Lists runs, newest first."""
    given = context.request.args
    limit = given.get("limit", type=int) if "limit" in given else 50
    if not limit or not 1 <= limit <= MAX_PAGE:
        raise InvalidInput(f"limit must be from 1 to {MAX_PAGE}")
    before = parsing.not_blank(given["before"], "before") if "before" in given else None
    return context.service().runs(context.filter(), limit, before)


@_endpoint("POST", "/runs")
def start_run(context: RequestContext, body: Start) -> Started:
    """Starts a run (201), or returns the one that has this key and input (200)."""
    run = context.service().start(body.saga, body.input, body.priority, body.again)
    return Started(run.id, run.created, run.status().state)


@_endpoint("GET", "/runs/<run>", "payloads", *PARAMETERS)
def get_run(context: RequestContext, run: str) -> RunView:
    """Shows a run, by id or business key. Payloads need the right to repair."""
    payloads, service = context.wants_payloads(), context.service()
    return service.view(service.find(run), payloads, asked_for(context.request.args))


def _repair_endpoint(verb: Verb, about: str) -> None:
    def repair(context: RequestContext, run: str, body: Repair) -> Changed:
        service = context.service(body.by)
        return service.repair(verb, service.find(run), body.reason)

    repair.__name__, repair.__doc__ = f"{verb}_run", about
    _endpoint("POST", f"/runs/<run>/{verb}")(repair)


def _bulk_endpoints(verb: Verb) -> None:
    def preview(context: RequestContext) -> bulk.Preview:
        context.check_may_repair()
        return bulk.preview_matching(context.service(), verb, context.filter())

    def repair(context: RequestContext, body: BulkRepair) -> list[Changed]:
        return list(context.service(body.by).repair_each(verb, body.ids, body.reason, body.dry_run))

    preview.__name__, repair.__name__ = f"preview_{verb}", f"{verb}_runs"
    preview.__doc__ = f"Gives the ids of the runs to {verb}, and tries the first out."
    repair.__doc__ = f"Says for each of these runs that it was {bulk.VERBS[verb].done}, or why not."
    _endpoint("GET", f"/repairs/{verb}", *filters.NAMES)(preview)
    _endpoint("POST", f"/repairs/{verb}")(repair)


for _verb in bulk.VERBS:
    _bulk_endpoints(_verb)
_repair_endpoint("retry", "Gives a parked run fresh attempts.")
_repair_endpoint("cancel", "Unwinds a run that has not reached its pivot.")
_repair_endpoint("finish", "Completes a run early, and skips its remaining steps.")
_repair_endpoint("wake", "Ends a run's wait for a delay, a retry or its next round.")


@_endpoint("POST", "/runs/<run>/resolve")
def resolve_operation(context: RequestContext, run: str, body: Resolution) -> Changed:
    """Says what an operation really did."""
    said = (body.operation, body.outcome, body.reason, body.result, body.new_key, body.attempt)
    service = context.service(body.by)
    return service.resolve(service.find(run), *said, after=body.after)


@_endpoint("POST", "/runs/<run>/erase")
def erase_run(context: RequestContext, run: str, body: Repair) -> Acknowledged:
    """Deletes a finished run's input, results and history."""
    service = context.service(body.by)
    service.find(run).erase(body.reason, service.by)
    return Acknowledged()


@_endpoint("POST", "/runs/<run>/signals/<name>")
def send_signal(context: RequestContext, run: str, name: str, body: Signal) -> Changed:
    """Sends a signal. A repeat changes nothing."""
    service = context.service(body.by)
    found = service.find(run)
    # Once a server or a proxy has decoded its slashes, this path can be read in two ways.
    is_verb = any(each.path == f"/api/runs/<run>/{name}" for each in ENDPOINTS)
    if is_verb and found.id != run and service.with_key(f"{run}/signals"):
        raise Conflict(f"this could also mean {name} for the key '{run}/signals'; give a run's id")
    return service.signal(found, name, body.value)


@_endpoint("POST", "/replies")
def reply(context: RequestContext, body: Reply) -> Acknowledged:
    """Answers for the operation that has this idempotency key. A repeat changes nothing."""
    return Acknowledged(context.service().reply(**dict(body)))


@_endpoint("GET", "/groups", *filters.NAMES)
def group_runs(context: RequestContext) -> list[Group]:
    """Counts runs by step and error, and gives the 200 largest groups."""
    return context.service().causes(context.filter()).groups


@_endpoint("GET", "/overview")
def get_overview(context: RequestContext) -> Overview:
    """Counts runs by state, and says how the engine is doing."""
    return context.service().overview()


@_endpoint("GET", "/steps")
def list_steps(context: RequestContext) -> list[activity.StepActivity]:
    """Gives each operation's rate, error rate and latency in the last 15 minutes."""
    return activity.steps(context.service())


@_endpoint("POST", "/sagas/<saga>/operations/<operation>/pause")
def pause_operation(
    context: RequestContext, saga: str, operation: str, body: Repair
) -> Acknowledged:
    """Holds an operation back in every run."""
    context.service(body.by).pause(saga, operation, body.reason)
    return Acknowledged()


@_endpoint("POST", "/sagas/<saga>/operations/<operation>/resume")
def resume_operation(context: RequestContext, saga: str, operation: str) -> Acknowledged:
    """Lets a paused operation go on."""
    context.service().resume(saga, operation)
    return Acknowledged()
