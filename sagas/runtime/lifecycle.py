"""Publishes `<Saga>Completed` and `<Saga>Failed` from the outbox to a topic exchange."""

from datetime import UTC, datetime
from functools import partial
from typing import Any

from pydantic_core import to_json

from sagas.core.events import Notice
from sagas.core.fanout import stored_result
from sagas.definition.secrets import masked
from sagas.runtime.engine import Engine
from sagas.runtime.publisher import CHUNK
from sagas.store.reads import Snapshot

BATCH = 500


def publish_some(engine: Engine) -> int:
    outbox = engine.store.outbox
    notices = sorted(outbox.take_notices(BATCH), key=lambda each: (each.at, each.sequence))
    with_data = [each.run_id for each in notices if each.fields]
    runs = {each.run.id: each for each in engine.store.reads.load(with_data)}
    for start in range(0, len(notices), CHUNK):
        chunk = notices[start : start + CHUNK]
        engine.broadcaster.broadcast(engine.settings.events_exchange, partial(_events, chunk, runs))
        outbox.drop([each.id for each in chunk])
    return len(notices)


def _events(notices: list[Notice], runs: dict[str, Snapshot]) -> list[tuple[str, str, str]]:
    return [
        (f"{each.saga}.{each.state}", each.event_id, _envelope(each, runs.get(each.run_id)))
        for each in notices
    ]


def _envelope(notice: Notice, snapshot: Snapshot | None) -> str:
    data: dict[str, Any] = {}
    if snapshot:
        fields = masked(snapshot.input)
        for name in notice.fields:
            result = stored_result(snapshot.run, name)
            data[name] = masked(result) if result else fields.get(name)
    envelope = {
        "id": notice.event_id,
        "type": notice.type,
        "saga": notice.saga,
        "run_id": notice.run_id,
        "state": notice.state,
        "sequence": notice.sequence,
        "time": datetime.fromtimestamp(notice.at, UTC),
        "data": data,
    }
    return to_json(envelope).decode()
