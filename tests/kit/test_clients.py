"""Real HTTP clients against a provider that charges, and then loses or spoils its reply."""

import asyncio
import json
import socket
import threading
import urllib.error
import urllib.request
import xml.dom.minidom
import xml.etree.ElementTree
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import botocore.config
import botocore.exceptions
import botocore.session
import httpx
import pytest
import requests
import stripe
from pydantic import BaseModel

import sagas
from sagas import Retry, Saga
from tests.support.processes import free_port

PATIENT = 60  # for a client that is not meant to time out


class Provider(ThreadingHTTPServer):
    """Follows its script: a status from 400 to 499 has no effect, and all else has one."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Replies)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.charges, self.requests, self.ended = [], 0, 0, threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def close(self):
        self.ended.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass


class Replies(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(404)

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length") or 0))
        provider, script = self.server, self.server.script
        action = script.pop(0) if len(script) > 1 else script[0]
        provider.requests += 1
        provider.charges += action not in range(400, 500)
        if action == "hang":
            provider.ended.wait(PATIENT)
        elif action == "crash":
            provider.close()
        elif action == "cut":
            self.reply(200, missing=100)
        elif action == "garble":
            self.wfile.write(b"nonsense\r\n\r\n")
        elif action in ("redirect", "redirect_to_nowhere"):
            self.reply(303, Location="/gone" if action == "redirect" else nowhere())
        elif action != "drop":
            self.reply(action)

    do_PUT = do_DELETE = do_POST

    def reply(self, status, missing=0, **headers):
        body = json.dumps({"error": {"message": "no"}} if status >= 400 else {"id": "1"}).encode()
        self.send_response(status)
        headers |= {"Content-Length": len(body) + missing, "Content-Type": "application/json"}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def nowhere():
    return f"http://127.0.0.1:{free_port()}"


def with_stripe(url, timeout, retries=0):
    client = stripe.StripeClient(
        "sk_test_1",
        base_addresses={"api": url},
        max_network_retries=retries,
        http_client=stripe.RequestsClient(timeout=timeout),
    )
    client.v1.charges.create({"amount": 1})


def with_httpx(url, timeout):
    httpx.post(url, timeout=timeout, verify=False, follow_redirects=True).raise_for_status()


async def with_async_httpx(url, timeout):
    async with httpx.AsyncClient(timeout=timeout, verify=False, follow_redirects=True) as client:
        (await client.post(url)).raise_for_status()


def with_requests(url, timeout):
    requests.post(url, timeout=timeout).raise_for_status()


async def with_aiohttp(url, timeout):
    limit = aiohttp.ClientTimeout(sock_read=timeout)
    async with aiohttp.ClientSession(timeout=limit, raise_for_status=True) as session:
        await (await session.post(url)).json()


AWS = botocore.session.get_session()


def with_botocore(url, timeout, retries=0):
    config = botocore.config.Config(read_timeout=timeout, retries={"max_attempts": retries})
    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
    client = AWS.create_client("sqs", "eu-west-1", endpoint_url=url, config=config, **keys)
    client.send_message(QueueUrl=url, MessageBody="1")


def with_urllib(url, timeout):
    urllib.request.urlopen(url, b"1", timeout).read()


# Each with the widest of its errors that can be listed.
CLIENTS = {
    with_stripe: stripe.StripeError,
    with_httpx: httpx.HTTPError,
    with_async_httpx: httpx.HTTPError,
    with_requests: (requests.HTTPError, requests.exceptions.ChunkedEncodingError),
    with_aiohttp: aiohttp.ClientError,
    with_botocore: (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError),
    with_urllib: urllib.error.URLError,
}
every_client = pytest.mark.parametrize("client", CLIENTS, ids=lambda each: each.__name__)


class Declined(Exception):
    pass


def wrapping(client, error=Declined):
    def call(*given):
        try:
            if asyncio.iscoroutine(result := client(*given)):
                asyncio.run(result)
        except Exception:
            raise error from None

    return call


class Order(BaseModel):
    ref: str


@pytest.fixture
def psp(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with closing(Provider()) as provider:
        yield provider


@pytest.fixture
def charge(sandbox, psp):
    def run(client, *script, url=psp.url, **options):
        psp.script = list(script)
        saga = Saga("order", input=Order, key="ref")
        timeout = 0.05 if "hang" in script else PATIENT
        saga.step(name="charge", retry=Retry(3), **options)(lambda: client(url, timeout))
        return sandbox.run(saga, {"ref": "a"})

    return run


def is_unknown(status):
    return [each.cause for each in status.parked] == ["unknown"]


@every_client
@pytest.mark.parametrize("fault", ["drop", "hang", "cut", "garble", 500, 503])
@pytest.mark.parametrize("how", ["rejects", "try_again", "wrapped"])
def test_a_lost_reply_is_unknown_whatever_is_listed(charge, psp, client, fault, how):
    listed = {"rejects": Declined} if how == "wrapped" else {how: CLIENTS[client]}
    status = charge(wrapping(client) if how == "wrapped" else client, fault, **listed)
    assert is_unknown(status)
    assert status.steps["charge"].attempts == 1


@pytest.mark.parametrize("outcome", [sagas.Rejected, sagas.TryAgain])
def test_so_it_is_behind_one_of_our_own_outcomes(charge, outcome):
    status = charge(wrapping(with_httpx, outcome), "drop")
    assert is_unknown(status)
    assert "RemoteProtocolError" in status.failure.reason


@every_client
@pytest.mark.parametrize("status", [400, 402, 403, 429])
def test_a_decline_is_believed(charge, psp, client, status):
    assert charge(client, status, rejects=CLIENTS[client]).state == "failed"
    assert psp.requests == 1


@every_client
@pytest.mark.parametrize("cause", ["refused", "no such host"])
def test_a_request_that_never_left_is_believed(charge, client, cause, monkeypatch):
    def unknown_host(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    url = nowhere()
    if cause == "no such host":
        monkeypatch.setattr(socket, "getaddrinfo", unknown_host)
        url = url.replace("127.0.0.1", "localhost")
    status = charge(wrapping(client), url=url, try_again=Declined)
    assert (status.state, status.steps["charge"].attempts) == ("failed", 3)


@pytest.mark.parametrize("client", [with_stripe, with_botocore])
def test_a_refusal_after_the_clients_own_retry_is_unknown(charge, psp, client, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    retrying = lambda *given: client(*given, retries=1)  # noqa: E731
    assert is_unknown(charge(retrying, "crash", rejects=CLIENTS[client]))
    assert psp.charges == 1


def test_so_is_an_aws_decline_and_a_refusal_after_urllib3s_retry(charge, sandbox, monkeypatch):
    def with_retrying_requests(url, _):
        session, retry = requests.Session(), requests.adapters.Retry(1, allowed_methods=None)
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        session.post(url)

    monkeypatch.setattr("time.sleep", lambda _: None)
    retrying = wrapping(lambda *given: with_botocore(*given, retries=1))
    assert is_unknown(charge(retrying, "drop", 400, rejects=Declined))
    sandbox.reset()
    assert is_unknown(charge(wrapping(with_retrying_requests), "crash", rejects=Declined))


def with_retries(url, _):
    session = requests.Session()
    retry = requests.adapters.Retry(2, allowed_methods=None, status_forcelist=[429, 502])
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
    session.post(url).raise_for_status()


@pytest.mark.parametrize(("first", "unknown"), [("drop", True), (502, True), (429, False)])
def test_a_decline_after_urllib3s_retry(charge, first, unknown):
    assert is_unknown(charge(with_retries, first, 409, rejects=requests.HTTPError)) == unknown


def test_a_try_that_never_left_does_not_count(charge, psp, monkeypatch):
    ports, lookup = [free_port(), psp.server_port], socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, _, *a: lookup(host, ports.pop(0), *a))
    assert (charge(with_retries, 409, rejects=requests.HTTPError).state, ports) == ("failed", [])


@pytest.mark.parametrize("method", ["PUT", "DELETE"])
@pytest.mark.parametrize("script", [("drop", 409), ("drop", 402), ("crash",), (409,)])
def test_a_decline_after_aiohttps_resend(charge, method, script):
    async def send(url, _):
        async with aiohttp.ClientSession() as session, session.request(method, url) as response:
            response.raise_for_status()

    assert is_unknown(charge(send, *script, rejects=aiohttp.ClientError)) == (script != (409,))


@pytest.mark.parametrize(
    ("counted", "script", "unknown"),
    [
        (True, ("drop", 400), True),
        (True, ("drop", 429), True),
        (True, ("drop", 402), False),
        (True, (400,), False),
        (True, (429,), False),
        (False, ("drop", 429), True),
        (False, (400,), False),
        (False, (402,), False),
    ],
)
def test_an_answer_to_stripes_resend(charge, monkeypatch, counted, script, unknown):
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr(stripe, "enable_telemetry", counted)
    retrying = lambda *given: with_stripe(*given, retries=1)  # noqa: E731
    assert is_unknown(charge(retrying, *script, rejects=stripe.StripeError)) == unknown


@pytest.mark.parametrize(
    "read",
    [
        lambda response: Order.model_validate_json(response.content[:-1]),
        lambda response: Order(**response.json()),
        lambda response: response.json()["charge"],
        lambda response: (response.content + b"\xff").decode(),
        lambda response: xml.etree.ElementTree.fromstring(response.content),
        lambda response: xml.dom.minidom.parseString(response.content),
    ],
)
def test_a_reply_that_cannot_be_read_is_unknown(charge, read):
    client = wrapping(lambda url, _: read(requests.post(url)))
    assert is_unknown(charge(client, 200, rejects=Declined))


def test_a_missing_key_without_a_response_is_believed(charge):
    assert charge(wrapping(lambda *_: {}["sku"]), rejects=Declined).state == "failed"


@pytest.mark.parametrize(("status", "unknown"), [("503", True), ("402", False), ("5xx", False)])
def test_a_status_may_be_text(charge, status, unknown):
    def client(*_):
        raise type("Failed", (Declined,), {"status_code": status})

    assert is_unknown(charge(client, rejects=Declined)) == unknown


@pytest.mark.parametrize(
    ("kind", "instead"),
    [
        (requests.RequestException, "requests.HTTPError"),
        (requests.ConnectionError, "inside the `except`"),
        (stripe.APIConnectionError, "stripe.StripeError"),
    ],
)
def test_a_type_that_is_too_wide_says_what_to_list(charge, kind, instead):
    with pytest.raises(sagas.DefinitionError, match=instead):
        charge(with_requests, rejects=kind)


@pytest.mark.parametrize("client", [with_httpx, with_requests, with_aiohttp, with_urllib])
@pytest.mark.parametrize("fault", ["redirect", "redirect_to_nowhere"])
def test_an_error_after_a_redirect_is_unknown(charge, client, fault):
    assert is_unknown(charge(wrapping(client), fault, rejects=Declined))


@pytest.mark.parametrize("order", [1, -1])
def test_one_lost_reply_among_two_requests_is_unknown(charge, order):
    def with_a_fallback(url, timeout):
        first, second = [url, nowhere()][::order]
        try:
            with_urllib(first, timeout)
        except OSError:
            with_urllib(second, timeout)

    assert is_unknown(charge(wrapping(with_a_fallback), "drop", rejects=Declined))


@every_client
@pytest.mark.parametrize("status", [401, 403, 409, 429])
def test_a_resend_that_is_turned_away_says_nothing_of_the_first(charge, client, status):
    options = {"idempotent": True, "rejects": CLIENTS[client]}
    assert is_unknown(charge(client, "drop", status, **options))


@every_client
def test_a_resend_that_is_declined_speaks_for_the_key(charge, client):
    assert charge(client, "drop", 402, idempotent=True, rejects=CLIENTS[client]).state == "failed"


def test_a_resend_that_never_left_says_nothing_of_the_first(charge):
    assert is_unknown(charge(with_httpx, "crash", idempotent=True, rejects=httpx.ConnectError))


def test_a_remote_resend_that_is_turned_away_says_nothing_either(sandbox, psp):
    psp.script = ["drop", 401, 401, 200]
    saga = Saga("order", input=Order, key="ref")
    saga.step(name="charge", remote="psp.charge", queue="psp", idempotent=True)(lambda: None)
    sagas.participant("psp.charge", rejects=httpx.HTTPError)(lambda: with_httpx(psp.url, PATIENT))
    assert sandbox.run(saga, {"ref": "a"}).state == "completed"


def test_an_error_that_the_caller_is_handling_is_not_a_cause(charge):
    try:
        raise TimeoutError
    except TimeoutError:
        assert charge(with_httpx, 402, rejects=httpx.HTTPError).state == "failed"
