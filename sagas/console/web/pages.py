"""The pages about many runs."""

from datetime import UTC, datetime

from werkzeug.wrappers import Response

from sagas.console import activity, bulk, filters
from sagas.console.admin_service import UNFINISHED, AdminService, Verb
from sagas.console.views import Page
from sagas.console.web import bulk_pages, drawing
from sagas.console.web.rendering import page
from sagas.console.web.request_context import RequestContext
from sagas.console.web.routing import View
from sagas.core.state import State
from sagas.store.counters import RECENT_MINUTES
from sagas.store.queries import Filter

PAGE = 50
CAUSES = 6  # on the overview, which leaves room for the queues on the first screen
_PARKED = Filter(states=(State.MANUAL_INTERVENTION,))


def overview(context: RequestContext) -> Response:
    service = context.service()
    found = service.overview()
    return page(
        context,
        "overview",
        overview=found,
        now=found.now,
        paused=activity.paused(service),
        parked=service.runs(_PARKED, 5),
        causes=service.causes(_PARKED, CAUSES),
        queues=activity.queues(found),
        steps=[each for each in activity.steps(service) if each.attempts],
        minutes=RECENT_MINUTES,
        chart=drawing.throughput(service, found.now),
    )


def causes(context: RequestContext) -> Response:
    return page(context, "causes", causes=context.service().causes(_PARKED), now=datetime.now(UTC))


def runs(context: RequestContext) -> Response:
    service, given = context.service(), context.request.args
    context.check_query((*filters.NAMES, "before"))
    where, errors = filters.read(service, given.getlist, from_form=True)
    found = Page([], None) if errors else service.runs(where, PAGE, given.get("before"))
    return page(
        context,
        "runs",
        422 if errors else 200,
        found=found,
        errors=errors,
        given=given,
        query=context.query(),
        unnarrowed=context.query("cause", "waiting_for"),
        narrowings=filters.narrowings(where),
        fields=filters.FIELDS,
        uses_fields=any(any(given.getlist(each.name)) for each in filters.FIELDS),
        search_help=filters.SEARCH_HELP,
        repairs=_repairs(service, where, found) if context.may_repair and found.runs else {},
        paused=activity.paused(service),
        states=State,
        sagas=sorted({*service.engine.sagas, given.get("saga", "")} - {""}),
        now=datetime.now(UTC),
    )


def _repairs(service: AdminService, where: Filter, found: Page) -> dict[Verb, str]:
    """A button's words for each verb that could apply to some of the listed runs."""
    totals, offered = {where: (found.total, found.total_is_capped)}, {}
    for verb, meaning in bulk.VERBS.items():
        if not set((aimed := bulk.aimed(verb, where)).states) & set(meaning.states):
            continue
        count, capped = totals[aimed] = totals.get(aimed) or service.total(aimed)
        kind = "unfinished" if aimed.states == UNFINISHED else "parked"
        if capped:
            which = "all of these" if aimed == where else f"all the {kind}"
        elif (count, capped) == totals[where]:
            which = f"these {count:,}" if count > 1 else "this run"
        else:
            which = f"the {count:,} {kind}"
        if count:
            offered[verb] = f"{verb.capitalize()} {which}"
    return offered


ROUTES: list[tuple[str, str, View]] = [
    ("GET", "/", overview),
    ("GET", "/causes", causes),
    ("GET", "/runs", runs),
    ("GET", "/runs/", runs),
    *bulk_pages.ROUTES,
]
