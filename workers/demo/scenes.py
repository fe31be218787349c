"""The orders, what goes wrong for each, and what the ledger must then hold."""

import json
import time
from collections.abc import Callable
from pathlib import Path

import click

from sagas import Run
from sagas.console import render
from workers import providers
from workers.demo.processes import Processes
from workers.order import order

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


def play(processes: Processes) -> None:
    def payments_worker(name: str) -> Callable[[], None]:
        worker = processes.celery("worker", "-c", "1", "-Q", "payments", "-n", name)
        return lambda: processes.kill(worker)

    processes.celery("beat", "--schedule", str(processes.log.with_name("beat")))
    processes.celery("worker", "-c", "2", "-X", "payments", "-n", "shop")
    kill_payments_worker = payments_worker("payments-1")

    _show(_start("A good order", "good"))
    _show(_start("The card is declined, so the stock is released", "declined", charge="refuse"))
    _show(_start("The shipment fails, so the order unwinds", "unshippable", ship="refuse"))
    _show(_start("The charge lands, but its reply is lost", "lost-reply", charge="lose_reply"))

    run = _start("The worker is killed in mid-charge", "killed", charge="hang")
    _await_call("killed", "charge")
    kill_payments_worker()
    payments_worker("payments-2")
    _show(run)

    title = "The refund is refused, so the run parks with the stock still held"
    run = _start(title, "stuck-refund", ship="refuse", refund="refuse")
    _show(run)
    _await_call("stuck-refund", "page")
    _heading("An operator fixes the cause and retries that run")
    providers.set_fault("refund", "stuck-refund", None)
    run.retry(reason="the merchant balance is topped up")
    _show(run)


def audit() -> bool:
    _heading("The providers' ledger")
    all_right = True
    for order_id, expected in EXPECTED.items():
        state, calls = order.get(order_id).status().state, _calls(order_id)
        right = (state, calls) == expected
        verdict = "ok" if right else f"WRONG, expected {expected}"
        click.echo(f"{order_id:<14}{state:<11}{', '.join(calls):<42}{verdict}")
        all_right &= right
    return all_right


def _start(title: str, order_id: str, **faults: providers.Fault) -> Run:
    _heading(title)
    for call, fault in faults.items():
        providers.set_fault(call, order_id, fault)
    return order.start(SAMPLE | {"order_id": order_id})


def _show(run: Run) -> None:
    render.show(run.wait(PATIENCE), lambda words: f"sagas -A workers {words}")


def _heading(title: str) -> None:
    click.secho(f"\n== {title}\n", bold=True)


def _calls(order_id: str) -> list[str]:
    return [effect.call for effect in providers.effects(order_id)]


def _await_call(order_id: str, call: str) -> None:
    give_up = time.monotonic() + PATIENCE
    while call not in _calls(order_id):
        if time.monotonic() > give_up:
            raise TimeoutError(f"the providers never saw {call} for {order_id}")
        time.sleep(0.05)
