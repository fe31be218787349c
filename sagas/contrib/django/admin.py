"""Runs in the Django admin: read-only, with the repairs for those who have that permission."""

from datetime import UTC, datetime
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html
from django.utils.text import Truncator

from sagas.console import bulk, filters, render
from sagas.console.admin_service import AdminService, Verb
from sagas.contrib.django import selection
from sagas.contrib.django.connections import saga_alias
from sagas.contrib.django.health_page import HealthPageAdmin
from sagas.contrib.django.list_filters import SagaFilters, narrowed
from sagas.contrib.django.models import Run, may_repair, may_view
from sagas.core.state import State
from sagas.store.queries import Filter

MAX_KEY = 60  # characters in the list


def _action(verb: Verb) -> Any:
    def act(self: "RunAdmin", request: HttpRequest, runs: QuerySet[Run]) -> HttpResponse | None:
        return self._repair(verb, request, runs)

    description = f"{verb.capitalize()} selected runs"
    return admin.action(description=description, permissions=["repair"])(act)


@admin.register(Run)
class RunAdmin(HealthPageAdmin):
    list_display = ("business_key", "saga", "state", "at", "error", "started")
    list_filter = ("state", "saga", SagaFilters)
    search_fields = ("key",)  # which only makes the box appear; see `get_search_results`
    search_help_text = filters.SEARCH_HELP
    change_list_template = "admin/sagas/runs.html"
    ordering = ("-id",)
    show_full_result_count = False
    actions = tuple(bulk.VERBS)
    retry, cancel = _action("retry"), _action("cancel")
    finish, wake = _action("finish"), _action("wake")

    def get_queryset(self, request: HttpRequest) -> QuerySet[Run]:
        return Run.objects.using(saga_alias()).filter(state__in=[each.value for each in State])

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Run], search_term: str
    ) -> tuple[QuerySet[Run], bool]:
        """Django's own would split the text at its spaces, and ignore case on SQLite."""
        text = search_term.strip()
        return narrowed(queryset, Filter(search=text)) if text else queryset, False

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return may_view(request.user)

    def has_repair_permission(self, request: HttpRequest) -> bool:
        return may_repair(request.user)

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_change_permission = has_delete_permission = has_add_permission

    @admin.display(description="key", ordering="key")
    def business_key(self, run: Run) -> str:
        shown = Truncator(run.key).chars(MAX_KEY)
        return format_html('<span class="sagas-key" title="{}">{}</span>', run.key, shown)

    def at(self, run: Run) -> str:
        return run.steps.strip(",").replace(",", ", ")

    @admin.display(ordering="id")
    def started(self, run: Run) -> str:
        return f"{render.moment(datetime.fromtimestamp(run.created_at, UTC))} UTC"

    def _repair(self, verb: Verb, request: HttpRequest, runs: QuerySet[Run]) -> HttpResponse | None:
        form, service = request.POST, AdminService(request.user.get_username())
        reason, token = form.get("reason", "").strip(), form.get("counted")
        if not token:
            ids = list(runs.order_by("-id").values_list("id", flat=True)[: bulk.MAX_RUNS + 1])
            # "Select all" is a filter, and what it matches now may be more than anyone was shown.
            if not reason or form.get("select_across", "0") != "0":
                return self._preview(request, service, verb, ids)
        progress = selection.load(request, token) if token else bulk.Progress(verb, ids)
        if progress is None or progress.verb != verb:
            messages.error(request, "Nothing was changed: select the runs again.")
            return None
        if not reason:
            return self._preview(request, service, verb, progress.left)
        progress = progress.advance(service, reason)
        if not (progress.left or progress.refused):
            messages.success(request, progress.summary)
            return None
        return self._page(
            request,
            "repairing",
            f"{verb.capitalize()}: {'in progress' if progress.left else 'done'}",
            progress=progress,
            refused=progress.refusals(service),
            fields=_carried(request, progress) | {"reason": reason} if progress.left else {},
        )

    def _preview(
        self, request: HttpRequest, service: AdminService, verb: Verb, ids: list[str]
    ) -> HttpResponse:
        found, about = bulk.preview(service, verb, ids), bulk.VERBS[verb].about
        fields = _carried(request, bulk.Progress.after(found, service))
        return self._page(request, "confirm", found.title, found=found, about=about, fields=fields)


def _carried(request: HttpRequest, progress: bulk.Progress) -> dict[str, Any]:
    return {
        "action": progress.verb,
        ACTION_CHECKBOX_NAME: request.POST[ACTION_CHECKBOX_NAME],  # Django wants at least one
        "counted": selection.dump(request, progress),
    }
