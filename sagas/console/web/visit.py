"""One request that has been let in."""

from dataclasses import dataclass

from werkzeug.exceptions import Forbidden
from werkzeug.wrappers import Request

from sagas.console import parsing
from sagas.console.desk import Desk
from sagas.console.web.access import Access
from sagas.core.errors import InvalidInput
from sagas.core.state import State
from sagas.definition.names import suggestion
from sagas.store.queries import Filter


@dataclass(frozen=True)
class Visit:
    request: Request
    base: str  # the path at which the site is mounted
    access: Access | None
    csrf: str

    @property
    def may_repair(self) -> bool:
        return bool(self.access and self.access.may_repair)

    def desk(self, name: str = "") -> Desk:
        """A token has no name of its own, so whoever holds it may give one."""
        user = self.access.user if self.access else ""
        return Desk(f"{name} (token)" if name and user == "token" else user)

    def filter(self) -> Filter:
        given = self.request.args
        for state in set(given.getlist("state")) - {"", *State}:
            raise InvalidInput(f"{state[:40]!r} is not a state. {suggestion(state, State)}")
        ages = {
            name: parsing.duration(given[name])
            for name in ("older_than", "newer_than")
            if given.get(name)
        }
        texts = {name: given.get(name, "").strip() or None for name in ("saga", "step", "search")}
        states = tuple(State(each) for each in given.getlist("state") if each)
        return Filter(states=states, key=given.get("key"), **texts, **ages)  # type: ignore[arg-type]

    def wants_payloads(self) -> bool:
        wanted = self.request.args.get("payloads", "").lower() in ("1", "true")
        if wanted and not self.may_repair:
            raise Forbidden("payloads are shown only to those who may repair")
        return wanted
