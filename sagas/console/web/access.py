"""Who is asking, and whether the request is really theirs."""

import hmac
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256

from werkzeug.exceptions import Forbidden
from werkzeug.wrappers import Request, Response

SESSION = "sagas_session"
CSRF = "sagas_csrf"


@dataclass(frozen=True)
class Access:
    """Who is using the dashboard, and what they may do."""

    user: str
    """The user's name, which is recorded with each repair."""
    may_repair: bool = False
    """Whether the user may repair runs and see their payloads."""


@dataclass(frozen=True)
class Tokens:
    repair: str | None
    read: str | None

    def access(self, token: str) -> Access | None:
        return self.session_access(session_of(token))

    def session_access(self, session: str) -> Access | None:
        for token, may_repair in ((self.repair, True), (self.read, False)):
            if token and _same(session, session_of(token)):
                return Access("token", may_repair)
        return None


@dataclass(frozen=True)
class Login:
    """How people log in and out: with the site's own `tokens`, or through the application."""

    tokens: Tokens | None = None
    url: Callable[[str], str] | None = None  # of a login that leads back to the given address
    log_out: Callable[[], object] | None = None


class StaleForm(Forbidden):
    description = "the CSRF token is missing or wrong; reload the page, or use a bearer token"


def session_of(token: str) -> str:
    """Every port on a host gets its cookies, so the cookie is not the API's token itself."""
    return hmac.new(token.encode(errors="replace"), b"session", sha256).hexdigest()


def is_from_this_site(request: Request) -> bool:
    """As far as the browser says. Other clients send neither header."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin"
    return not request.origin or request.origin.partition("://")[2] == request.host


def check_not_forged(request: Request) -> None:
    """For a change that a cookie authorises, which another site could make a browser send."""
    if not is_from_this_site(request):
        raise Forbidden("the request came from another site")
    sent = request.headers.get("X-CSRF-Token") or request.form.get("csrf", "")
    if not sent or not _same(sent, request.cookies.get(CSRF, "")):
        raise StaleForm


def set_cookie(
    request: Request, response: Response, base: str, name: str, value: str | None
) -> None:
    """None deletes it."""
    response.set_cookie(
        name,
        value or "",
        max_age=0 if value is None else None,
        path=base or "/",
        httponly=True,
        samesite="Lax",  # so that a link in an alert opens the run. Changes are guarded apart.
        secure=request.is_secure or request.headers.get("X-Forwarded-Proto") == "https",
    )


def _same(one: str, other: str) -> bool:
    return hmac.compare_digest(one.encode(errors="replace"), other.encode(errors="replace"))
