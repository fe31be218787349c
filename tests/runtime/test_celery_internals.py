"""Pins what `runtime/celery/internals.py` takes from Celery and kombu.

Its workarounds are pinned on real workers, in `tests/processes/test_brokers.py`.
"""

import asyncio
import re
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from celery import Celery, current_task, signals
from celery.worker import state
from celery.worker.consumer import Consumer
from celery.worker.request import Request

from sagas.runtime.celery import internals
from tests.support.cluster import ROOT


@pytest.fixture
def app():
    return Celery("pinned", set_as_current=False, broker="memory://")


def task_on(app, function, name="pinned", **options):
    def run(*arguments):
        return function(*arguments)

    return app.task(run, name=name, shared=False, lazy=False, **options)


def test_no_other_file_reaches_into_celery():
    private = re.compile(
        r"celery\.app(\.| import )trace|__trace__"
        r"|\b_state\b.*import|import .*\b_state\b|request_stack|task_buckets"
    )
    found = [path.name for path in ROOT.glob("sagas/**/*.py") if private.search(path.read_text())]
    assert found == ["internals.py"]


def test_the_app_made_so_far_is_never_an_invented_one(app, monkeypatch):
    monkeypatch.setattr("celery._state._tls.current_app", None)
    monkeypatch.setattr("celery._state.default_app", None)
    assert internals.app_made_so_far() is None
    app.set_current()
    assert internals.app_made_so_far() is app


def test_a_message_is_served_with_its_stamp_and_without_signals(app):
    task, seen = task_on(app, print, **internals.serving(lambda _, r: internals.stamp_of(r))), []
    Consumer(None, app=app, timer=Mock(), controller=Mock(), pool=Mock()).update_strategies()
    headers, properties, body, _ = app.amqp.as_task_v2("id", task.name)
    message = Mock(headers=headers, properties=properties, payload=body, delivery_info={})
    request = Request(message, app=app, task=task, body=body, decoded=True)
    internals.stamp(request, "host")
    signals.task_prerun.connect(note := lambda **_: seen.append(note))
    assert (request.execute(), seen) == ("host", [])


def test_a_task_that_runs_in_place_has_its_id_and_signals(app):
    task, seen = task_on(app, lambda n: f"{current_task.request.id} {1 // n}"), []

    def note(task_id, state, **_):
        seen.append((task_id, state))

    signals.task_postrun.connect(note)
    assert internals.run_in_place(task, (1,), {"id": "a"}) == "a 1"
    assert isinstance(internals.run_in_place(task, (0,), {"id": "b"}), ZeroDivisionError)
    assert seen == [("a", "SUCCESS"), ("b", "FAILURE")]


def test_a_receiver_that_connects_later_is_heard(app):
    task, seen = task_on(app, lambda: None), []
    for id in "ab":
        internals.run_in_place(task, (), {"id": "unheard"})
        signals.task_success.connect(lambda **_: None)  # weak, so it is dead at once
        signals.task_success.connect(note := lambda id=id, **_: seen.append(id))
        internals.run_in_place(task, (), {"id": id})
        signals.task_success.disconnect(note)
    assert seen == ["a", "b"]


@pytest.mark.parametrize("custom", [False, True])
def test_a_wrapped_body_is_what_the_worker_calls_and_only_for_that_task(app, custom):
    members = {"__call__": lambda task: task.run()} if custom else {}
    base = type("Base", (app.Task,), members)
    wrapped, other = (task_on(app, lambda: "ran", name, base=base) for name in "ab")
    internals.wrap_body(wrapped, lambda body: lambda *given: f"checked, {body(*given)}")
    assert [internals.run_in_place(each, (), {"id": "id"}) for each in (wrapped, other)] == [
        "checked, ran",
        "ran",
    ]


def test_interleaved_coroutines_each_keep_their_task(app):
    awaitables = []
    task = task_on(app, lambda *_: awaitables.append(internals.with_current_task(own_id())))

    async def own_id():
        await asyncio.sleep(0)
        return current_task.request.id

    async def both():
        return await asyncio.gather(*awaitables)

    for id in "ab":
        task.apply(task_id=id)
    assert asyncio.run(both()) == ["a", "b"]


def test_what_is_read_from_the_consumer_and_the_pool(app):
    for name, limit in (("sagas.a.b", "1/s"), ("sagas.a.c", None), ("theirs", "1/s")):
        task_on(app, print, name, rate_limit=limit)
    consumer = Consumer(None, app=app, timer=Mock(), controller=Mock(), pool=Mock())
    assert internals.rate_limited(consumer) == {"sagas.a.b"}
    assert not internals.sends_task_events(consumer)
    consumer.event_dispatcher = app.events.Dispatcher(app.connection(), groups=["task"])
    assert internals.sends_task_events(consumer)
    assert not internals.has_waiting_tasks()
    state.task_reserved(waiting := Mock())
    assert internals.has_waiting_tasks()
    state.task_ready(waiting)
    threads = SimpleNamespace(pool_cls="threads", concurrency=7)
    assert (internals.slots_per_process(threads), internals.is_green("threads")) == (7, False)
    pools = ("prefork", "threads", "solo")
    assert [internals.has_time_limits(each) for each in pools] == [True, False, False]
