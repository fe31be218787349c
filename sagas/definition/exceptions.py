"""What an exception, with its causes, proves about a request to a provider.

Clients are known by the names of their classes, so that none of them has to be imported.
"""

import errno
import re
from asyncio import CancelledError
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from decimal import InvalidOperation
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from json import JSONDecodeError
from operator import attrgetter
from types import FrameType
from typing import Any

from sagas.definition.frames import frames_of, package_of

MAX_RETRY_AFTER = 24 * 3600  # or one bad header would put a run to sleep for good
MAX_BODY = 65_536

_BUILT_IN = (
    *(RuntimeError, TimeoutError, JSONDecodeError),
    *(BrokenPipeError, ConnectionResetError, ConnectionAbortedError),
)
_BROKEN = {
    *("builtins.EOFError", "ssl.SSLError", "asyncio.CancelledError"),
    *("http.HTTPException", "urllib.URLError", "smtplib.SMTPServerDisconnected"),
    *("httpx.HTTPError", "httpx.StreamError", "httpcore.NetworkError", "httpcore.ProtocolError"),
    *("requests.RequestException", "urllib3.HTTPError", "aiohttp.ClientError"),
    *("botocore.HTTPClientError", "botocore.IncompleteReadError", "botocore.ResponseParserError"),
    *("botocore.ChecksumError", "botocore.FlexibleChecksumError"),
}
# From reading a reply. A model of the request fails in the same way, and cannot be told apart.
_UNREADABLE = {
    *("json.JSONDecodeError", "simplejson.JSONDecodeError", "ujson.JSONDecodeError"),
    *("builtins.UnicodeDecodeError", "gzip.BadGzipFile", "zlib.error", "yaml.YAMLError"),
    *("xml.ParseError", "xml.ExpatError", "xml.SAXParseException", "lxml.ParseError"),
    *("pydantic_core.ValidationError", "pydantic.ValidationError", "marshmallow.ValidationError"),
    *("jsonschema.ValidationError", "msgspec.DecodeError", "google.DecodeError"),
}
# From picking a reply apart, but also from much else, so these count only beside a response.
_MISREAD = (KeyError, IndexError, TypeError, AttributeError, ValueError, InvalidOperation)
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
# Unlike a 400 or a 404, these may answer a resend although the same request had succeeded.
_NOT_ABOUT_THE_REQUEST = (401, 403, 409, 429)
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
    "aiohttp": lambda local: local.get("history") or _has_spent_its_resend(local),
    "requests": lambda local: "hist" in local,
    "urllib": lambda local: "newurl" in local,
    "urllib3": lambda local: _has_retried(local.get("retries")),
}
_OF_ANY_LINE = {
    *("DatabaseError", "InterfaceError", "SQLAlchemyError", "RedisError", "KombuError"),
    *("ObjectDoesNotExist", "MultipleObjectsReturned", "DecimalException"),
}
_NARROWER = {
    "requests": "requests.HTTPError for a status, or requests.ConnectTimeout",
    "stripe": "stripe.CardError, stripe.RateLimitError or stripe.StripeError",
    "httpx": "httpx.HTTPStatusError for a status, or httpx.ConnectError",
    "botocore": "botocore's ClientError for a status, or its EndpointConnectionError",
}


def is_too_wide(kind: type[BaseException]) -> bool:
    """Whether listing this type could only be a mistake: it is, or it covers, a lost reply."""
    return (
        any(issubclass(each, kind) for each in _BUILT_IN)
        or kind.__name__ in ("RequestException", "RequestError", "TransportError")
        or bool(_BROKEN_NAME.fullmatch(kind.__name__))
    )


def narrower_than(kind: type[BaseException]) -> str:
    """What to list in place of a type that is too wide."""
    listed = _NARROWER.get(
        _package(kind.__module__), "an exception of your own, or ConnectionRefusedError"
    )
    return (
        f"{listed}. Or catch it and raise TryAgain or Rejected inside the `except`; that "
        "counts unless the error shows that the request may have taken effect"
    )


def may_be_a_bug(error: BaseException) -> bool:
    """Whether any line of a handler could raise it, also one after the effect."""
    names = {name.partition(".")[2] for name in names_of(error)}
    return type(error).__module__ == "builtins" or not names.isdisjoint(_OF_ANY_LINE)


def leaves(error: BaseException) -> list[BaseException]:
    if not isinstance(error, BaseExceptionGroup):
        return [error]
    return [leaf for each in error.exceptions for leaf in leaves(each)]


def comes_from(error: BaseException, *packages: str) -> bool:
    return any(_package(kind.__module__) in packages for kind in type(error).__mro__)


def never_left(error: BaseException) -> bool:
    """Whether it was made from a failure to connect."""
    return any(names_of(each) & _NEVER_SENT for each in _reachable(error, _wrapped))


