"""Stands between a process and its broker, and harms the one message that a test names.

A rule is a file named after the run. Messages are called `command`, `claim`, `grant`, `report` and
`receipt`, followed by the operation, with `?` for its lookup. Commands go one by one, unless there
is a file named `lists`.
"""

import json
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

from kombu import Producer

from sagas.runtime import broker
from sagas.runtime.celery import service
from sagas.runtime.remote import commands
from sagas.runtime.remote.inbox import Inbox

LATE = 2.5  # seconds, by when a resend and what follows from it have overtaken the message
_asked = {}  # the body of each request, by its id
_publish, _note, _as_task = Producer.publish, Inbox._note, service._Message._as_task
_list_length = commands._list_length


def rule(folder, run_id):
    return Path(folder, f"tamper-{run_id}")


def install(folder, patch=setattr):
    def fault_for(run_id, label):
        with suppress(FileNotFoundError):
            wanted, fault = rule(folder, run_id).read_text().rsplit(" ", 1)
            if wanted == label:
                rule(folder, run_id).unlink()
                return fault
        return None

    def note(inbox, request):
        _asked[request.id] = json.loads(request.model_dump_json())["body"]
        return _note(inbox, request)

    def as_task(message, command, *rest):
        """`entry` is the moment between the grant and the handler."""
        to, barrier = command.address, message._barrier
        if fault_for(to.run_id, f"entry {to.operation}") == "freeze":
            original = barrier.run

            def frozen(*arguments):
                del barrier.run
                signal.raise_signal(signal.SIGSTOP)  # after `kill`, this thread would run on a bit
                return original(*arguments)

            barrier.run = frozen
        return _as_task(message, command, *rest)

    def list_length(*arguments):
        return _list_length(*arguments) if Path(folder, "lists").exists() else 1

    def publish(producer, body, routing_key=None, **options):
        """Responses to several requests may share a message, and a rule sees only the first."""
        is_response = (routing_key or "").startswith("sagas.responses.")
        splits = is_response and not Path(folder, "lists").exists()
        for part in body.split("\n") if splits else [body]:
            publish_one(producer, part, routing_key, **options)

    def publish_one(producer, body, routing_key, **options):
        fault = fault_for(*_identify(body, routing_key or "", options))
        if fault == "die":
            os.killpg(0, signal.SIGKILL)
        if fault == "late":
            connection = producer.connection.clone()

            def later():
                time.sleep(LATE)
                with connection:
                    _publish(Producer(connection), body, routing_key, **options)
                Path(folder, f"late-{time.time_ns()}").touch()

            threading.Thread(target=later, daemon=True).start()
        for _ in range({None: 1, "double": 2}.get(fault, 0)):
            _publish(producer, body, routing_key, **options)

    patch(broker, "BURST", 1000)  # so that each step has a message for a rule to harm
    patch(commands, "_list_length", list_length)
    patch(Producer, "publish", publish)
    patch(Inbox, "_note", note)
    patch(service._Message, "_as_task", as_task)


def _identify(body, routing_key, options):
    headers = options.get("headers") or {}
    if "sagas_sent_at" in headers and headers["task"] != "sagas.wake":
        run_id, operation, _ = body[0]
        return run_id, f"command {operation}" + "?" * (".reconcile:" in headers["id"])
    if routing_key.startswith("sagas.inbox.") and "content_type" in options:
        request, kinds = _first(body)["body"], {"claim": "claim", "report": "report"}
    elif routing_key.startswith("sagas.responses."):
        request, kinds = _asked[_first(body)["id"]], {"claim": "grant", "report": "receipt"}
    else:
        return None, None
    if to := request.get("address"):
        return to["run_id"], f"{kinds[request['kind']]} {to['operation']}" + "?" * to["lookup"]
    return None, None


def _first(body):
    return json.loads(body.partition("\n")[0])
