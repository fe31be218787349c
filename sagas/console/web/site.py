"""Takes a request: who is asking, may they, which endpoint, and what an error looks like."""

from dataclasses import replace
from importlib.resources import files
from pathlib import PurePath
from secrets import token_hex
from typing import Any

from werkzeug.exceptions import Forbidden, HTTPException, Unauthorized
from werkzeug.wrappers import Request, Response

from sagas.console.views import Health
from sagas.console.web import api, login, openapi, pages, rendering, routing, run_page
from sagas.console.web.access import (
    CSRF,
    SESSION,
    Access,
    Login,
    StaleForm,
    Tokens,
    check_not_forged,
    set_cookie,
)
from sagas.console.web.request_context import RequestContext
from sagas.core import errors
from sagas.runtime import registry
from sagas.runtime.engine import Engine
from sagas.runtime.framework import framework_of
from sagas.runtime.logs import log_error

_STATUS = {
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.Refused: 409,
    errors.InvalidInput: 422,
}
_FOR_PROGRAMS = ("/api", "/metrics", "/health")
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_STATIC = {
    each.name: _TYPES[PurePath(each.name).suffix]
    for each in (files(__package__) / "static").iterdir()
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Site:
    """With `tokens`, it has a login of its own. Mounted in an app, it is told who the user is."""

    def __init__(self, tokens: Tokens | None = None) -> None:
        self._login = Login(tokens)
        self._open = (_static, _health, *(view for _, _, view in login.ROUTES))
        routes: list[tuple[str, str, routing.View]] = [
            *pages.ROUTES,
            *run_page.ROUTES,
            *login.ROUTES,
            ("GET", f"/static/<any({', '.join(map(repr, _STATIC))}):name>", _static),
            ("GET", "/health", _health),
            ("GET", "/metrics", _metrics),
            (
                "GET",
                "/api/openapi.json",
                lambda context: api.as_json(openapi.document(context.base)),
            ),
            *((each.method, each.path, each) for each in api.ENDPOINTS),
        ]
        self._router = routing.Router(routes)

    def respond(
        self,
        environ: dict[str, Any],
        base: str,
        path: str,
        user: Access | None = None,
        app_login: Login | None = None,
    ) -> Response:
        request = Request(environ, populate_request=False)
        csrf = request.cookies.get(CSRF) or token_hex(16)
        context = RequestContext(request, base, None, csrf, app_login or self._login)
        try:
            request.max_content_length = max_body_bytes(registry.current())
            request.max_form_memory_size = request.max_content_length
            context = replace(context, access=_access(context, user))
            view, arguments = self._router.match(environ, path)
            if context.login.tokens and path == "/" and "token" in request.args:
                view = login.log_in
            try:
                if view not in self._open:
                    _authorise(context)
                response: Response = view(context, **arguments)
            except (Unauthorized, StaleForm) as error:
                response = _turn_away(context, path, error)
        except Exception as error:
            response = _failure(context, path, error)
        if response.status_code == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        if CSRF not in request.cookies and response.mimetype == "text/html":
            set_cookie(request, response, base, CSRF, csrf)
        response.headers.update(_HEADERS)
        return response


def max_body_bytes(engine: Engine) -> int:
    """A value's limit is checked apart; this allows for escapes and what goes around it."""
    return 2 * engine.settings.storage.max_bytes + 65536


def _access(context: RequestContext, user: Access | None) -> Access | None:
    own, settings = context.login.tokens, registry.current().settings
    if (bearer := _bearer(context.request)) is not None:
        return (own or Tokens(settings.token, settings.read_token)).access(bearer)
    return own.session_access(context.request.cookies.get(SESSION, "")) if own else user


def _turn_away(context: RequestContext, path: str, error: Unauthorized | StaleForm) -> Response:
    """A person gets a way to go on from where they were."""
    if not path.startswith(_FOR_PROGRAMS):
        if isinstance(error, Unauthorized):
            return login.ask_to_log_in(context, path)
        if login.pending_form(context):
            return login.ask_to_confirm(context, path)
    return _failure(context, path, error)


def _failure(context: RequestContext, path: str, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message = error.code or 500, error.description or error.name
    elif isinstance(error, errors.SagaError):
        status, message = _STATUS.get(type(error), 503), str(error)
    elif isinstance(error, framework_of(registry.current()).unavailable):
        status, message = 503, "the saga database cannot be reached"
    else:
        log_error("the dashboard failed", error)
        status, message = 500, "something went wrong; see the server's log"
    if path.startswith(_FOR_PROGRAMS):
        kind = Forbidden if isinstance(error, StaleForm) else type(error)
        return api.as_json(api.Problem(kind.__name__, message), status)
    return rendering.page(context, "error", status, message=message)


def _authorise(context: RequestContext) -> None:
    if context.access is None:
        raise Unauthorized("log in, or send the header Authorization: Bearer <token>")
    if context.request.method == "POST":
        if not context.may_repair:
            raise Forbidden("you may read, but not change anything")
        if _bearer(context.request) is None:
            check_not_forged(context.request)


def _bearer(request: Request) -> str | None:
    kind, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if kind.lower() == "bearer" else None


def _static(context: RequestContext, name: str) -> Response:
    return Response((files(__package__) / "static" / name).read_bytes(), mimetype=_STATIC[name])


def _health(context: RequestContext) -> Response:
    """Open to all, so it names queues and tasks, and no run."""
    try:
        health = context.service().health()
    except Exception:  # a framework has errors of its own for a database that is down
        health = Health(False, None)
    return api.as_json(health, 200 if health.ok else 503)


def _metrics(context: RequestContext) -> Response:
    try:
        from sagas.console.metrics import exposition
    except ImportError:
        raise errors.ConfigurationError(
            "metrics need prometheus-client, which the `prometheus` extra installs"
        ) from None
    return Response(
        exposition(context.service()), content_type="text/plain; version=0.0.4; charset=utf-8"
    )
