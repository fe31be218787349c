"""One request that has been let in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from werkzeug.exceptions import Forbidden
from werkzeug.wrappers import Request

from sagas.api.listing import states
from sagas.console import parsing
from sagas.console.admin_service import AdminService
from sagas.console.web.access import Access, Login
from sagas.store.queries import Filter

_FILTERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("saga", "step", "search"), str.strip),
    "key": str,  # whose spaces count
    **dict.fromkeys(("older_than", "newer_than"), parsing.duration),
    **dict.fromkeys(("since", "until"), parsing.moment),
}


@dataclass(frozen=True)
class RequestContext:
    request: Request
    base: str  # the path at which the site is mounted
    access: Access | None
    csrf: str
    login: Login

    @property
    def may_repair(self) -> bool:
        return bool(self.access and self.access.may_repair)

    def service(self, name: str = "") -> AdminService:
        """A token has no name of its own, so whoever holds it may give one."""
        user = self.access.user if self.access else ""
        return AdminService(f"{name} (token)" if name and user == "token" else user)

    def filter(self, from_form: bool = False) -> Filter:
        """A form sends the fields that were left empty. From anything else, those are errors."""

        def given(name: str) -> list[str]:
            values = self.request.args.getlist(name)
            kept = (each for each in values if each.strip() or not from_form)
            return [parsing.not_blank(each, name) for each in kept]

        chosen: dict[str, Any] = {
            name: parse(values[0]) for name, parse in _FILTERS.items() if (values := given(name))
        }
        where = Filter(states=states(given("state")) if given("state") else (), **chosen)
        return self.service().with_labels(where, given("label"))

    def wants_payloads(self) -> bool:
        wanted = self.request.args.get("payloads", "").lower() in ("1", "true")
        if wanted and not self.may_repair:
            raise Forbidden("payloads are shown only to those who may repair")
        return wanted
