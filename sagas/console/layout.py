"""What the page of a run holds, in the dashboard and in the admin."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from sagas.api.run import Run
from sagas.console import actions, paging
from sagas.console.actions import Form, Forms
from sagas.console.admin_service import AdminService
from sagas.console.explain import Explanation
from sagas.console.listings import Listing
from sagas.console.paging import Paging, Window
from sagas.console.views import RunView

OPEN_CAUSES = 3  # a page folds the other causes of parking away


@dataclass(frozen=True)
class Pager:
    anchor: str
    text: str  # empty if there is only one page
    links: list[tuple[str, str]]  # each label, with its address


@dataclass(frozen=True)
class Cause:
    parked: Explanation
    forms: list[Form]


@dataclass(frozen=True)
class Layout:
    run: RunView
    forms: Forms
    causes: list[Cause]
    folded_causes: list[Cause]
    run_forms: list[Form]
    tables: list[tuple[str, Listing, Pager]]  # each with its title
    history: Pager
    query: str  # of this page
    payloads_query: str


def layout(
    service: AdminService,
    run: Run,
    query: Mapping[str, str],
    *,
    may_repair: bool,
    payloads: bool,
    sent: Mapping[str, str],
    refusal: str,
) -> Layout:
    """`sent` is the form that met with `refusal`."""
    window = replace(paging.asked_for(query) or Window(), item_values=may_repair)
    view = service.view(run, payloads, window)
    forms = actions.forms_for(view, sent, refusal) if may_repair else Forms([])

    def pager(anchor: str, shown: Paging, parameter: str, of: str = "") -> Pager:
        links = [(label, f"{to}#{anchor}") for label, to in paging.links(shown, parameter, query)]
        return Pager(anchor, f"{shown}{of}" if links else "", links)

    causes = [Cause(each, forms.of(each.operation)) for each in view.parked]
    causes.sort(key=lambda cause: not any(each.refusal for each in cause.forms))  # never folded
    steps = view.operations
    tables = [("Operations", steps, pager("operations", steps.paging, "steps_page"))]
    for each in view.fan_outs:
        begun = " that have begun" if each.paging.total < sum(each.counts.values()) else ""
        items = pager(f"items-{each.step}", each.paging, "items_page", begun)
        tables.append((f"Items of {each.step}", each, items))
    return Layout(
        view,
        forms,
        causes[:OPEN_CAUSES],
        causes[OPEN_CAUSES:],
        forms.of(None),
        tables if steps.rows else [],
        pager("history", view.history_paging, "history_page"),
        paging.address(query),
        paging.address(query, payloads=1),
    )
