"""What an exception, with its causes, proves about a request to a provider.

Clients are known by the names of their classes, so that none of them has to be imported.
"""

import errno
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from http import HTTPStatus
from json import JSONDecodeError
from operator import attrgetter
from traceback import walk_tb
from typing import Any

_BUILT_IN = (
    *(RuntimeError, TimeoutError, JSONDecodeError),
    *(BrokenPipeError, ConnectionResetError, ConnectionAbortedError),
)
_BROKEN = {
    *("builtins.EOFError", "json.JSONDecodeError", "ssl.SSLError", "asyncio.CancelledError"),
    *("http.HTTPException", "urllib.URLError", "smtplib.SMTPServerDisconnected"),
    *("httpx.HTTPError", "httpx.StreamError", "httpcore.NetworkError", "httpcore.ProtocolError"),
    *("requests.RequestException", "urllib3.HTTPError", "aiohttp.ClientError"),
    *("botocore.HTTPClientError", "botocore.IncompleteReadError", "botocore.ResponseParserError"),
    *("botocore.ChecksumError", "botocore.FlexibleChecksumError"),
}
# The same in any package, the built-in TimeoutError and ConnectionError included.
_BROKEN_NAME = re.compile(
    r"(Read|Write)?Timeout(Error|Exception)?|(API)?ConnectionError|SoftTimeLimitExceeded"
)
_BROKEN_ERRNO = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN, errno.ENETRESET)
_NEVER_SENT = {
    *("builtins.ConnectionRefusedError", "socket.gaierror", "ssl.SSLCertVerificationError"),
    *("httpx.ConnectError", "httpx.ConnectTimeout", "httpx.PoolTimeout"),
    *("httpcore.ConnectError", "httpcore.ConnectTimeout", "httpcore.PoolTimeout"),
    *("requests.ConnectTimeout", "urllib3.ConnectTimeoutError"),
    *("aiohttp.ClientConnectorError", "aiohttp.ConnectionTimeoutError"),
    *("botocore.EndpointConnectionError", "botocore.ConnectTimeoutError"),
    *("httpx.UnsupportedProtocol", "requests.MissingSchema", "requests.InvalidURL"),
}
_BROKEN_WHATEVER_THE_STATUS = {
    *("stripe.APIError", "stripe.IdempotencyError"),  # the key has a request, in progress or done
    "aiohttp.HttpProcessingError",  # a reply that cannot be parsed, to which aiohttp gives a 400
}
_LOST_IN_GRPC = ("CANCELLED", "UNKNOWN", "DEADLINE_EXCEEDED", "INTERNAL", "UNAVAILABLE")

# The answers that a provider gives once it has looked at the key, unless they are among the next.
_DECLINES = (400, 402, 422)
_BEFORE_THE_KEY = re.compile(
    r"Throttl|RateLimit|TooManyRequests|Throughput|Authentication|Unauthorized|Permission"
    r"|Forbidden|AccessDenied|Credential|ExpiredToken|UnrecognizedClient|Signature"
    r"|stripe\.InvalidRequestError"
)

# A client that retries or follows a redirect raises only its last error. What it had sent before
# shows in the local variables of its frames alone.
_SENT_BEFORE: dict[str, Callable[[Mapping[str, Any]], object]] = {
    "stripe": lambda local: local.get("num_retries"),
    "botocore": lambda local: local.get("attempts", 1) > 1,
    "httpx": lambda local: local.get("history"),
    "aiohttp": lambda local: local.get("history"),
    "requests": lambda local: "hist" in local,
    "urllib": lambda local: "newurl" in local,
    "urllib3": lambda local: any(
        each.status or (each.error and not _names(each.error) & _NEVER_SENT)
        for each in _attribute(local.get("retries"), "history") or ()
    ),
}


def is_too_wide(kind: type[BaseException]) -> bool:
    """Whether listing this type could only be a mistake: it is, or it covers, a lost reply."""
    return (
        any(issubclass(each, kind) for each in _BUILT_IN)
        or kind.__name__ in ("RequestException", "RequestError", "TransportError")
        or bool(_BROKEN_NAME.fullmatch(kind.__name__))
    )


