"""The repairs that a page offers for a run, and what its forms do. The Django admin shares them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast, get_args

from sagas.api.run import Run
from sagas.console import parsing
from sagas.console.admin_service import AdminService, Verb
from sagas.console.views import RunView
from sagas.core.errors import InvalidInput

_RESOLVE = {
    "done": (
        "Mark as done",
        "The run will go on as if {0} had succeeded. Check with its provider first.",
    ),
    "not-done": (
        "Mark as not done",
        "{0} will be sent again. If it did take effect, that may happen twice.",
    ),
    "again": (
        "Mark as ended, for this round",
        "The next round of {0} will begin now, under a new key.",
    ),
    "rejected": (
        "Mark as rejected",
        "{0} will be given up. If it did take effect, that will not be undone.",
    ),
}


@dataclass(frozen=True)
class Action:
    label: str
    warning: str
    verb: str
    operation: str = ""
    outcome: str = ""
    takes_json: bool = False
    attempt: int | None = None
    cause: str = ""

    @property
    def fields(self) -> dict[str, str]:
        """The hidden fields of its form, which `perform` reads."""
        fields = {"verb": self.verb, "operation": self.operation, "outcome": self.outcome}
        seen = {"attempt": str(self.attempt), "cause": self.cause}
        return {**fields, **(seen if self.verb == "resolve" else {})}


def offered(run: RunView) -> list[Action]:
    actions = []
    for parked in run.parked:
        for way in parked.ways_out:
            if way.outcome:
                label, warning = _RESOLVE[way.outcome]
                label = label.replace("Mark", f"Mark {parked.operation}")
                label += f" (attempt {parked.attempt})" if parked.attempt else ""
                warning = warning.format(parked.operation)
                details = (way.outcome, way.takes_result, parked.attempt, parked.cause)
                actions.append(Action(label, warning, "resolve", parked.operation, *details))
    verbs = [way.verb for each in run.parked for way in each.ways_out]
    if "retry" in verbs or any(hook.state == "failed" for hook in run.hooks):
        retry = Action(
            "Retry", "The run gets fresh attempts. Nothing is repeated on a guess.", "retry"
        )
        actions.insert(0 if verbs[:1] == ["retry"] else len(actions), retry)
    for name in run.awaits:
        actions.append(
            Action(
                f"Send {name}",
                "The run will go on with this value.",
                "signal",
                name,
                takes_json=True,
            )
        )
    if run.can_cancel:
        actions.append(Action("Cancel run", "Every step that is done will be undone.", "cancel"))
    return actions


def perform(service: AdminService, run: Run, form: Mapping[str, str]) -> None:
    verb, operation, reason = (
        form.get(name, "").strip() for name in ("verb", "operation", "reason")
    )
    attempt = parsing.attempt(form["attempt"]) if "attempt" in form else None
    cause = form.get("cause")
    if verb == "resolve":
        # Before any complaint about the form, whose page would come back aimed at a newer attempt.
        service.check_unchanged(run, operation, attempt, cause)
    value = parsing.json_value(form.get("value", "").strip() or "null", "the value")
    if verb == "signal":
        service.signal(run, operation, value)
    elif not reason:
        raise InvalidInput("give a reason; it is kept in the run's history")
    elif verb == "resolve":
        outcome, new_key = form.get("outcome", ""), "new_key" in form
        service.resolve(run, operation, outcome, reason, value, new_key, attempt, cause)
    elif verb in get_args(Verb):
        service.repair(cast(Verb, verb), run, reason)
    else:
        raise InvalidInput("there is no such action")
