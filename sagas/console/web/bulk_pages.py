"""The pages that change many runs: a bulk repair, and a pause."""

import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter
from werkzeug.utils import redirect
from werkzeug.wrappers import Response

from sagas.console import activity, bulk
from sagas.console.admin_service import AdminService, Verb
from sagas.console.web.rendering import page
from sagas.console.web.request_context import RequestContext
from sagas.console.web.routing import View
from sagas.core.errors import InvalidInput, NotFound, Refused

MAX_UNPACKED = 1000 * bulk.MAX_RUNS  # bytes, which allows a long refusal for each run
_PROGRESS = TypeAdapter(bulk.Progress)
_REPAIR = f"/repairs/<any({', '.join(bulk.VERBS)}):verb>"


def preview(context: RequestContext, verb: Verb) -> Response:
    context.check_may_repair()
    found = bulk.preview_matching(context.service(), verb, context.filter(from_form=True))
    return _preview_page(context, found)


def repair(context: RequestContext, verb: Verb) -> Response:
    """One batch. Its page then posts the rest, so no request is long and progress shows."""
    form, service = context.request.form, _service(context)
    progress, reason = _unpack(form.get("counted", ""), verb), form.get("reason", "").strip()
    if not reason:
        found = bulk.preview(service, verb, progress.left)
        return _preview_page(context, found, "Give a reason.")
    progress = progress.advance(service, reason)
    refused = progress.refusals(service)
    return _page(context, "repairing", progress=progress, refused=refused, counted=_pack(progress))


def ask_to_pause(context: RequestContext, error: str = "") -> Response:
    context.check_may_repair()
    steps, chosen = activity.steps(context.service()), context.request.values.get("operation")
    return _page(context, "pause", 409 if error else 200, steps=steps, chosen=chosen, error=error)


def pause(context: RequestContext) -> Response:
    form = context.request.form
    try:
        activity.pause(_service(context), form.get("operation", ""), form.get("reason", ""))
    except (Refused, InvalidInput, NotFound) as error:
        return ask_to_pause(context, str(error))
    return redirect(f"{context.base}/", 303)


def resume(context: RequestContext, saga: str, operation: str) -> Response:
    context.service().resume(saga, operation)
    return redirect(f"{context.base}/", 303)


def _service(context: RequestContext) -> AdminService:
    return context.service(context.request.form.get("by", "").strip())


def _preview_page(context: RequestContext, found: bulk.Preview, error: str = "") -> Response:
    counted = _pack(bulk.Progress.after(found, context.service()))
    about, status = bulk.VERBS[found.verb].about, 422 if error else 200
    return _page(context, "preview", status, found=found, about=about, counted=counted, error=error)


def _page(context: RequestContext, name: str, status: int = 200, **values: Any) -> Response:
    request = context.request
    return page(context, name, status, form=request.form, query=context.query(), **values)


def _pack(progress: bulk.Progress) -> str:
    """It needs no signature: whoever may send it may repair any run."""
    return urlsafe_b64encode(zlib.compress(_PROGRESS.dump_json(progress))).decode()


def _unpack(packed: str, verb: Verb) -> bulk.Progress:
    with suppress(ValueError, zlib.error):
        text = zlib.decompressobj().decompress(urlsafe_b64decode(packed), MAX_UNPACKED)
        if (progress := _PROGRESS.validate_json(text)).verb == verb:
            return progress
    raise InvalidInput("the form is damaged, so nothing was changed; choose the runs again")


ROUTES: list[tuple[str, str, View]] = [
    ("GET", _REPAIR, preview),
    ("POST", _REPAIR, repair),
    ("GET", "/pause", ask_to_pause),
    ("POST", "/pause", pause),
    ("POST", "/resume/<saga>/<operation>", resume),
]
