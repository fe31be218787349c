"""The geometry of the pages' three pictures."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime

from sagas.api.operation_status import OperationStatus
from sagas.console.admin_service import AdminService
from sagas.console.listings import advance_of, state_of
from sagas.console.views import Attempt, RunView
from sagas.core.state import RESTING, State

WIDTH, HEIGHT, ACROSS, DOWN = 220, 60, 14, 26
MINUTES = 60


@dataclass(frozen=True)
class Node:
    name: str
    tone: str  # the state whose colour it has
    state: str
    detail: str
    x: int
    y: int


@dataclass(frozen=True)
class Graph:
    width: int
    height: int
    nodes: list[Node]
    edges: list[tuple[str, bool]]  # an SVG path, and whether it leads to a fallback


def graph(run: RunView) -> Graph:
    """Top to bottom, which suits a phone as well."""
    depths: dict[str, int] = {}
    rows: defaultdict[int, list[OperationStatus]] = defaultdict(list)
    for step in run.steps:
        depths[step.name] = 1 + max(
            (depths.get(each, 0) for each in run.needs[step.name]), default=-1
        )
        rows[depths[step.name]].append(step)
    widest = max(map(len, rows.values()), default=0)
    places = {
        step.name: (
            int((index + (widest - len(row)) / 2) * (WIDTH + ACROSS)) + 1,
            depth * (HEIGHT + DOWN) + 1,
        )
        for depth, row in rows.items()
        for index, step in enumerate(row)
    }

    def edge(start: str, end: str) -> str:
        (x1, y1), (x2, y2) = places[start], places[end]
        x1, x2, y1 = x1 + WIDTH // 2, x2 + WIDTH // 2, y1 + HEIGHT
        return f"M{x1} {y1} C{x1} {y2 - 8} {x2} {y2 - DOWN + 6} {x2} {y2 - 2}"

    parked = {each.operation for each in run.parked}
    counts = {each.step: each.summary for each in run.fan_outs}
    fallbacks = {step.name for step in run.steps if step.fallback_for}
    return Graph(
        max(0, widest * (WIDTH + ACROSS) - ACROSS + 2),
        max(0, len(rows) * (HEIGHT + DOWN) - DOWN + 2),
        [_node(e, parked, counts.get(e.name, ""), *places[e.name]) for e in run.steps],
        [(edge(need, name), name in fallbacks) for name in run.needs for need in run.needs[name]],
    )


def _node(step: OperationStatus, parked: set[str], counts: str, x: int, y: int) -> Node:
    tone = state = state_of(step, parked)
    if state == "done" and step.compensation:
        tone, state = step.compensation.state, f"done, undo {step.compensation.state}"
    parts = (
        step.fallback_for and "fallback",
        counts or advance_of(step),
        f"void {step.void.state}" if step.void else "",
    )
    return Node(step.name, tone, state, ", ".join(filter(None, parts)), x, y)


@dataclass(frozen=True)
class Axis:
    since: float  # seconds from the run's start
    until: float
    bars: list[tuple[Attempt, float, float, float]]  # per cent from the left and wide, and seconds


def axis(run: RunView, now: datetime) -> Axis:
    shown = run.attempts
    ends = [each.ended or (run.updated_at if run.state in RESTING else now) for each in shown]
    first = shown[0].began if shown else run.created_at
    total = max(0.001, (max(ends, default=first) - first).total_seconds())
    since = (first - run.created_at).total_seconds()
    bars = []
    for attempt, end in zip(shown, ends, strict=True):
        took = max(0, (end - attempt.began).total_seconds())
        left = 99 * max(0, (attempt.began - first).total_seconds()) / total
        bars.append((attempt, left, 1 + 99 * took / total, took))
    return Axis(since, since + total, bars)


@dataclass(frozen=True)
class Chart:
    peak: int
    total: int
    blocks: list[
        tuple[int, str, float, float, str]
    ]  # minute, state, per cent from the top and high, title


def throughput(service: AdminService, now: datetime) -> Chart:
    since = (now.timestamp() // 60 - MINUTES + 1) * 60
    counts: Counter[tuple[int, State]] = Counter()
    totals: Counter[int] = Counter()
    for minute, state, count in service.engine.store.queries.started(service.execute, since, 60):
        counts[minute, state if state in RESTING else State.PENDING] += count
        totals[minute] += count
    peak, blocks = max(totals.values(), default=0), []
    for minute in totals:
        top, time = 100.0, datetime.fromtimestamp(since + 60 * minute, UTC)
        for state in (*RESTING, State.PENDING):
            if count := counts[minute, state]:
                top -= (height := 100 * count / peak)
                blocks.append(
                    (minute, str(state), top, height, f"{time:%H:%M} UTC: {count:,} {state}")
                )
    return Chart(peak, totals.total(), blocks)
