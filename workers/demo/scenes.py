"""The orders, what goes wrong for each, and what the ledger must then hold."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import click

from sagas import Flow, Run, Saga
from sagas.console import render
from sagas.console.views import run_view
from workers import providers
from workers.demo.processes import Processes
from workers.demo.styles import Style

SAMPLE = json.loads((Path(__file__).parents[1] / "sample-order.json").read_text())
SHIPPED = ["reserve", "charge", "ship", "confirm"]
EXPECTED = {
    "good": ("completed", SHIPPED),
    "declined": ("failed", ["reserve", "release"]),
    "unshippable": ("failed", ["reserve", "charge", "refund", "release"]),
    "lost-reply": ("completed", SHIPPED),
    "killed": ("completed", SHIPPED),
    "stuck-refund": ("failed", ["reserve", "charge", "page", "refund", "release"]),
}
PATIENCE = 60


@dataclass
class Play:
    style: Style
    order: Saga | Flow
    processes: Processes

    def perform(self) -> None:
        processes, start, show = self.processes, self._start, self._show
        schedule = str(processes.log.with_name("beat"))
        processes.celery("-A", self.style.app, "beat", "--schedule", schedule)
        for arguments in self.style.others:
            processes.worker(arguments)
        payments = processes.worker(self.style.payments)
        _await(lambda: processes.ready, "the workers did not start")

        show(start("A good order", "good"))
        show(start("The card is declined, so the stock is released", "declined", charge="refuse"))
        show(start("The shipment fails, so the order unwinds", "unshippable", ship="refuse"))
        show(start("The charge lands, but its reply is lost", "lost-reply", charge="lose_reply"))

        run = start("The worker is killed in mid-charge", "killed", charge="hang")
        _await(lambda: "charge" in _calls("killed"), "the charge was never sent")
        processes.kill(payments)
        processes.worker(self.style.payments)
        show(run)

        title = "The refund is refused, so the run parks with the stock still held"
        run = start(title, "stuck-refund", ship="refuse", refund="refuse")
        show(run)
        _await(lambda: "page" in _calls("stuck-refund"), "nobody was paged")
        _heading("An operator fixes the cause and retries that run")
        providers.set_fault("refund", "stuck-refund", None)
        run.retry(reason="the merchant balance is topped up")
        show(run)

    def audit(self) -> bool:
        _heading("The providers' ledger")
        all_right = True
        for order_id, expected in EXPECTED.items():
            state, calls = self.order.get(order_id).status().state, _calls(order_id)
            right = (state, calls) == expected
            verdict = "ok" if right else f"WRONG, expected {expected}"
            click.echo(f"{order_id:<14}{state:<11}{', '.join(calls):<42}{verdict}")
            all_right &= right
        return all_right

    def _start(self, title: str, order_id: str, **faults: providers.Fault) -> Run:
        _heading(title)
        for call, fault in faults.items():
            providers.set_fault(call, order_id, fault)
        return self.order.start(SAMPLE | {"order_id": order_id})

    def _show(self, run: Run) -> None:
        render.show(
            run_view(run.wait(PATIENCE), lambda words: f"sagas -A {self.style.app} {words}")
        )


def _heading(title: str) -> None:
    click.secho(f"\n== {title}\n", bold=True)


def _calls(order_id: str) -> list[str]:
    return [effect.call for effect in providers.effects(order_id)]


def _await(condition: Callable[[], bool], otherwise: str) -> None:
    give_up = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > give_up:
            raise TimeoutError(otherwise)
        time.sleep(0.05)
