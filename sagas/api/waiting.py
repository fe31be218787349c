"""How long a caller of `wait` pauses between its looks at a run."""

from collections.abc import Generator
from contextlib import ExitStack
from time import monotonic

from sagas.runtime.engine import Engine
from sagas.runtime.notifier import Wake, notifier_of

POLLING_SPELL = 0.03  # seconds, in which a quick run ends and so is never marked
MAX_POLL_PAUSE = 0.25
MAX_COVERED_PAUSE = 60


def pauses(engine: Engine, run_id: str, limit: float, wake: Wake) -> Generator[float, None, None]:
    """`wake` is called when a pause should end early. The generator must be closed."""
    store = engine.store
    # A test database cannot be dropped while a connection listens.
    can_listen = store.database.dialect.chains_writes and not engine.framework.under_test

    def each() -> Generator[float, None, None]:
        notifier = None
        with ExitStack() as stack:
            while (waited := monotonic() - began) < limit:
                if can_listen and not notifier and waited > POLLING_SPELL:
                    notifier = notifier_of(store)
                    stack.enter_context(notifier.waking(run_id, wake))
                polling = min(0.0003 + waited / 10, MAX_POLL_PAUSE)
                is_covered = notifier and notifier.covers(run_id)
                yield min(MAX_COVERED_PAUSE if is_covered else polling, limit - waited)
        raise TimeoutError(f"run {run_id} has not come to rest after {limit:g} s")

    began = monotonic()
    return each()
