"""The admin's page of queues and steps, where operations are paused and resumed."""

from typing import Any

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, path

from sagas.console import activity
from sagas.console.admin_service import AdminService
from sagas.contrib.django.models import may_repair
from sagas.contrib.django.run_page import RunPageAdmin
from sagas.core.errors import InvalidInput, NotFound, Refused
from sagas.store.counters import RECENT_MINUTES


class HealthPageAdmin(RunPageAdmin):
    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.health_view)
        return [path("health/", view, name="sagas_run_health"), *super().get_urls()]

    def changelist_view(
        self, request: HttpRequest, extra_context: dict[str, Any] | None = None
    ) -> HttpResponse:
        banners = _banners(request) if self.has_view_permission(request) else {}
        return super().changelist_view(request, banners | (extra_context or {}))

    def health_view(self, request: HttpRequest) -> HttpResponse:
        changes = request.method == "POST"
        if not self.has_view_permission(request) or (changes and not may_repair(request.user)):
            raise PermissionDenied
        service = AdminService(request.user.get_username())
        if changes:
            try:
                messages.success(request, _pause_or_resume(service, request))
                return HttpResponseRedirect(request.path)
            except (Refused, InvalidInput, NotFound) as error:
                messages.error(request, f"Nothing was changed: {error}")
        overview = service.overview()
        return self._page(
            request,
            "health",
            "Queues, steps and pauses",
            health=overview.health,
            queues=activity.queues(overview),
            steps=activity.steps(service),
            minutes=RECENT_MINUTES,
            typed=request.POST,
            **_banners(request),
        )


def _banners(request: HttpRequest) -> dict[str, Any]:
    return {"paused": activity.paused(AdminService()), "may_repair": may_repair(request.user)}


def _pause_or_resume(service: AdminService, request: HttpRequest) -> str:
    form = request.POST
    if name := form.get("resume"):
        saga, _, operation = name.partition(".")
        service.resume(saga, operation)
        return f"Resumed {name}."
    activity.pause(service, name := form.get("pause", ""), form.get("reason", ""))
    return f"Paused {name}."
