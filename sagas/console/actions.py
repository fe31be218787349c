"""The repair forms of a run's page, and what they do. The dashboard and the admin share them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import cast, get_args

from sagas.api.run import Run, who
from sagas.api.status import HistoryEntry
from sagas.console import parsing
from sagas.console.admin_service import AdminService, Verb
from sagas.console.forms import Input, value_from
from sagas.console.offers import Offer, inputs_of
from sagas.console.views import RunView
from sagas.core.errors import InvalidInput, Refused
from sagas.definition.calls import clipped

REPEAT_SECONDS = 30  # within which the same form is a double click, and not a second thought
_NOTED_AS = {
    "retry": "retried",
    "cancel": "cancelled",
    "finish": "finished",
    "wake": "woken",
    "resolve": "resolved_",
}


@dataclass(frozen=True)
class Form:
    id: str
    offer: Offer
    hidden: dict[str, str]  # which `perform` reads
    inputs: list[tuple[Input, str]]  # each with what was typed into it
    typed: dict[str, str]  # reason, by, after and new_key
    refusal: str  # if this is the form that has just been refused


@dataclass(frozen=True)
class Forms:
    offered: list[Form]
    # A refusal whose form is no longer offered, and the reason that had been typed into that.
    refusal: str = ""
    reason: str = ""

    def of(self, parked: str | None) -> list[Form]:
        """Those that resolve this operation or, with None, those for the whole run."""
        return [
            each
            for each in self.offered
            if parked == (each.offer.operation if each.offer.verb == "resolve" else None)
        ]


def forms_for(run: RunView, sent: Mapping[str, str], refusal: str = "") -> Forms:
    """What was sent goes back only into the form that it came from, aimed at the same attempt."""
    forms = []
    for offer in run.repairs:
        aim = {"verb": offer.verb, "operation": offer.operation, "outcome": offer.outcome}
        name = "-".join(aim.values())
        if offer.verb == "resolve":
            aim |= {"attempt": str(offer.attempt), "cause": offer.cause}
        is_refused = bool(refusal) and all(sent.get(key, "") == aim[key] for key in aim)
        own = sent if is_refused else {}
        inputs = [(e, "" if e.kind == "secret" else own.get(e.name, "")) for e in offer.inputs]
        typed = {key: own.get(key, "") for key in ("reason", "by", "after", "new_key")}
        hidden = aim | {"seen": str(run.history_paging.total)}
        forms.append(Form(name, offer, hidden, inputs, typed, refusal if is_refused else ""))
    if not refusal or any(each.refusal for each in forms):
        return Forms(forms)
    return Forms(forms, refusal, sent.get("reason", "").strip())


def perform(service: AdminService, run: Run, form: Mapping[str, str]) -> None:
    """The second of two clicks does nothing, and is no error."""
    if _is_repeat(service, run, form):
        return
    try:
        _perform(service, run, form)
    except Refused:
        if not _is_repeat(service, run, form):  # the first click may have committed just now
            raise


def _is_repeat(service: AdminService, run: Run, form: Mapping[str, str]) -> bool:
    """Whether the history has gained this very repair since its page was drawn."""
    verb, seen = form.get("verb", ""), form.get("seen", "")
    if verb not in _NOTED_AS or not (seen.isascii() and seen.isdigit() and len(seen) < 10):
        return False
    outcome = form.get("outcome", "").replace("finish", "done").replace("-", "_")
    reason, operation = form.get("reason", "").strip(), form.get("operation") or None
    status = run.status()
    since = status._basis().now - REPEAT_SECONDS
    return is_noted(service, status.history[int(seen) :], since, verb, reason, operation, outcome)


def is_noted(
    service: AdminService,
    history: Iterable[HistoryEntry],
    since: float,
    verb: str,
    reason: str,
    operation: str | None = None,
    outcome: str = "",
) -> bool:
    """Whether this person has made this repair, with this reason, after that time."""
    own = _NOTED_AS[verb] + outcome, operation, clipped(reason), who(service.by)
    return any(
        (each.event, each.operation, each.detail, each.by) == own and each.at.timestamp() > since
        for each in history
    )


def _perform(service: AdminService, run: Run, form: Mapping[str, str]) -> None:
    verb, operation, outcome, reason, after = (
        form.get(name, "").strip() for name in ("verb", "operation", "outcome", "reason", "after")
    )
    attempt = parsing.attempt(form["attempt"]) if "attempt" in form else None
    cause, value = form.get("cause"), None
    if verb == "resolve":
        # Before any complaint about the form, whose page would come back aimed at a newer attempt.
        service.check_unchanged(run, operation, attempt, cause)
    if verb == "signal" or outcome in ("done", "finish"):
        value = value_from(inputs_of(run.status()._basis(), verb, operation), form)
    if verb == "signal":
        service.signal(run, operation, value)
    elif not reason:
        raise InvalidInput("give a reason; it is kept in the run's history")
    elif verb == "resolve":
        new_key, wait = "new_key" in form, parsing.duration(after) if after else 0
        service.resolve(run, operation, outcome, reason, value, new_key, attempt, cause, wait)
    elif verb in get_args(Verb):
        service.repair(cast(Verb, verb), run, reason)
    else:
        raise InvalidInput("there is no such action")
