"""One request that has been let in."""

from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlencode

from werkzeug.exceptions import Forbidden
from werkzeug.wrappers import Request

from sagas.console import filters
from sagas.console.admin_service import AdminService
from sagas.console.web.access import Access, Login
from sagas.core.errors import InvalidInput
from sagas.store.queries import Filter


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

    def check_query(self, known: Sequence[str]) -> None:
        """A misspelt filter that was ignored would match every run."""
        for name in self.request.args:
            if name not in known:
                takes = ", ".join(sorted(known)) or "none"
                raise InvalidInput(f"{name[:40]!r} is not a parameter here; this takes {takes}")

    def filter(self, from_form: bool = False) -> Filter:
        if from_form:  # an endpoint of the API has checked its own query
            self.check_query(filters.NAMES)
        where, errors = filters.read(self.service(), self.request.args.getlist, from_form)
        for error in errors.values():
            raise error
        return where

    def query(self, *without: str) -> str:
        """This request's filters, for a link that keeps them.

        A misspelt one is kept too, so that the repair to which a list links is refused.
        """
        given, dropped = self.request.args.items(multi=True), ("before", *without)
        return urlencode([(name, value) for name, value in given if value and name not in dropped])

    def check_may_repair(self) -> None:
        if not self.may_repair:
            raise Forbidden("you may read, but not change anything")

    def wants_payloads(self) -> bool:
        wanted = self.request.args.get("payloads", "").lower() in ("1", "true")
        if wanted and not self.may_repair:
            raise Forbidden("payloads are shown only to those who may repair")
        return wanted
