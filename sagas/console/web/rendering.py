"""Fills in the dashboard's templates."""

from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic_core import to_json
from werkzeug.wrappers import Response

from sagas.console import render, wording
from sagas.console.web.request_context import RequestContext
from sagas.core.state import State

_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "span": wording.span,
    "moment": render.moment,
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
