"""Logging in and out, without losing the operator's filters or the form that they had sent.

A form that comes without a session is handed back inside the answer. The server keeps nothing and
replays nothing: the repair is made only when the operator confirms it again.
"""

from dataclasses import replace
from urllib.parse import parse_qsl, urlencode

from werkzeug.datastructures import MultiDict
from werkzeug.utils import redirect
from werkzeug.wrappers import Response

from sagas.console.web import routing
from sagas.console.web.access import (
    SESSION,
    check_not_forged,
    is_from_this_site,
    session_of,
    set_cookie,
)
from sagas.console.web.rendering import page
from sagas.console.web.request_context import RequestContext

Form = MultiDict[str, str]
# The fields that are shown at once. Any other may be part of a result or a signal, and so a secret.
_PLAIN = ("verb", "operation", "outcome", "attempt", "after", "new_key", "reason", "by")


def show_login(context: RequestContext) -> Response:
    return _login_page(context, 200)


def log_in(context: RequestContext) -> Response:
    request, tokens = context.request, context.login.tokens
    if not tokens:
        return _login_page(context, 401)
    token, after = request.values.get("token", "").strip(), _local(request.form.get("next", ""))
    sent = request.form.get("pending", "") if is_from_this_site(request) else ""
    pending = Form(parse_qsl(sent, keep_blank_values=True))
    access = tokens.access(token)
    if not access:
        return _login_page(context, 401, after, pending, "That is not the token.")
    if pending and not access.may_repair:
        return _login_page(context, 403, after, pending, "That token may read, but not repair.")
    if pending:
        response = _confirm_page(replace(context, access=access), 200, after, pending)
    else:
        response = redirect(context.base + after, 303)
    set_cookie(request, response, context.base, SESSION, session_of(token))
    return response


def log_out(context: RequestContext) -> Response:
    # Not to the application's login, which under single sign-on would log the user in again.
    response = redirect(f"{context.base}/login", 303)
    if context.access:
        check_not_forged(context.request)
        if context.login.tokens:
            set_cookie(context.request, response, context.base, SESSION, None)
        elif context.login.log_out:
            context.login.log_out()
    return response


def ask_to_log_in(context: RequestContext, path: str) -> Response:
    """The answer to a request for a page, or to a form, that has no session."""
    address, pending = _address(context, path), pending_form(context)
    if pending and not context.login.tokens:
        return _confirm_page(context, 401, address, pending)
    if context.request.method == "POST" and not pending:
        return _login_page(context, 401)
    if context.login.url:
        return redirect(context.login.url(context.base + address))
    return _login_page(context, 401, address, pending)


def ask_to_confirm(context: RequestContext, path: str) -> Response:
    """The answer to a form from an earlier session of someone who has logged in again."""
    return _confirm_page(context, 403, _address(context, path), pending_form(context))


def pending_form(context: RequestContext) -> Form:
    """What the operator filled in. Another site's form is never offered for confirmation."""
    fields = context.request.form.items(multi=True) if is_from_this_site(context.request) else ()
    return Form([(name, value) for name, value in fields if name != "csrf"])


def _address(context: RequestContext, path: str) -> str:
    """The request's path and query, below the base."""
    query = urlencode([pair for pair in context.request.args.items(True) if pair[0] != "token"])
    return routing.encoded(context.request.environ, path) + (query and f"?{query}")


def _local(address: str) -> str:
    """A browser takes `//host` and `/\\host` for another site."""
    is_local = address.startswith("/") and not address.startswith(("//", "/\\"))
    return address if is_local and address.isprintable() else "/"


def _login_page(
    context: RequestContext,
    status: int,
    after: str = "/",
    pending: Form | None = None,
    refusal: str = "",
) -> Response:
    kept = urlencode(list(pending.items(multi=True))) if pending else ""
    return page(context, "login", status, next=after, pending=kept, refusal=refusal)


def _confirm_page(context: RequestContext, status: int, address: str, pending: Form) -> Response:
    filled = [name for name, values in pending.lists() if any(values)]
    plain = [name for name in filled if name in _PLAIN]
    others = [name for name in filled if name not in _PLAIN]
    return page(
        context, "pending", status, address=address, form=pending, plain=plain, others=others
    )


ROUTES: list[tuple[str, str, routing.View]] = [
    ("GET", "/login", show_login),
    ("POST", "/login", log_in),
    ("POST", "/logout", log_out),
]
