"""The example, on the real SDK and its fake."""

import json

import pytest
import requests

from examples.stripe_checkout import webhook
from examples.stripe_checkout.checkout import order
from examples.stripe_checkout.fake import CHALLENGED, DECLINED, SOLD_OUT, FakeStripe, posting_to
from sagas.testing import explore, later
from tests.support.processes import free_port
from tests.support.waiting import until

PAY, REFUND = "/v1/payment_intents", "/v1/refunds"


def an_order(card="pm_card_visa", sku="book"):
    return {"order_id": "o-1", "customer": "cus_1", "payment_method": card, "cents": 5, "sku": sku}


def customer(fake, *answers, webhooks=1):
    """Answers each challenge, once a minute. Each event is delivered `webhooks` times."""

    def deliver(body, signature):
        event = json.loads(body)
        id = event["data"]["object"]["id"]
        if event["type"] == "payment_intent.requires_action":
            for minute, passes in enumerate(answers, 1):
                later(60 * minute, lambda passes=passes: fake.authenticate(id, passes))
        for _ in range(webhooks):
            assert webhook.receive(body, signature) == 200

    fake.deliver = deliver


def keys(fake, path):
    return [key for each, key in fake.requests if each == path]


def books_balance(fake, status):
    assert len(fake.intents) <= 1, "a second payment was begun"
    kept = len(fake.charged) - len(fake.refunded)
    if status.state == "completed":
        assert (kept, fake.shipped) == (1, ["o-1"])
    if status.state == "failed":
        assert (kept, fake.shipped) == (0, [])
        assert all(each["status"] != "requires_action" for each in fake.intents.values())


@pytest.mark.parametrize(
    ("given", "answers", "webhooks", "faults"),
    [
        pytest.param(an_order(CHALLENGED), [True], 1, 2, id="authenticated"),
        pytest.param(an_order(), [], 2, 1, id="charged at once"),
        pytest.param(an_order(DECLINED), [], 1, 1, id="declined"),
        pytest.param(an_order(sku=SOLD_OUT), [], 0, 1, id="refunded"),
        pytest.param(an_order(CHALLENGED), [False, True], 1, 1, id="second try"),
        pytest.param(an_order(CHALLENGED), [False, True], 0, 1, id="no webhooks"),
        pytest.param(an_order(CHALLENGED), [], 1, 1, id="abandoned"),
    ],
)
def test_every_failure(fake, given, answers, webhooks, faults):
    def world():
        fake.reset()
        yield fake  # if it were returned, it would be closed after the first schedule

    customer(fake, *answers, webhooks=webhooks)
    found = explore(order, given, world=world, invariant=books_balance, faults=faults)
    assert faults == 1 or set(found.unreached) <= {"pay.void"}
    # With two faults, a frozen attempt can report after the void. That is left to a person.
    expected = ("pay.compensate", *["pay (disputed)"] * (faults == 2))
    assert all(place.startswith(expected) for place in found.parked)


@pytest.mark.parametrize(
    ("card", "answers", "reason"),
    [
        (DECLINED, [], "CardError (402, insufficient_funds)"),
        (CHALLENGED, [False, True], "payment_intent_authentication_failure"),
        (CHALLENGED, [], "no reply came in time, so it was voided"),
    ],
)
def test_a_refused_payment_says_why_and_cannot_be_paid_later(sandbox, fake, card, answers, reason):
    customer(fake, *answers)
    status = sandbox.run(order, an_order(card))
    assert (status.state, status.failure.reason) == ("failed", reason)
    assert [each["status"] for each in fake.intents.values()] == ["canceled"]


@pytest.mark.parametrize("webhooks", [0, 1])
@pytest.mark.parametrize("card", ["pm_card_visa", CHALLENGED])
@pytest.mark.parametrize(
    "faults", [["rate_limit"], ["server_error"], ["lose_reply", "rate_limit", "lose_reply"]]
)
def test_stripes_own_faults_leave_one_charge(sandbox, fake, faults, card, webhooks):
    customer(fake, True, webhooks=webhooks)
    fake.faults[PAY] += faults
    assert sandbox.run(order, an_order(card)).state == "completed"
    assert len(fake.intents) == len(set(keys(fake, PAY))) == 1


def test_a_key_that_is_in_use_is_not_a_decline(sandbox, fake):
    fake.faults[REFUND] += ["hang_up"]
    run = order.start(an_order(sku=SOLD_OUT))
    sandbox.advance(5)
    assert "(409, idempotency_key_in_use)" in sandbox.timeline()
    fake.release.set()
    until(lambda: fake.refunded)
    assert run.wait().state == "failed"
    assert len(fake.refunded) == len(set(keys(fake, REFUND))) == 1


@pytest.mark.parametrize("faults", [["no_balance"], ["no_balance", "rate_limit"]])
def test_an_operators_retry_gets_past_a_stored_refusal(sandbox, fake, faults):
    fake.faults[REFUND] += faults
    run = order.start(an_order(sku=SOLD_OUT))
    assert "(400, balance_insufficient)" in run.wait().parked[0].reason
    run.retry()
    status = run.wait()
    assert (status.state, status.failure.reason) == ("failed", "HTTPError (422, out_of_stock)")
    assert (fake.refunded, len(set(keys(fake, REFUND)))) == (fake.charged, 2)


def test_a_charge_that_was_refunded_by_hand_is_undone(sandbox, fake):
    fake.refunded.append("pi_1")
    assert sandbox.run(order, an_order(sku=SOLD_OUT)).state == "failed"
    assert fake.refunded == fake.charged


@pytest.mark.parametrize("signature", [None, "t=1,v1=00", "nonsense"])
def test_an_unsigned_webhook_is_refused(fake, signature):
    assert webhook.receive(b'{"type": "payment_intent.succeeded"}', signature) == 400


def test_on_real_workers(make_cluster, fake, request):
    cluster, port = make_cluster("sqlite", "folder", migrate=False), free_port()
    site = f"http://127.0.0.1:{port}"
    live = FakeStripe(fake.secret, posting_to(f"{site}/stripe")).start()
    request.addfinalizer(live.close)
    live.faults[PAY] += ["rate_limit"]
    live.faults[REFUND] += ["lose_reply"]
    cluster.module = "examples.stripe_checkout.app"
    cluster.environment |= fake.environment | {"SHOP_DATA": str(cluster.folder / "shop")}
    cluster.environment |= {"STRIPE_API_BASE": live.url, "WAREHOUSE_URL": live.url}
    workers = cluster.spawn("sagas", "dev")
    web = cluster.background("flask", "--app", f"{cluster.module}:web", "run", "--port", port)
    until(lambda: workers.said("Ready") and web.said("Running on"))

    placed = requests.post(f"{site}/orders", an_order(CHALLENGED, SOLD_OUT), timeout=30).json()

    def shown(field):
        return requests.get(site + placed["status_url"], timeout=30).json()[field]

    secret = until(lambda: shown("client_secret"))
    requests.post(f"{live.url}/authenticate/{secret.partition('_secret')[0]}", timeout=30)
    until(lambda: shown("state") == "failed")
    assert (live.charged, live.refunded, len(live.requests)) == (["pi_1"], ["pi_1"], 5)
