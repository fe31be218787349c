"""Which part of a large run is shown: a page each of its steps, its items and its history."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlencode

from sagas.core.errors import InvalidInput

T = TypeVar("T")

ITEMS_PAGE, STEPS_PAGE, HISTORY_PAGE = 20, 50, 50
PARAMETERS = ("items_page", "steps_page", "history_page")


@dataclass(frozen=True)
class Window:
    items_page: int = 1
    steps_page: int = 1
    history_page: int = 1
    whole: bool = False  # one page holds everything
    item_values: bool = False  # which are payloads


@dataclass(frozen=True)
class Paging:
    page: int
    pages: int
    first: int  # counted from 1
    last: int
    total: int

    def __str__(self) -> str:
        return f"{self.first:,} to {self.last:,} of {self.total:,}"


def page_of(
    entries: Sequence[T], page: int, size: int | None, from_the_end: bool = False
) -> tuple[list[T], Paging]:
    """A page past the last is the last, since one number pages every fan-out of a run."""
    total = len(entries)
    size = size or total or 1
    pages = max(1, -(-total // size))
    page = min(page, pages)
    start, end = (page - 1) * size, min(page * size, total)
    if from_the_end:
        start, end = total - end, total - start
    return list(entries[start:end]), Paging(page, pages, start + 1, end, total)


def asked_for(query: Mapping[str, str]) -> Window | None:
    pages: dict[str, Any] = {}
    for name in filter(query.__contains__, PARAMETERS):
        if not re.fullmatch(r"[1-9][0-9]{0,8}", query[name]):
            raise InvalidInput(f"{name} must be a whole number, from 1")
        pages[name] = int(query[name])
    return Window(**pages) if pages else None


def address(query: Mapping[str, str], **changes: object) -> str:
    """The query of this page of a run, or of one that differs in something."""
    kept = {name: query[name] for name in (*PARAMETERS, "payloads") if name in query}
    return f"?{urlencode(kept | changes)}" if kept or changes else ""


def links(paging: Paging, parameter: str, query: Mapping[str, str]) -> list[tuple[str, str]]:
    """The label and the query of each page that this one leads to."""
    labels = ("First", "Previous", "Next", "Last")
    if parameter == "history_page":
        labels = ("Newest", "Newer", "Older", "Oldest")
    pages = (1, paging.page - 1, paging.page + 1, paging.pages)
    return [
        (label, address(query, **{parameter: page}))
        for label, page in zip(labels, pages, strict=True)
        if page != paging.page and 1 <= page <= paging.pages
    ]
