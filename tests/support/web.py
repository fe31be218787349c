"""A customer of the example shops."""

import json
from http.client import HTTPConnection, HTTPException

from tests.support.cluster import ROOT
from tests.support.waiting import until

SAMPLE = json.loads((ROOT / "workers/sample-order.json").read_text())


def fetch(port, path, body=None, **headers):
    """The status and the JSON. The status is None if the server gave no answer."""
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        headers = {"Content-Type": "application/json", **headers}
        connection.request("POST" if body else "GET", path, body, headers)
        reply = connection.getresponse()
        is_json = "json" in reply.getheader("Content-Type", "")
        return reply.status, json.load(reply) if is_json else None
    except (OSError, HTTPException):
        return None, None
    finally:
        connection.close()


def checkout(port, order_id, fault="", **fields):
    body = json.dumps(SAMPLE | {"order_id": order_id, **fields})
    return fetch(port, "/orders", body, **{"X-Fault": fault})


def outcome(port, accepted):
    status, body = accepted
    assert status == 202

    def resting():
        state = fetch(port, body["status_url"])[1]["state"]
        return state not in ("started", "pending", "compensating") and state

    return until(resting)
