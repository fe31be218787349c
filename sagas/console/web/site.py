"""Takes a request: who is asking, may they, which endpoint, and what an error looks like."""

from importlib.resources import files
from pathlib import PurePath
from secrets import token_hex
from typing import Any

from werkzeug.exceptions import Forbidden, HTTPException, Unauthorized
from werkzeug.utils import redirect
from werkzeug.wrappers import Request, Response

from sagas.console.views import Health
from sagas.console.web import api, openapi, pages, rendering, routing, run_page
from sagas.console.web.access import CSRF, SESSION, Access, Tokens, check_not_forged, session_of
from sagas.console.web.request_context import RequestContext
from sagas.core import errors
from sagas.runtime import registry
from sagas.runtime.logs import log_error
from sagas.store.failures import UNAVAILABLE

_STATUS = {
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.Refused: 409,
    errors.InvalidInput: 422,
}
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
        self._own_tokens = tokens
        self._open = (_static, _health, self._log_in)
        routes: list[tuple[str, str, routing.View]] = [
            *pages.ROUTES,
            *run_page.ROUTES,
            ("POST", "/login", self._log_in),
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
        self, environ: dict[str, Any], base: str, path: str, user: Access | None = None
    ) -> Response:
        request = Request(environ, populate_request=False)
        csrf = request.cookies.get(CSRF) or token_hex(16)
        context = RequestContext(request, base, None, csrf)
        try:
            # A value's limit is checked apart; this allows for escapes and what goes around it.
            request.max_content_length = 2 * registry.current().settings.storage.max_bytes + 65536
            view, arguments = self._router.match(environ, path)
            context = RequestContext(request, base, self._access(request, user), csrf)
            if self._own_tokens and view is pages.overview and "token" in request.args:
                view = self._log_in
            if view not in self._open:
                _authorise(context)
            response: Response = view(context, **arguments)
        except Exception as error:
            response = self._failure(context, path, error)
        if CSRF not in request.cookies and response.mimetype == "text/html":
            _set_cookie(response, context, CSRF, csrf)
        response.headers.update(_HEADERS)
        return response

    def _access(self, request: Request, user: Access | None) -> Access | None:
        settings = registry.current().settings
        tokens = self._own_tokens or Tokens(settings.token, settings.read_token)
        if (bearer := _bearer(request)) is not None:
            return tokens.access(bearer)
        return tokens.session_access(request.cookies.get(SESSION, "")) if self._own_tokens else user

    def _log_in(self, context: RequestContext) -> Response:
        token = context.request.values.get("token", "").strip()
        if not (self._own_tokens and self._own_tokens.access(token)):
            raise Unauthorized("that is not the token")
        after = context.request.form.get("next", "")
        response = redirect(
            context.base + (after if after.startswith("/runs") and after.isprintable() else "/"),
            303,
        )
        _set_cookie(response, context, SESSION, session_of(token))
        return response

    def _failure(self, context: RequestContext, path: str, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            status, message = error.code or 500, error.description or error.name
        elif isinstance(error, errors.SagaError):
            status, message = _STATUS.get(type(error), 503), str(error)
        elif isinstance(error, UNAVAILABLE):
            status, message = 503, "the saga database cannot be reached"
        else:
            log_error("the dashboard failed", error)
            status, message = 500, "something went wrong; see the server's log"
        if path.startswith(("/api", "/metrics", "/health")):
            response = api.as_json(api.Problem(type(error).__name__, message), status)
        elif status == 401 and self._own_tokens:
            tried = "token" in context.request.values
            after = routing.encoded(context.request.environ, path)
            response = rendering.page(
                context, "login", status, message=message if tried else None, next=after
            )
        else:
            response = rendering.page(context, "error", status, message=message)
        if status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response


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


def _set_cookie(response: Response, context: RequestContext, name: str, value: str) -> None:
    # Lax, so that a link in an alert opens the run. Changes are guarded apart.
    secure = (
        context.request.is_secure or context.request.headers.get("X-Forwarded-Proto") == "https"
    )
    response.set_cookie(
        name, value, path=context.base or "/", httponly=True, samesite="Lax", secure=secure
    )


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
