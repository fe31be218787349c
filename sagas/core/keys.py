"""The names that leave the engine. Providers and brokers hold them, so they never change."""

from uuid import UUID, uuid5

from sagas.core.plan import RECONCILE, handler_of


def command_key(run_id: str, operation: str, number: int, lookup: bool = False) -> str:
    return f"{run_id}:{operation}{RECONCILE if lookup else ''}:{number}"


def idempotency_key(run_id: str, operation: str, generation: int) -> str:
    return str(uuid5(UUID(run_id), f"{operation}/{generation}"))


def task_name(saga: str, operation: str, lookup: bool = False) -> str:
    return f"sagas.{saga}.{handler_of(operation)}{RECONCILE if lookup else ''}"
