"""The page of one run, and its repairs."""

from datetime import UTC, datetime

from werkzeug.utils import redirect
from werkzeug.wrappers import Response

from sagas.api.run import Run
from sagas.console import actions
from sagas.console.layout import layout
from sagas.console.web import drawing
from sagas.console.web.rendering import page
from sagas.console.web.request_context import RequestContext
from sagas.console.web.routing import View
from sagas.core.errors import InvalidInput, NotFound, Refused


def show_run(context: RequestContext, run: str) -> Response:
    return _run_page(context, context.service().find(run))


def repair_run(context: RequestContext, run: str) -> Response:
    form, found = context.request.form, context.service().find(run)
    try:
        actions.perform(context.service(form.get("by", "").strip()), found, form)
    except (Refused, InvalidInput, NotFound) as error:
        return _run_page(context, found, str(error))
    return redirect(f"{context.base}/runs/{found.id}", 303)


def _run_page(context: RequestContext, run: Run, refusal: str = "") -> Response:
    service = context.service()
    shown = layout(
        service,
        run,
        context.request.args,
        may_repair=context.may_repair,
        payloads=context.wants_payloads(),
        sent=context.request.form,
        refusal=refusal,
    )
    return page(
        context,
        "run",
        409 if refusal else 200,
        shown=shown,
        run=shown.run,
        graph=drawing.graph(shown.run),
        size=(drawing.WIDTH, drawing.HEIGHT),
        axis=drawing.axis(shown.run, datetime.now(UTC)),
        flower=service.engine.settings.flower_url,
    )


ROUTES: list[tuple[str, str, View]] = [
    ("GET", "/runs/<run>", show_run),
    ("POST", "/runs/<run>", repair_run),
]