class Causes:
    """An exception and all that led to it, short of `outside`, which was there before the call."""

    def __init__(self, error: BaseException, outside: BaseException | None) -> None:
        self._all = _reachable(error, lambda each: [*_wrapped(each), each.__context__], outside)

    def lost_reply(self) -> str | None:
        """Names the cause after which the effect may exist, if there is one."""
        # A timeout while connecting is part of the error that says so.
        while_connecting = {
            id(part)
            for each in self._all
            if _names(each) & _NEVER_SENT
            for part in _reachable(each, _wrapped)
        }
        for each in self._all:
            status = _status(each)
            if _had_sent_before(each):
                return f"{type(each).__name__}, after its client had retried or been redirected"
            if status and (status >= 499 or status == HTTPStatus.REQUEST_TIMEOUT):
                return f"HTTP {status}"
            if id(each) not in while_connecting and _is_broken(each, status):
                return type(each).__name__
        return None

    def ignores_the_key(self) -> bool:
        """Whether this request was turned away unread, which says nothing about an earlier one."""
        for each in self._all:
            names, status = _names(each), _status(each)
            if "stripe.StripeError" in names and _is_replay(_attribute(each, "headers") or {}):
                return False
            if names & _NEVER_SENT or (status and status >= 400 and status not in _DECLINES):
                return True
            if _BEFORE_THE_KEY.search(" ".join([*names, str(_aws(each, "Error", "Code"))])):
                return True
        return False


def _is_broken(error: BaseException, status: int | None) -> bool:
    names = _names(error)
    if names & _BROKEN_WHATEVER_THE_STATUS:
        return True
    if "grpc.RpcError" in names:
        code = _attribute(error, "code")
        return not callable(code) or code().name in _LOST_IN_GRPC
    if (status or 0) >= 400 or any(
        _names(each) & _NEVER_SENT for each in _reachable(error, _wrapped)
    ):
        return False
    if names & {"psycopg.OperationalError", "psycopg2.OperationalError"}:
        # With a code outside these classes, the server has answered.
        state = _attribute(error, "sqlstate") or _attribute(error, "pgcode") or "08"
        return state.startswith(("08", "57P"))
    return (
        bool(names & _BROKEN)
        or any(_BROKEN_NAME.fullmatch(name.partition(".")[2]) for name in names)
        or (isinstance(error, OSError) and error.errno in _BROKEN_ERRNO)
    )


def _is_replay(headers: Mapping[str, str]) -> bool:
    return any(name.lower() == "idempotent-replayed" for name in headers)


def _had_sent_before(error: BaseException) -> bool:
    if _aws(error, "ResponseMetadata", "RetryAttempts") or _attribute(error, "response.history"):
        return True
    if "aiohttp.ClientResponseError" in _names(error) and _attribute(error, "history"):
        return True
    return any(
        check(frame.f_locals)
        for frame, _ in walk_tb(error.__traceback__)
        if (check := _SENT_BEFORE.get(_package(frame.f_globals.get("__name__", ""))))
    )


def _status(error: BaseException) -> int | None:
    places = ("status_code", "http_status", "status", "response.status_code", "response.status")
    found = [_attribute(error, place) for place in (*places, "resp.status")]
    found.append(_aws(error, "ResponseMetadata", "HTTPStatusCode"))
    # Any other `code` may be the provider's own number for a decline.
    if isinstance(code := getattr(type(error), "code", None), HTTPStatus):
        found.append(code)
    return next((int(n) for n in found if isinstance(n, int) and 100 <= n < 600), None)


def _aws(error: BaseException, section: str, name: str) -> Any:
    if "botocore.ClientError" in _names(error):
        return _attribute(error, "response").get(section, {}).get(name)
    return None


def _attribute(owner: object, path: str) -> Any:
    with suppress(Exception):  # a client's property may raise anything when it is unset
        return attrgetter(path)(owner)
    return None


def _names(error: BaseException) -> set[str]:
    return {f"{_package(kind.__module__)}.{kind.__name__}" for kind in type(error).__mro__}


def _package(module: str) -> str:
    return module.partition(".")[0]


def _wrapped(error: BaseException) -> Iterator[object]:
    """What it was made from, as opposed to what was merely being handled when it was raised."""
    yield from (error.__cause__, *error.args, *vars(error).values())
    if isinstance(error, BaseExceptionGroup):
        yield from error.exceptions
    if "botocore.BotoCoreError" in _names(error):
        yield _attribute(error, "kwargs").get("error")


def _reachable(
    error: BaseException, links: Callable[[BaseException], Any], outside: object = None
) -> list[BaseException]:
    found, seen = [error], {id(error), id(outside)}
    for each in found:
        for linked in links(each):
            if isinstance(linked, BaseException) and id(linked) not in seen:
                seen.add(id(linked))
                found.append(linked)
    return found
