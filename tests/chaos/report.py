"""Reads every run once the faults are over, and says what the audit found."""

import os
from collections import Counter, defaultdict
from contextlib import suppress

import sagas
from tests.chaos import audit
from tests.chaos.provider import Entry


class Report:
    def __init__(self):
        self.states, self.shapes = Counter(), Counter()
        self.wrong, self.lost, self.needless = defaultdict(list), {}, {}  # by order, with why
        self.broken = {}  # processes that ended by themselves, or take no more tasks
        self.stalls, self.pauses = [], []  # seconds, when, and the order
        self.healthy, self.statuses = 0, {}

    @property
    def has_failed(self):
        return bool(self.wrong or self.lost or self.broken)

    def judge(self, order, statuses, ledger, outages):
        """`statuses` are those of its run and of any child, and empty if it has no run."""
        status = self.statuses[order.ref] = statuses[0] if statuses else None
        state = str(status.state) if status else "missing"
        self.states[state] += 1
        self.shapes[order.shape] += 1
        is_redeployed = bool(status) and "screen" in status.steps
        for error in audit.ledger_errors(order, state, ledger, is_redeployed):
            self.wrong[order.ref].append(error)
        if state == audit.PARKED:
            if not audit.needed_to_park(statuses):
                self.needless[order.ref] = status.parked
        elif state not in audit.ENDED:
            self.lost[order.ref] = state if order.is_started else "its start was never answered"
        if status:
            is_healthy = audit.is_healthy(order, status.history)
            self.healthy += is_healthy
            for seconds, at, is_running in audit.pauses(status.history, outages):
                self.pauses.append((seconds, at, order.ref))
                if is_healthy and not is_running:
                    self.stalls.append((seconds, at, order.ref))

    def lines(self, began):
        yield f"{self.states.total():>7,}  runs, of {len(self.shapes)} shapes"
        yield from (f"{number:>7,}  {state}" for state, number in sorted(self.states.items()))
        for name, found in (
            ("wrong ledgers", self.wrong),
            ("lost runs", self.lost),
            ("runs parked without need", self.needless),
            ("broken processes", self.broken),
        ):
            yield f"{len(found):>7,}  {name}"
            yield from (f"{'':>9}  {each}: {found[each]}" for each in list(found)[:5])
        for name, found in (
            (f"stall of the {self.healthy:,} healthy runs", self.stalls),
            ("pause of any run", self.pauses),
        ):
            if found:
                seconds, at, ref = max(found)
                which = f"{self.statuses[ref].saga} {ref}, from {at - began:.0f} s"
                yield f"{seconds:>7.1f}  s, the longest {name} ({which})"

    def histories(self, began):
        """Of the runs that `lines` names."""
        named = [ref for found in (self.wrong, self.lost, self.needless) for ref in list(found)[:5]]
        for ref in (*named, *(max(found)[2] for found in (self.stalls, self.pauses) if found)):
            yield f"\n{ref} {self.statuses[ref]}"
            for each in self.statuses[ref].history if self.statuses[ref] else ():
                fields = (each.event, each.operation, each.attempt, each.detail)
                yield f"{each.at.timestamp() - began:7.1f}  {' '.join(str(e) for e in fields if e)}"


def read(deployment, orders, provider):
    os.environ["CHAOS"] = deployment.settings("driver")
    from tests.chaos.shop.app import SAGAS

    report, ledgers = Report(), provider.ledgers
    for ref, effect, at in deployment.database.sql("SELECT * FROM entries"):  # of atomic steps
        ledgers[ref].append(Entry(effect, at))
    for order in orders:
        statuses = []
        with suppress(sagas.NotFound):
            statuses.append(status := SAGAS[order.shape].get(order.ref).status())
            statuses += [sagas.get(e.child).status() for e in status.steps.values() if e.child]
        report.judge(order, statuses, ledgers[order.ref], deployment.outages)
    for ref, error in audit.shared_errors(orders, ledgers, provider.bookings, provider.quotes):
        report.wrong[ref].append(error)
    return report
