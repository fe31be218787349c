"""Who is asking, and whether the request is really theirs."""

import hmac
from dataclasses import dataclass
from hashlib import sha256
from urllib.parse import urlsplit

from werkzeug.exceptions import Forbidden
from werkzeug.wrappers import Request

SESSION = "sagas_session"
CSRF = "sagas_csrf"


@dataclass(frozen=True)
class Access:
    """`user` is recorded with each repair."""

    user: str
    may_repair: bool = False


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


def session_of(token: str) -> str:
    """Every port on a host gets its cookies, so the cookie is not the API's token itself."""
    return hmac.new(token.encode(errors="replace"), b"session", sha256).hexdigest()


def check_not_forged(request: Request) -> None:
    """For a change that a cookie authorises, which another site could make a browser send."""
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    if site not in (None, "same-origin") or (
        not site and origin and urlsplit(origin).netloc != request.host
    ):
        raise Forbidden("the request came from another site")
    sent = request.headers.get("X-CSRF-Token") or request.form.get("csrf", "")
    if not sent or not _same(sent, request.cookies.get(CSRF, "")):
        raise Forbidden(
            "the CSRF token is missing or wrong; reload the page, or use a bearer token"
        )


def _same(one: str, other: str) -> bool:
    return hmac.compare_digest(one.encode(errors="replace"), other.encode(errors="replace"))
