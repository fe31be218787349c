"""The names that leave the engine. Providers and brokers hold them, so they never change."""

from functools import lru_cache
from hashlib import sha256
from uuid import UUID, uuid5

from sagas.core.plan import RECONCILE, handler_of

# A run's id begins with its time, and so do its keys: a key finds its run without an index.
SHARED_PREFIX = len("00000000-0000-7000-")


def command_key(run_id: str, operation: str, number: int, lookup: bool = False) -> str:
    plain = operation.replace("[", ":").replace("]", "")  # Flower puts ids in URLs
    return f"{run_id}:{plain}{RECONCILE if lookup else ''}:{number}"


def idempotency_key(run_id: str, operation: str, generation: int) -> str:
    digest = sha256(f"{run_id}/{operation}/{generation}".encode()).digest()
    own = f"{2 << 62 | int.from_bytes(digest[:8]) >> 2:016x}"
    return f"{run_id[:SHARED_PREFIX]}{own[:4]}-{own[4:]}"


def event_id(run_id: str, place: int | str) -> str:
    return str(uuid5(UUID(run_id), f"event/{place}"))


@lru_cache(maxsize=4096)
def task_name(saga: str, operation: str, lookup: bool = False) -> str:
    return f"sagas.{saga}.{handler_of(operation)}{RECONCILE if lookup else ''}"


def saga_of(task: str) -> str:
    return task.partition(".")[2].partition(".")[0]


def is_lookup(task: str) -> bool:
    return task.endswith(RECONCILE) and task.count(".") > 2  # a step may be called "reconcile"


def key_label(place: int | str) -> str:
    """The name under which a part of a composite key is indexed."""
    return f"key.{place}"
