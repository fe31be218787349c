"""Milliseconds for each verb through each interface, on runs that wait and with no worker."""

import asyncio
import http.client
import json
import statistics
import subprocess
import sys
import time
from contextlib import suppress

import sagas
from benchmarks.contestants import given, keys, running, wait_until
from benchmarks.contestants.saga_app import TOKEN, order
from benchmarks.contestants.with_sagas import APP, FIELDS, engine

PORT = given.ports[0]
VERBS = ("start", "status", "search", "finish", "cancel")
COMMAND = (sys.executable, "-m", "sagas", "-A", APP)
loop = asyncio.new_event_loop()


def in_python(verb, key, run):
    if verb == "start":
        order.start({"key": key, **FIELDS})
    elif verb == "search":
        next(iter(order.runs(account=1)))
    else:
        getattr(run, verb)()


def in_async_python(verb, key, run):
    if verb == "start":
        loop.run_until_complete(order.start_async({"key": key, **FIELDS}))
    elif verb == "search":
        loop.run_until_complete(anext(aiter(order.runs(account=1))))
    else:
        loop.run_until_complete(getattr(run, f"{verb}_async")())


def over_http(verb, key, run):
    method, path, body = {
        "start": ("POST", "", {"saga": "order", "input": {"key": key, **FIELDS}}),
        "status": ("GET", f"/{run.id}", None),
        "search": ("GET", "?label=account=1", None),
    }.get(verb, ("POST", f"/{run.id}/{verb}", {"reason": "benchmark"}))
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
    server.request(method, f"/api/runs{path}", body and json.dumps(body), headers)
    response = server.getresponse()
    answer = response.read()
    assert response.status < 300, answer


def on_the_command_line(verb, key, run):
    words = {
        "start": ("start", "order", "-"),
        "status": ("show", run.id),
        "search": ("list", "--label", "account=1"),
    }.get(verb, (verb, run.id))
    input = json.dumps({"key": key, **FIELDS})
    subprocess.run([*COMMAND, *words], input=input, text=True, capture_output=True, check=True)


def in_django():
    from benchmarks.contestants.in_a_request import django_transaction

    return django_transaction()(in_python)


def milliseconds(call, verb, times):
    runs, seconds = order.start_many({"key": key, **FIELDS} for key in keys(times)), []
    for key, run in zip(keys(times), runs, strict=True):
        run = sagas.get(run.id)
        began = time.monotonic()
        call(verb, key, run)
        seconds.append(time.monotonic() - began)
    return 1000 * statistics.median(seconds)


def row(call, times=31):
    return {verb: milliseconds(call, verb, times) for verb in VERBS}


def is_served():
    with suppress(OSError):
        server.connect()
        return True


engine.migrate()
server = http.client.HTTPConnection("127.0.0.1", PORT)
found = {"Python": row(in_python), "Async": row(in_async_python)}
with running(*COMMAND, "dashboard", "--port", PORT):
    wait_until(is_served)
    found["HTTP"] = row(over_http)
found["Command line"] = row(on_the_command_line, 3)
found["Django transaction"] = row(in_django())
print(json.dumps(found))
