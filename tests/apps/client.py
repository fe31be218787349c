"""How the test sagas call the provider."""

import json
import os
import signal
from http.client import HTTPConnection


class Declined(Exception):
    pass


class Busy(Exception):
    pass


def call(name, ctx, order_id, data=None, honours_key=False):
    request = {
        "call": name,
        "order": order_id,
        "key": ctx.idempotency_key,
        "pid": os.getpid(),
        "attempt": ctx.attempt,
        "data": data,
        "honours_key": honours_key,
    }
    connection = HTTPConnection(os.environ["TEST_PROVIDER"].removeprefix("http://"))
    try:
        connection.request("POST", "/", json.dumps(request))
        answer = json.load(connection.getresponse())
    finally:
        connection.close()
    # Like real SDKs, these errors quote what was sent.
    match answer["behaviour"]:
        case "reject":
            raise Declined(f"declined: {data}")
        case "busy":
            raise Busy(f"busy: {data}")
        case "lose_reply" | "drop":
            raise TimeoutError(f"no reply to: {data}")
        case "die_before" | "die_after":
            os.kill(os.getpid(), signal.SIGKILL)
    return answer["reference"]
