"""The project's own Celery tasks, as steps."""

from contextlib import suppress
from datetime import timedelta
from email.message import Message
from urllib.error import HTTPError

import pytest
from celery import Celery, Task, shared_task
from pydantic import BaseModel

import sagas
from sagas.contrib.http import HTTP
from sagas.contrib.stripe import STRIPE
from sagas.runtime.engine import Engine
from sagas.runtime.framework import Framework
from sagas.testing import now

ORDER = {"order_id": "o-1"}


class Order(BaseModel):
    order_id: str


class Busy(Exception):
    pass


@pytest.fixture
def app():
    return Celery("theirs", set_as_current=False, broker="memory://")


@pytest.fixture
def saga():
    return sagas.Saga("adopted", input=Order, key="order_id")


def failing(app, errors, seen, **options):
    """Raises each of these in turn, and then succeeds."""
    errors = iter(errors)

    @app.task(bind=True, shared=False, **options)
    def charge(self, order_id):
        seen.append((now(), self.request.retries, self.request.id))
        for error in errors:
            raise error
        return f"paid {order_id}"

    return charge


def test_a_task_is_a_step_and_a_compensation_and_stays_a_task(sandbox, app, saga):
    undone = []

    @app.task(shared=False)
    def reserve(order_id, shelf="top", **extra):
        return f"{shelf} for {order_id}"

    @shared_task(name="tests.release")
    def release(reservation):
        undone.append(reservation)

    step = saga.add(reserve, idempotent=True, queue="stock")
    saga.step(name="ship")(lambda reserve: sagas.Rejected(reserve))
    with pytest.raises(sagas.DefinitionError, match="names 'reservation'"):
        step.compensate(release)
    undo = step.compensate(release, bind={"reservation": "result"})
    assert (step.policy.queue, undo.policy.queue) == ("stock", "")
    assert str(sandbox.run(saga, ORDER).failure) == "ship: top for o-1"
    assert undone == ["top for o-1"]
    assert (step("o-2"), reserve.apply(["o-3"]).get()) == ("top for o-2", "top for o-3")


def test_autoretry_keeps_its_countdown_its_count_and_the_tasks_id(sandbox, app, saga):
    seen, options = [], {"autoretry_for": (Busy,), "retry_backoff": 10, "retry_jitter": False}
    saga.add(task := failing(app, [Busy(), Busy()], seen, **options))
    status = sandbox.run(saga, ORDER)
    assert (status.result(task), status.errors) == ("paid o-1", [])
    key = status.steps["charge"].idempotency_key
    assert [(round((at - seen[0][0]).total_seconds()), *rest) for at, *rest in seen] == [
        (0, 0, key),
        (10, 1, key),
        (30, 2, key),
    ]


@pytest.mark.parametrize("options", [{"max_retries": 7}, {"retry_kwargs": {"max_retries": 7}}])
def test_out_of_retries_the_run_unwinds(sandbox, app, saga, options):
    seen = []
    saga.add(failing(app, [Busy()] * 20, seen, autoretry_for=(Busy,), **options))
    status = sandbox.run(saga, ORDER)
    assert str(status.failure) == "charge: out of retries (Busy)"
    assert (len(seen), [each.attempt for each in status.errors]) == (8, [8])


@pytest.mark.parametrize(
    ("error", "listed", "idempotent", "state", "calls"),
    [
        (TimeoutError(), TimeoutError, False, "manual_intervention", 1),
        (TimeoutError(), TimeoutError, True, "completed", 2),
        (ConnectionRefusedError(), Exception, False, "completed", 2),
        (KeyError("id"), Exception, False, "manual_intervention", 1),
        (Busy(), Exception, False, "manual_intervention", 1),
        (KeyError("id"), Exception, True, "completed", 2),
    ],
)
def test_a_retry_repeats_nothing_on_a_guess(
    sandbox, app, saga, error, listed, idempotent, state, calls
):
    seen = []
    saga.add(failing(app, [error], seen, autoretry_for=(listed,)), idempotent=idempotent)
    assert (sandbox.run(saga, ORDER).state, len(seen)) == (state, calls)


