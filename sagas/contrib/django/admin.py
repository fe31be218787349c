"""Runs in the Django admin: read-only, with the repairs for those who have that permission."""

from datetime import UTC, datetime
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from sagas.console import render
from sagas.console.admin_service import AdminService, Verb
from sagas.contrib.django import selection
from sagas.contrib.django.connections import saga_alias
from sagas.contrib.django.models import Run, may_repair, may_view
from sagas.contrib.django.run_page import RunPageAdmin
from sagas.core.state import State


@admin.register(Run)
class RunAdmin(RunPageAdmin):
    list_display = ("key", "saga", "state", "at", "error", "started")
    list_filter = ("state", "saga")
    search_fields = ("id__exact", "key__startswith")
    ordering = ("-id",)
    show_full_result_count = False
    actions = ("retry", "cancel")

    def get_queryset(self, request: HttpRequest) -> QuerySet[Run]:
        return Run.objects.using(saga_alias()).filter(state__in=[each.value for each in State])

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return may_view(request.user)

    def has_repair_permission(self, request: HttpRequest) -> bool:
        return may_repair(request.user)

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_change_permission = has_delete_permission = has_add_permission

    def at(self, run: Run) -> str:
        return run.steps.strip(",").replace(",", ", ")

    @admin.display(ordering="id")
    def started(self, run: Run) -> datetime:
        return datetime.fromtimestamp(run.created_at, UTC)

    @admin.action(description="Retry selected runs", permissions=["repair"])
    def retry(self, request: HttpRequest, runs: QuerySet[Run]) -> HttpResponse | None:
        return self._repair("retry", request, runs)

    @admin.action(description="Cancel selected runs", permissions=["repair"])
    def cancel(self, request: HttpRequest, runs: QuerySet[Run]) -> HttpResponse | None:
        return self._repair("cancel", request, runs)

    def _repair(self, verb: Verb, request: HttpRequest, runs: QuerySet[Run]) -> HttpResponse | None:
        form = request.POST
        reason, token = form.get("reason", "").strip(), form.get("counted")
        ids = selection.load(request, token) if token else list(runs.values_list("id", flat=True))
        if ids is None:
            messages.error(request, "Nothing was changed: select the runs again.")
            return None
        # "Select all" is a filter, and what it matches now may be more than anyone was shown.
        if not reason or (not token and form.get("select_across", "0") != "0"):
            return self._confirmation(verb, request, ids)
        results = list(AdminService(request.user.get_username()).repair_each(verb, ids, reason))
        refused = [each for each in results if each.refused]
        messages.info(
            request, f"{len(results) - len(refused):,} of {len(results):,} runs were changed."
        )
        for each in refused[:10]:
            messages.warning(request, f"{each.id}: {each.refused}")
        return None

    def _confirmation(self, verb: Verb, request: HttpRequest, ids: list[str]) -> HttpResponse:
        fields = {
            "action": verb,
            ACTION_CHECKBOX_NAME: request.POST[ACTION_CHECKBOX_NAME],  # Django wants at least one
            "counted": selection.dump(request, ids),
        }
        title = f"{verb.capitalize()} {render.counted(len(ids))}?"
        first = self.get_queryset(request).filter(id__in=ids[:20]).order_by("-id")
        return self._page(request, "confirm", title, runs=first, fields=fields)
