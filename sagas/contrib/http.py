"""`provider=HTTP`, for any API that is called with requests, httpx, aiohttp or urllib."""

import json
import re

from sagas.definition.exceptions import body_of, comes_from, never_left, retry_after_of, status_of
from sagas.definition.outcomes import Rejected, TryAgain, Unknown
from sagas.definition.providers import Provider, Verdict

__all__ = ["HTTP"]

_CLIENTS = ("requests", "httpx", "aiohttp", "urllib", "urllib3")
_BUSY = (401, 407, 421, 425, 429)  # about the caller or the moment, and not about the request
_PERHAPS_DONE = (409, 423, 424)
# Some APIs say with a 400 or a 422 that they have this request already.
_SEEN_BEFORE = re.compile(
    r"in[ _-]?progress|idempoten|duplicate|(already|being|still)[ _-]?(been )?(process|exist|paid)",
    re.IGNORECASE,
)


def _classify(error: BaseException) -> Verdict:
    if not comes_from(error, *_CLIENTS):
        return None
    status = status_of(error)
    if status is None:
        return TryAgain() if never_left(error) else None
    if not 400 <= status < 500:
        return None
    if status in _PERHAPS_DONE or _SEEN_BEFORE.search(body_of(error)):
        return Unknown()
    return TryAgain() if status in _BUSY or retry_after_of(error) is not None else Rejected()


def _code(error: BaseException) -> object:
    try:
        body = json.loads(body_of(error))
    except (ValueError, RecursionError):
        return None
    places = (body.get("error"), body) if isinstance(body, dict) else ()
    codes = (
        place.get(name)
        for name in ("decline_code", "code", "error_code", "errorCode")
        for place in places
        if isinstance(place, dict)
    )
    return next(filter(None, codes), None)


HTTP = Provider(
    "http", classify=_classify, code=_code, reports=lambda error: status_of(error) == 401
)
"""What HTTP errors usually mean, for `provider=`.

It promises nothing about keys or timing, which differ from one API to the next.
"""