@pytest.mark.parametrize(
    ("options", "state", "calls"),
    [
        ({"max_retries": 9}, "completed", 10),
        ({}, "manual_intervention", 4),
        ({"args": ["o-1"], "kwargs": {}, "max_retries": 9}, "completed", 10),
        ({"headers": {"a": 1}}, "manual_intervention", 1),
        ({"exc": Busy()}, "failed", 4),
        ({"exc": KeyError()}, "manual_intervention", 1),
        ({"max_retries": 9, "throw": False}, "completed", 10),
        ({"kwargs": {"order_id": "other"}}, "manual_intervention", 1),
    ],
)
def test_self_retry(sandbox, app, saga, options, state, calls):
    times = []

    @app.task(bind=True, shared=False)
    def poll(self, order_id):
        times.append(now())
        return self.retry(countdown=60, **options) if self.request.retries < 9 else "ready"

    saga.add(poll)
    assert (sandbox.run(saga, ORDER).state, len(times)) == (state, calls)
    assert abs(times[-1] - times[0] - timedelta(minutes=calls - 1)) < timedelta(seconds=1)


def test_a_base_class_wraps_the_call_and_hears_how_it_ends(sandbox, app, saga):
    heard = []

    def hook(name):
        return lambda self, *given: heard.append(name)

    class Base(Task):
        before_start, on_retry, on_success = hook("start"), hook("retry"), hook("success")
        on_failure, after_return = hook("failure"), hook("return")

        def __call__(self, *args, **kwargs):
            heard.append("call")
            return super().__call__(*args, **kwargs)

    task = failing(app, [Busy(), KeyError()], seen := [], base=Base, autoretry_for=(Busy,))
    saga.add(task, idempotent=True)
    assert sandbox.run(saga, ORDER).state == "completed"
    assert " ".join(heard) == "start call retry start call retry start call success return"
    assert [retries for _, retries, _ in seen] == [0, 1, 2]
    heard.clear()
    failed = sagas.Saga("failing", input=Order, key="order_id")
    failed.add(
        failing(app, [KeyError()] * 9, [], base=Base, name="other", max_retries=1), idempotent=True
    )
    sandbox.run(failed, ORDER)
    assert " ".join(heard) == "start call retry start call failure return"


def test_its_options_become_the_steps_unless_others_are_given(app, saga):
    task = failing(app, [], [], queue="payments", time_limit=30, rate_limit="0.5/s")
    own, given = saga.add(task), saga.add(task, name="again", queue="slow", timeout=90)
    assert (own.policy.queue, own.policy.timeout, own.policy.rate) == ("payments", 30, (1800, 3600))
    assert (given.policy.queue, given.policy.timeout) == ("slow", 90)


@pytest.mark.parametrize(
    "options",
    [
        *({"expires": 60}, {"priority": 9}, {"routing_key": "a.b"}),
        {"base": type("Once", (Task,), {"apply_async": lambda *_: None})},
    ],
)
def test_what_cannot_be_honoured_is_refused(app, saga, options):
    name = "apply_async" if "base" in options else min(options)
    with pytest.raises(
        sagas.DefinitionError, match=f"has its own {name}, which cannot be honoured"
    ):
        saga.add(failing(app, [], [], **options))


def test_a_provider_that_honours_keys_needs_a_handler_that_can_have_one(app, saga):
    @app.task(shared=False)
    def pay(order_id): ...

    @app.task(bind=True, shared=False)
    def keyless(self, order_id):
        return self.request.retries

    for handler, key in (
        (keyless, "self.request.id"),
        (pay, "self.request.id"),
        (lambda order_id: None, "ctx.idempotency_key"),
    ):
        with pytest.raises(sagas.DefinitionError, match=f"no way to get {key}"):
            sagas.step(provider=STRIPE)(handler)
    assert saga.add(pay, provider=STRIPE, idempotent=True).policy.idempotent
    assert saga.add(failing(app, [], []), provider=STRIPE).policy.idempotent


