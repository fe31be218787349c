"""One verb for many runs: which runs, what would happen, and how far it has got.

A filter is read once, for the preview. From then on there are only ids, so a run that comes to
match later is left alone. So is one that the preview showed as refusing.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sagas.api.run import Run
from sagas.console import actions, render
from sagas.console.admin_service import UNFINISHED, AdminService, Verb
from sagas.console.views import Changed
from sagas.core.errors import NotFound
from sagas.core.state import State
from sagas.store.queries import Filter

MAX_RUNS = 10_000  # in one preview, since their ids travel in a form
MAX_TRIED = 300  # by a preview, which someone is waiting for
BATCH = 100  # runs that one request of a page changes, well within any proxy's timeout


class Meaning(NamedTuple):
    done: str
    states: tuple[State, ...]  # that it can apply to
    about: str


VERBS: dict[Verb, Meaning] = {
    "retry": Meaning("retried", (State.MANUAL_INTERVENTION,), "Give a parked run fresh attempts."),
    "cancel": Meaning("cancelled", UNFINISHED, "Unwind a run that has not reached its pivot."),
    "finish": Meaning(
        "finished", UNFINISHED, "Complete a run early, and skip its remaining steps."
    ),
    "wake": Meaning(
        "woken", UNFINISHED, "End a run's wait for a delay, a retry or its next round."
    ),
}


def aimed(verb: Verb, where: Filter) -> Filter:
    """A filter that names no state means the runs that the verb can apply to."""
    return replace(where, states=where.states or VERBS[verb].states)


def summary(verb: Verb, changed: int, total: int, dry_run: bool = False) -> str:
    return f"{changed:,} of {total:,} runs {'would be' if dry_run else 'were'} {VERBS[verb].done}."


@dataclass(frozen=True)
class Preview:
    """Nothing has been changed. `ids` are the runs to repair, newest first, without those
    that refused when they were tried."""

    verb: Verb
    ids: list[str]
    more: bool  # whether further runs match, which are left for another repair
    tried: list[Changed]  # what would happen to the first runs that match

    @property
    def title(self) -> str:
        return f"{self.button}?" if self.ids else f"No run would be {VERBS[self.verb].done}"

    @property
    def button(self) -> str:
        return f"{self.verb.capitalize()} {render.counted(len(self.ids))}"

    @property
    def refused(self) -> list[Changed]:
        return [each for each in self.tried if not each.changed]

    @property
    def accepted(self) -> list[Changed]:
        return [each for each in self.tried if each.changed]

    @property
    def forecast(self) -> str:
        said = [summary(self.verb, len(self.accepted), len(self.tried), dry_run=True)]
        if untried := len(self.ids) - len(self.accepted):
            said.append(
                f"The repair covers {len(self.ids):,} runs, of which {untried:,} had no preview."
            )
        if self.more:
            said.append(f"More runs match; this repair covers the newest {MAX_RUNS:,}.")
        return " ".join(said)


def preview(service: AdminService, verb: Verb, ids: list[str]) -> Preview:
    tried = list(service.repair_each(verb, ids[:MAX_TRIED], "", dry_run=True))
    taken = [each.id for each in tried if each.changed] + ids[MAX_TRIED:MAX_RUNS]
    return Preview(verb, taken, len(ids) > MAX_RUNS, tried)


def preview_matching(service: AdminService, verb: Verb, where: Filter) -> Preview:
    return preview(service, verb, service.ids(aimed(verb, where), MAX_RUNS + 1))


@dataclass(frozen=True)
class Progress:
    """A repair that takes several requests. Each page carries this to the next."""

    verb: Verb
    left: list[str]
    changed: int = 0
    refused: dict[str, str] = field(default_factory=dict)  # why, by run id
    previewed_at: float | None = None

    @classmethod
    def after(cls, found: Preview, service: AdminService) -> "Progress":
        now = service.engine.store.queries.now(service.execute)
        return cls(found.verb, found.ids, 0, _reasons(found.tried), now)

    @property
    def handled(self) -> int:
        return self.changed + len(self.refused)

    @property
    def total(self) -> int:
        return self.handled + len(self.left)

    @property
    def summary(self) -> str:
        so_far = f" Still to come: {len(self.left):,}." if self.left else ""
        return summary(self.verb, self.changed, self.total) + so_far

    def advance(self, service: AdminService, reason: str) -> "Progress":
        batch, left = self.left[:BATCH], self.left[BATCH:]
        due = [id for id in batch if not self._has_repaired(service, id, reason)]
        refused = _reasons(list(service.repair_each(self.verb, due, reason)))
        changed = self.changed + len(batch) - len(refused)
        return replace(self, left=left, changed=changed, refused=self.refused | refused)

    def _has_repaired(self, service: AdminService, run_id: str, reason: str) -> bool:
        """A reload sends the batch again, and by then a retried run may have parked again."""
        if self.previewed_at is not None:
            with suppress(NotFound):
                history = Run(service.engine, run_id).status().history
                return actions.is_noted(service, history, self.previewed_at, self.verb, reason)
        return False

    def refusals(self, service: AdminService) -> list[Changed]:
        return service.named([Changed(id, False, refused=why) for id, why in self.refused.items()])


def _reasons(results: list[Changed]) -> dict[str, str]:
    return {each.id: each.refused for each in results if each.refused is not None}
