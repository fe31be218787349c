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
from sagas.console.web.visit import Visit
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


def page(visit: Visit, name: str, status: int = 200, **values: Any) -> Response:
    html = _templates.get_template(f"{name}.html").render(
        visit=visit, base=visit.base, page=name, **values
    )
    return Response(html.encode(errors="replace"), status, mimetype="text/html")


def overview(visit: Visit) -> Response:
    desk, parked = visit.desk(), Filter(states=(State.MANUAL_INTERVENTION,))
    found = desk.overview()
    return page(
        visit,
        "overview",
        overview=found,
        now=found.now,
        parked=desk.runs(parked, 8),
        groups=desk.groups(parked),
        chart=drawing.throughput(desk, found.now),
    )


def runs(visit: Visit) -> Response:
    desk, given = visit.desk(), visit.request.args
    found = desk.runs(visit.filter(from_form=True), PAGE, given.get("before"))
    sagas = sorted({*desk.engine.sagas, given.get("saga", "")} - {""})
    return page(
        visit,
        "runs",
        found=found,
        given=given.to_dict(),
        states=State,
        sagas=sagas,
        now=datetime.now(UTC),
    )


def show_run(visit: Visit, run: str) -> Response:
    return _run_page(visit, visit.desk().find(run))


def repair_run(visit: Visit, run: str) -> Response:
    form, found = visit.request.form, visit.desk().find(run)
    try:
        actions.perform(visit.desk(form.get("by", "").strip()), found, form)
    except (Refused, InvalidInput) as error:
        return _run_page(visit, found, str(error))
    return redirect(f"{visit.base}/runs/{found.id}", 303)


def _run_page(visit: Visit, run: Run, refusal: str | None = None) -> Response:
    desk = visit.desk()
    view = desk.view(run, visit.wants_payloads())
    return page(
        visit,
        "run",
        409 if refusal else 200,
        run=view,
        refusal=refusal,
        actions=actions.offered(view) if visit.may_repair else [],
        operations=list(render.listed_operations(view)),
        graph=drawing.graph(view),
        node=(drawing.WIDTH, drawing.HEIGHT),
        axis=drawing.axis(view, datetime.now(UTC)),
        history=view.history[-MAX_HISTORY:],
        flower=desk.engine.settings.flower_url,
    )