@pytest.mark.parametrize("throw", [True, False])
def test_a_retry_counts_although_its_exception_never_leaves_the_task(sandbox, app, saga, throw):
    refunds = []

    @app.task(bind=True, shared=False)
    def refund(self):
        try:
            if not self.request.retries:
                raise Busy
            refunds.append(1)
        except Busy:
            with suppress(Exception):
                self.retry(throw=throw)

    saga.step(name="charge")(lambda: None).compensate(refund)
    saga.step(name="ship")(lambda: sagas.Rejected())
    expected = ("manual_intervention", []) if throw else ("failed", [1])  # it may have gone on
    assert (sandbox.run(saga, ORDER).state, refunds) == expected


def test_a_retry_with_other_arguments_is_in_doubt(sandbox, app, saga):
    @app.task(bind=True, shared=False)
    def charge(self, order_id, payment=None):
        raise self.retry(kwargs={"order_id": order_id, "payment": "p-1"})

    saga.add(charge)
    [parked] = sandbox.run(saga, ORDER).parked
    assert (parked.cause, parked.attempt, "other arguments" in parked.reason) == (
        "unknown",
        1,
        True,
    )


@pytest.mark.parametrize(
    ("last", "state", "refunds"), [(None, "failed", [1]), (Busy(), "manual_intervention", [])]
)
def test_a_task_that_polls_is_never_taken_for_not_done(sandbox, app, saga, last, state, refunds):
    refunded = []

    @app.task(bind=True, shared=False)
    def charge(self):
        if self.request.retries < 3 or last:
            raise self.retry(countdown=60, exc=last if self.request.retries else None)

    saga.add(charge).compensate(lambda: refunded.append(1))
    run = saga.start(ORDER)
    sandbox.advance(30)
    run.cancel()
    assert (run.wait().state, refunded) == (state, refunds)


def test_the_steps_own_options_win_or_are_refused(sandbox, app, saga):
    task = failing(app, [Busy()] * 2, seen := [], autoretry_for=(Busy,))
    with pytest.raises(sagas.DefinitionError, match="drop retry="):
        saga.add(task, retry=sagas.Retry(2))
    saga.add(task, rejects=Busy)
    assert (sandbox.run(saga, ORDER).state, len(seen)) == ("failed", 1)


def test_arguments_that_a_step_would_not_get_are_refused(app, saga):
    class Base(Task):
        def __call__(self, *args, tenant="public", **kwargs): ...

    def loose(order_id, **kwargs):
        return kwargs.get("currency", "usd")

    def replaced(self):
        return self.replace(None)

    for task, what in (
        (app.task(loose, shared=False), "kwargs"),
        (app.task(replaced, bind=True, shared=False), "self.replace"),
        (failing(app, [], [], base=Base), "tenant in its __call__"),
    ):
        with pytest.raises(sagas.DefinitionError, match=what):
            saga.add(task)


@pytest.mark.parametrize(
    ("route", "message"),
    [({"exchange": "pay"}, "names no queue"), ({"queue": "pay", "priority": 9}, "priority in its")],
)
def test_a_route_that_cannot_be_honoured_is_refused(app, saga, route, message):
    saga.add(task := failing(app, [], []))
    app.conf.task_routes = {task.name: route}
    with pytest.raises(sagas.SagaError, match=message):
        Engine(app, None, {}, Framework()).plan(saga)


def test_annotations_that_exist_only_for_type_checkers_are_passed_over(sandbox, app, saga):
    @app.task(shared=False)
    def charge(order_id: "OrderId", session: "Session" = None) -> "Payment":  # noqa: F821
        return order_id

    saga.add(charge)
    assert sandbox.run(saga, ORDER).results == {"charge": "o-1"}


@pytest.mark.parametrize("then", ["catch_all", 429, 404])
def test_nothing_but_a_decline_ends_a_poll_as_not_done(sandbox, app, saga, then):
    @app.task(bind=True, shared=False)
    def pay_out(self):
        if then != "catch_all" and self.request.retries:
            raise HTTPError("http://bank.invalid", then, "no", Message(), None)
        try:
            raise self.retry(countdown=5)
        except Exception as error:
            raise self.retry(exc=error) from error

    saga.add(pay_out, provider=HTTP)
    assert sandbox.run(saga, ORDER).state == "manual_intervention"
