"""The pages about many runs."""

from datetime import UTC, datetime

from werkzeug.wrappers import Response

from sagas.console.web import drawing
from sagas.console.web.rendering import page
from sagas.console.web.request_context import RequestContext
from sagas.console.web.routing import View
from sagas.core.state import State
from sagas.store.queries import Filter

PAGE = 50


def overview(context: RequestContext) -> Response:
    service, parked = context.service(), Filter(states=(State.MANUAL_INTERVENTION,))
    found = service.overview()
    return page(
        context,
        "overview",
        overview=found,
        now=found.now,
        parked=service.runs(parked, 8),
        groups=service.groups(parked),
        chart=drawing.throughput(service, found.now),
    )


def runs(context: RequestContext) -> Response:
    service, given = context.service(), context.request.args
    found = service.runs(context.filter(from_form=True), PAGE, given.get("before"))
    sagas = sorted({*service.engine.sagas, given.get("saga", "")} - {""})
    return page(
        context,
        "runs",
        found=found,
        given=given.to_dict(),
        states=State,
        sagas=sagas,
        now=datetime.now(UTC),
    )


ROUTES: list[tuple[str, str, View]] = [
    ("GET", "/", overview),
    ("GET", "/runs", runs),
    ("GET", "/runs/", runs),
]
