"""Reads the filters in an address, for the API, the dashboard and the Django admin."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from sagas.api.listing import states
from sagas.console import parsing
from sagas.console.admin_service import AdminService
from sagas.core.errors import InvalidInput, NotFound
from sagas.store.queries import Filter

_PARSERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("saga", "step", "search", "waiting_for"), str.strip),
    **dict.fromkeys(("older_than", "newer_than"), parsing.duration),
    **dict.fromkeys(("since", "until"), parsing.moment),
    "cause": parsing.cause,
}
NAMES = ("state", "key", *_PARSERS, "label")
SEARCH_HELP = (
    "Search finds a whole run id, or the beginning of a key or of any field of a composite key. "
    "Case matters."
)


class Field(NamedTuple):
    """A filter that a form offers as a line of text."""

    name: str
    title: str
    example: str = ""


FIELDS = (
    Field("step", "At step"),
    Field("key", "Whole key"),
    Field("label", "Label", "name=value"),
    Field("older_than", "Older than", "15 min, 2h, 3d"),
    Field("newer_than", "Newer than", "15 min, 2h, 3d"),
    Field("since", "Started since (UTC)", "2030-12-31 23:59"),
    Field("until", "Started before (UTC)", "2030-12-31"),
)


def read(
    service: AdminService, values_of: Callable[[str], list[str]], from_form: bool
) -> tuple[Filter, dict[str, InvalidInput | NotFound]]:
    """With what is wrong, by field. The filter must not be used unless nothing is.

    A form sends the fields that were left empty. From anything else, those are errors.
    """
    where, errors = Filter(), {}
    for name in NAMES:
        if values := [each for each in values_of(name) if each.strip() or not from_form]:
            try:
                where = _add(service, where, name, [parsing.not_blank(v, name) for v in values])
            except (InvalidInput, NotFound) as error:
                errors[name] = error
    return where, errors


def narrowings(where: Filter) -> list[str]:
    """In words, the filters that come from a link and have no field."""
    said = []
    if where.cause:
        at = f"at {', '.join(where.cause.steps)} " if where.cause.steps else ""
        error = f"whose cause is “{where.cause.error}”" if where.cause.error else "with no error"
        said.append(f"Only runs {at}{error}.")
    if where.waiting_for:
        said.append(f"Only runs that wait for {where.waiting_for.removeprefix('sagas.')}.")
    return said


def _add(service: AdminService, where: Filter, name: str, values: list[str]) -> Filter:
    if name == "label":
        return service.with_labels(where, values)
    if name == "state":
        return replace(where, states=states(values))
    if len(set(values)) > 1:  # to drop one would choose other runs than were asked for
        raise InvalidInput(f"give {name} only once")
    if name == "key":
        return replace(where, typed_key=values[0])  # whose spaces count
    chosen: dict[str, Any] = {name: _PARSERS[name](values[0])}
    return replace(where, **chosen)
