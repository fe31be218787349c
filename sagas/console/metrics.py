"""Prometheus metrics. All come from the database, so one process serves the whole cluster's."""

from collections.abc import Iterator, Mapping
from math import inf

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from sagas.console import activity
from sagas.console.admin_service import AdminService
from sagas.store.counters import BUCKETS


class _Sagas(Collector):
    def __init__(self, service: AdminService) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        overview = self._service.overview()
        age = overview.health.last_sweep_age
        yield _gauges(
            "sagas_runs",
            "Stored runs. Large numbers of completed or failed ones are estimates.",
            "state",
            {str(state): count for state, count in overview.counts.items()},
        )
        yield GaugeMetricFamily(
            "sagas_oldest_parked_seconds",
            "Since a parked run last changed.",
            overview.oldest_parked_age or 0,
        )
        yield _gauges("sagas_ready", "Work that waits for a worker.", "queue", overview.ready)
        for name in ("sagas_ready_age_seconds", "sagas_outbox_lag_seconds"):
            yield _gauges(
                name, "Since the oldest of it became ready.", "queue", overview.outbox_lag
            )
        yield _gauges("sagas_workers", "Live workers that read it.", "queue", overview.workers)
        stalled = GaugeMetricFamily(
            "sagas_stalled_seconds", "Work that does not move.", labels=["queue", "task", "cause"]
        )
        for each in overview.health.stalls:
            stalled.add_metric([each.queue, each.task, each.cause], each.seconds)
        yield stalled
        yield GaugeMetricFamily(
            "sagas_last_sweep_seconds", "Since a sweep finished.", inf if age is None else age
        )
        yield _gauges(
            "sagas_paused", "Paused operations.", "task", dict.fromkeys(overview.paused, 1)
        )
        yield _gauges("sagas_paused_runs", "Runs that a pause holds.", "task", overview.held_back)
        labels = ["saga", "operation"]
        attempts = CounterMetricFamily(
            "sagas_attempts", "Attempts that ended.", labels=[*labels, "outcome"]
        )
        durations = HistogramMetricFamily(
            "sagas_attempt_duration_seconds", "From claim to report.", labels=labels
        )
        for task, counts in sorted(self._service.engine.store.counters.read().items()):
            names, (outcomes, within, seconds) = activity.names_of(task), activity.split(counts)
            buckets = list(zip(map(floatToGoString, BUCKETS), within, strict=True))
            durations.add_metric(names, buckets, seconds)
            for outcome, count in sorted(({"unknown": 0} | outcomes).items()):
                attempts.add_metric([*names, outcome], count)
        yield from (attempts, durations)


def exposition(service: AdminService) -> bytes:
    return generate_latest(_Sagas(service))


def _gauges(name: str, about: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, about, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