def header_of(error: BaseException, name: str) -> str | None:
    """From the response that it carries. `name` is in lower case."""
    with suppress(Exception):  # anything may be called `headers`
        headers = _attribute(error, "response.headers") or _attribute(error, "headers")
        return next(str(value).strip() for key, value in headers.items() if key.lower() == name)
    return None


def body_of(error: BaseException) -> str:
    """The start of its response. The errors of aiohttp and urllib hold none that has been read."""
    # Not `content`, for which requests would go on reading a stream.
    body = _attribute(error, "response._content")
    return body[:MAX_BODY].decode(errors="replace") if isinstance(body, bytes) else ""


def retry_after_of(error: BaseException) -> float | None:
    """The seconds that its response's `Retry-After` asks for."""
    text = header_of(error, "retry-after") or ""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return min(float(text), MAX_RETRY_AFTER)
    if (until := _http_date(text)) is None:
        return None
    # By the server's own clock if it shows that, since ours may differ.
    now = _http_date(header_of(error, "date") or "") or datetime.now(UTC)
    return min(max((until - now).total_seconds(), 0), MAX_RETRY_AFTER)


def has_sent_before(frame: FrameType) -> bool:
    """Whether this is a client's frame, and its request is not the first of the call."""
    check = _SENT_BEFORE.get(package_of(frame))
    return bool(check and check(frame.f_locals))


def is_aiohttps_resend(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_request" and _has_spent_its_resend(frame.f_locals)


class Causes:
    """An exception and all that led to it, short of `outside`, which was there before the call.

    With `watched`, it comes from a loop that itself notes any request that is cancelled.
    """

    def __init__(self, error: BaseException, outside: BaseException | None, watched: bool) -> None:
        def links(each: BaseException) -> list[object]:
            # A task group cancels its own body when one of its tasks fails.
            by_group = _is_of_tasks(each) and isinstance(each.__context__, CancelledError)
            return [*_wrapped(each), None if by_group else each.__context__]

        self._all, self._watched = _reachable(error, links, outside), watched

    def lost_reply(self) -> str | None:
        """Names the cause after which the effect may exist, if there is one."""
        # A timeout while connecting is part of the error that says so.
        while_connecting = {
            id(part)
            for each in self._all
            if names_of(each) & _NEVER_SENT
            for part in _reachable(each, _wrapped_or_timed_out)
        }
        for each in self._all:
            status = status_of(each)
            if _had_sent_before(each):
                return f"{type(each).__name__}, after its client had retried or been redirected"
            if status and _is_lost(status):
                return f"HTTP {status}"
            if id(each) not in while_connecting and _is_broken(each, status):
                return type(each).__name__
            if type(each) in _MISREAD and _is_beside_a_success(each):
                return f"{type(each).__name__}, after a successful response"
            if _is_of_tasks(each) and not self._watched:
                return "a task group in a sync handler, which may have cancelled a request"
        return None

    def is_network_error(self) -> bool:
        """As opposed to a bug in the handler, which waiting would not cure."""
        unsent = any(names_of(each) & _NEVER_SENT for each in self._all)
        return unsent or any(
            _is_lost(status_of(e) or 0) or _is_broken(e, status_of(e)) for e in self._all
        )

    def is_refusal(self) -> bool:
        """Whether a request never left, or got a 4xx."""
        return any(names_of(e) & _NEVER_SENT or 400 <= (status_of(e) or 0) < 500 for e in self._all)

    def __iter__(self) -> Iterator[BaseException]:
        return iter(self._all)

    def is_stored_refusal(self) -> bool:
        """Whether a provider that stores its answers may have stored this one under the key."""
        return any(
            _is_replay(each) or (400 <= status < 500 and status not in _NOT_ABOUT_THE_REQUEST)
            for each in self._all
            if (status := status_of(each))
        )

    def ignores_the_key(self) -> bool:
        """Whether this request was turned away unread, which says nothing about an earlier one."""
        for each in self._all:
            if _is_replay(each):
                return False
            if _is_turned_away(each):
                return True
        return False


def _is_turned_away(error: BaseException) -> bool:
    names, status = names_of(error), status_of(error)
    if names & _NEVER_SENT or (status and status >= 400 and status not in _DECLINES):
        return True
    return bool(_BEFORE_THE_KEY.search(" ".join([*names, str(_aws(error, "Error", "Code"))])))


def _is_of_tasks(error: BaseException) -> bool:
    return isinstance(error, BaseExceptionGroup) and any(
        frame.f_code.co_qualname == "TaskGroup.__aexit__" for frame in frames_of(error)
    )


def _is_beside_a_success(error: BaseException) -> bool:
    return any(
        type(each).__name__.endswith("Response") and 200 <= (status_of(each) or 0) < 300
        for frame in frames_of(error)
        for each in list(frame.f_locals.values())
    )


def _is_broken(error: BaseException, status: int | None) -> bool:
    names = names_of(error)
    if names & _BROKEN_WHATEVER_THE_STATUS:
        return True
    if "grpc.RpcError" in names:
        code = _attribute(error, "code")
        return not callable(code) or code().name in _LOST_IN_GRPC
    if (status or 0) >= 400 or never_left(error):
        return False
    if names & {"psycopg.OperationalError", "psycopg2.OperationalError"}:
        # With a code outside these classes, the server has answered.
        state = _attribute(error, "sqlstate") or _attribute(error, "pgcode") or "08"
        return state.startswith(("08", "57P"))
    return (
        bool(names & (_BROKEN | _UNREADABLE))
        or any(_BROKEN_NAME.fullmatch(name.partition(".")[2]) for name in names)
        or (isinstance(error, OSError) and error.errno in _BROKEN_ERRNO)
    )


def _is_replay(error: BaseException) -> bool:
    return "stripe.StripeError" in names_of(error) and bool(header_of(error, "idempotent-replayed"))


def _http_date(text: str) -> datetime | None:
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC)
    return None


