"""How the queues and each saga's steps are doing, and what is paused."""

from dataclasses import dataclass
from itertools import accumulate

from sagas.console import parsing
from sagas.console.admin_service import AdminService
from sagas.console.views import Overview
from sagas.console.wording import span
from sagas.core import keys
from sagas.store.counters import BUCKETS, RECENT_MINUTES, SECONDS
from sagas.store.limits import Pause

_ERRORS = ("rejected", "try_again", "unknown")
_NO_FIGURE = "\N{EN DASH}"


@dataclass(frozen=True)
class Queue:
    name: str
    ready: int
    age: float  # of the oldest ready work, in seconds
    workers: int | None  # None where another service reads it, whose workers are not known here


@dataclass(frozen=True)
class Paused:
    task: str
    saga: str
    operation: str
    pause: Pause
    waiting: int  # runs


@dataclass(frozen=True)
class StepActivity:
    """The attempts of one operation that ended in the last 15 minutes."""

    saga: str
    operation: str
    paused: bool
    attempts: int
    per_minute: float
    error_rate: float | None  # the share that was rejected, is to be tried again, or is unknown
    mean_seconds: float | None
    p95_seconds: float | None  # a bound that 95% stayed within; None above an hour

    @property
    def name(self) -> str:
        """As a form gives it to `pause`."""
        return f"{self.saga}.{self.operation}"

    @property
    def figures(self) -> dict[str, str]:
        """As the dashboard and the admin show them."""
        return {
            "rate": f"{self.per_minute:,.1f}",
            "errors": _NO_FIGURE if self.error_rate is None else f"{100 * self.error_rate:.3g}%",
            "mean": _NO_FIGURE if self.mean_seconds is None else span(self.mean_seconds),
            "p95": _NO_FIGURE if self.p95_seconds is None else span(self.p95_seconds),
        }


def queues(overview: Overview) -> list[Queue]:
    return [
        Queue(name, ready, overview.outbox_lag[name], overview.workers.get(name))
        for name, ready in sorted(overview.ready.items())
    ]


def paused(service: AdminService) -> list[Paused]:
    store, execute = service.engine.store, service.execute
    pauses = store.limits.paused(execute)
    waiting = store.work.held_back(execute) if pauses else {}
    return [
        Paused(task, *names_of(task), pause, waiting.get(task, 0))
        for task, pause in sorted(pauses.items())
    ]


def pause(service: AdminService, name: str, reason: str) -> None:
    """From a form, which must give a reason."""
    saga, _, operation = name.partition(".")
    service.pause(saga, operation, parsing.not_blank(reason, "the reason").strip())


def steps(service: AdminService) -> list[StepActivity]:
    """Every operation of this app's sagas, in their order, and any other that has been active."""
    engine, execute = service.engine, service.execute
    recent, pauses = engine.store.counters.recent(execute), engine.store.limits.paused(execute)
    minutes = RECENT_MINUTES - 1 + engine.store.queries.now(execute) % 60 / 60
    own = (task for task in engine.all_tasks() if not keys.is_lookup(task))
    tasks = sorted(dict.fromkeys((*own, *sorted(recent))), key=keys.saga_of)
    return [_activity(task, recent.get(task, {}), minutes, task in pauses) for task in tasks]


def names_of(task: str) -> tuple[str, str]:
    """Its saga and its operation."""
    _, saga, operation = task.split(".", 2)
    return saga, operation


def split(counts: dict[str, float]) -> tuple[dict[str, float], list[float], float]:
    """A task's attempts by outcome, how many ended within each of `BUCKETS`, and their seconds."""
    outcomes = dict(counts)
    within = list(accumulate(outcomes.pop(str(bound), 0) for bound in BUCKETS))
    return outcomes, within, outcomes.pop(SECONDS, 0)


def _activity(task: str, counts: dict[str, float], minutes: float, paused: bool) -> StepActivity:
    outcomes, within, seconds = split(counts)
    attempts, timed = sum(outcomes.values()), within[-1]
    bounds = (bound for bound, n in zip(BUCKETS[:-1], within, strict=False) if n >= 0.95 * timed)
    return StepActivity(
        *names_of(task),
        paused,
        int(attempts),
        attempts / minutes,
        sum(outcomes.get(each, 0) for each in _ERRORS) / attempts if attempts else None,
        seconds / timed if timed else None,
        next(bounds, None) if timed else None,
    )
