"""The dashboard's filters in the admin's list, with the same conditions in SQL."""

import re
from collections.abc import Iterator
from typing import Any

from django.contrib import admin
from django.db import connections
from django.db.models import QuerySet
from django.db.models.expressions import RawSQL
from django.http import HttpRequest

from sagas.console import filters
from sagas.console.admin_service import AdminService
from sagas.contrib.django.models import Run
from sagas.runtime import registry
from sagas.store.dialects import compiled
from sagas.store.queries import Filter

_NAMES = [name for name in filters.NAMES if name not in ("state", "saga")]  # those are Django's
_PARAMETER = re.compile(r"%\((\w+)\)s")


def narrowed(runs: QuerySet[Run], where: Filter) -> QuerySet[Run]:
    query = registry.current().store.queries.matching(where)
    sql, values = compiled(query, connections[runs.db].vendor, "pyformat")
    in_order = [values[name] for name in _PARAMETER.findall(sql)]
    return runs.filter(id__in=RawSQL(_PARAMETER.sub("%s", sql), in_order))


class SagaFilters(admin.ListFilter):
    """Its form is above the list, where an error is seen, so it shows nothing in the sidebar."""

    title = "more"
    template = "admin/sagas/nothing.html"

    def __init__(self, request: HttpRequest, params: dict[str, Any], *rest: Any) -> None:
        super().__init__(request, params, *rest)
        for name in _NAMES:
            params.pop(name, None)
        given = request.GET
        self.where, errors = filters.read(AdminService(), given.getlist, from_form=True)
        self.errors = {name.replace("_", " "): str(error) for name, error in errors.items()}
        self.narrowings = filters.narrowings(self.where)
        self.is_used = any(any(given.getlist(name)) for name in _NAMES)
        self.fields = [
            (field, value)
            for field in filters.FIELDS
            for value in list(filter(None, given.getlist(field.name))) or [""]
        ]
        shown = {"p", *(field.name for field in filters.FIELDS)}  # "p" is the page
        self.kept = [
            (name, each) for name, values in given.lists() if name not in shown for each in values
        ]

    def has_output(self) -> bool:
        return True

    def choices(self, changelist: Any) -> Iterator[Any]:
        return iter(())

    def expected_parameters(self) -> list[str | None]:
        return list(_NAMES)

    def queryset(self, request: HttpRequest, queryset: QuerySet[Run]) -> QuerySet[Run]:
        if self.errors:  # or "select all" would take more than was meant
            return queryset.none()
        return narrowed(queryset, self.where) if self.is_used else queryset
