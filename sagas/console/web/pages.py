"""The dashboard's pages."""

from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic_core import to_json
from werkzeug.utils import redirect
from werkzeug.wrappers import Response

from sagas.api.run import Run
from sagas.console import actions, render
from sagas.console.web import drawing
from sagas.console.web.request_context import RequestContext
from sagas.core.errors import InvalidInput, Refused
from sagas.core.state import State
from sagas.store.queries import Filter

PAGE = 50
MAX_HISTORY = 300


def _span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return (
        f"{seconds:.0f} s"
        if seconds >= 10
        else f"{seconds:.1f} s"
        if seconds >= 1
        else f"{max(0, seconds) * 1000:.0f} ms"
    )


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "span": _span,
    "moment": render.moment,
    "remark": render.remark,
    "number": "{:,}".format,
    "label": lambda state: (
        "parked" if state == State.MANUAL_INTERVENTION else state.replace("_", " ")
    ),
    "json": lambda data: to_json(data, indent=2).decode(),
    "query": lambda fields: urlencode({name: value for name, value in fields.items() if value}),
}


def page(context: RequestContext, name: str, status: int = 200, **values: Any) -> Response:
    html = _templates.get_template(f"{name}.html").render(
        context=context, base=context.base, page=name, **values
    )
    return Response(html.encode(errors="replace"), status, mimetype="text/html")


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


def show_run(context: RequestContext, run: str) -> Response:
    return _run_page(context, context.service().find(run))


def repair_run(context: RequestContext, run: str) -> Response:
    form, found = context.request.form, context.service().find(run)
    try:
        actions.perform(context.service(form.get("by", "").strip()), found, form)
    except (Refused, InvalidInput) as error:
        return _run_page(context, found, str(error))
    return redirect(f"{context.base}/runs/{found.id}", 303)


def _run_page(context: RequestContext, run: Run, refusal: str | None = None) -> Response:
    service = context.service()
    view = service.view(run, context.wants_payloads())
    return page(
        context,
        "run",
        409 if refusal else 200,
        run=view,
        refusal=refusal,
        actions=actions.offered(view) if context.may_repair else [],
        operations=list(render.listed_operations(view)),
        graph=drawing.graph(view),
        node=(drawing.WIDTH, drawing.HEIGHT),
        axis=drawing.axis(view, datetime.now(UTC)),
        history=view.history[-MAX_HISTORY:],
        flower=service.engine.settings.flower_url,
    )