def _had_sent_before(error: BaseException) -> bool:
    if _aws(error, "ResponseMetadata", "RetryAttempts") or _attribute(error, "response.history"):
        return True
    if "aiohttp.ClientResponseError" in names_of(error) and _attribute(error, "history"):
        return True
    if "stripe.StripeError" in names_of(error) and _stripe_may_have_resent(error):
        return True
    retries = _attribute(error, "response.raw.retries") or _attribute(error, "response.retries")
    return _has_retried(retries) or any(map(has_sent_before, frames_of(error)))


def _has_retried(retries: object) -> bool:
    """Whether one of urllib3's earlier tries may have had an effect."""
    return any(
        (each.status and (each.status < 400 or _is_lost(each.status)))
        or (each.error and not names_of(each.error) & _NEVER_SENT)
        for each in _attribute(retries, "history") or ()
    )


def _has_spent_its_resend(local: Mapping[str, Any]) -> bool:
    """aiohttp repeats a PUT or a DELETE once if its connection breaks."""
    return (
        local.get("retry_persistent_connection") is False
        and local.get("method") in ("PUT", "DELETE")
        and _attribute(local.get("self"), "_retry_connection") is not False
    )


def _stripe_may_have_resent(error: BaseException) -> bool:
    """It resends under one key, so this matters only for an answer that ignores the key."""
    if _is_replay(error) or not _is_turned_away(error):
        return False
    for frame in frames_of(error):
        if frame.f_code.co_qualname == "_APIRequestor._interpret_response":
            requestor, status = frame.f_locals.get("self"), status_of(error)
            with suppress(Exception):  # only its telemetry counts them, and that may be off
                last = _attribute(requestor, "_get_http_client")()._telemetry.last_metrics
                request = _attribute(error, "request_id") or ""
                if (last.request_id or "", last.http_status) == (request, status):
                    return bool(last.retry_count > 0)
            may_retry = _attribute(requestor, "_options.max_network_retries")
            return bool(may_retry) and status in _NOT_ABOUT_THE_REQUEST
    return False


def _is_lost(status: int) -> bool:
    return status >= 499 or status == HTTPStatus.REQUEST_TIMEOUT


def status_of(error: object) -> int | None:
    places = ("status_code", "http_status", "status", "response.status_code", "response.status")
    found = [_attribute(error, place) for place in (*places, "resp.status")]
    found.append(_aws(error, "ResponseMetadata", "HTTPStatusCode"))
    # Any other `code` may be the provider's own number for a decline.
    if isinstance(code := getattr(type(error), "code", None), HTTPStatus):
        found.append(code)
    numbers = (
        int(n)
        for n in found
        if isinstance(n, int) or (isinstance(n, str) and re.fullmatch("[0-9]{3}", n.strip()))
    )
    return next((n for n in numbers if 100 <= n < 600), None)


def _aws(error: object, section: str, name: str) -> Any:
    if "botocore.ClientError" in names_of(error):
        return _attribute(error, "response").get(section, {}).get(name)
    return None


def _attribute(owner: object, path: str) -> Any:
    with suppress(Exception):  # a client's property may raise anything when it is unset
        return attrgetter(path)(owner)
    return None


def names_of(error: object) -> set[str]:
    return {f"{_package(kind.__module__)}.{kind.__name__}" for kind in type(error).__mro__}


def _package(module: str) -> str:
    return module.partition(".")[0]


def _wrapped(error: BaseException) -> Iterator[object]:
    """What it was made from, as opposed to what was merely being handled when it was raised."""
    yield from (error.__cause__, *error.args, *vars(error).values())
    if isinstance(error, BaseExceptionGroup):
        yield from error.exceptions
    if "botocore.BotoCoreError" in names_of(error):
        yield _attribute(error, "kwargs").get("error")


def _wrapped_or_timed_out(error: BaseException) -> Iterator[object]:
    yield from _wrapped(error)
    if isinstance(error, TimeoutError) and isinstance(error.__context__, CancelledError):
        yield error.__context__  # anyio's timeouts do not name it as their cause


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
