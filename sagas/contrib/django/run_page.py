"""The admin's page of one run, and its repairs."""

import json
from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.middleware.csrf import get_token
from django.template.response import TemplateResponse
from django.urls import URLPattern, path

from sagas.api.run import get
from sagas.console import actions
from sagas.console.admin_service import AdminService
from sagas.console.layout import layout
from sagas.contrib.django.models import may_repair
from sagas.core.errors import InvalidInput, NotFound, Refused


class RunPageAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(_csrf_token)
        return [path("csrf-token/", view, name="sagas_run_csrf_token"), *super().get_urls()]

    def change_view(self, request: HttpRequest, object_id: str, *_: Any, **__: Any) -> HttpResponse:
        repairs = may_repair(request.user)
        if not self.has_view_permission(request) or (request.method == "POST" and not repairs):
            raise PermissionDenied
        service = AdminService(request.user.get_username())
        try:
            run = get(object_id)
        except NotFound as error:
            raise Http404(str(error)) from None
        sent, refusal = request.POST.dict(), ""
        if request.method == "POST":
            try:
                actions.perform(service, run, sent)
            except (Refused, InvalidInput, NotFound) as error:
                refusal = str(error)
            else:
                messages.success(request, f"The run is now {run.status().state}.")
                return HttpResponseRedirect(request.path)
        try:
            shown = layout(
                service,
                run,
                request.GET.dict(),
                may_repair=repairs,
                payloads=repairs and "payloads" in request.GET,
                sent=sent,
                refusal=refusal,
            )
        except InvalidInput as error:
            raise Http404(str(error)) from None
        view = shown.run
        return self._page(
            request,
            "run",
            f"{view.saga} {view.key}",
            shown=shown,
            run=view,
            may_repair=repairs,
            payloads=view.payloads and json.dumps(view.payloads, indent=2, ensure_ascii=False),
        )

    def _page(self, request: HttpRequest, name: str, title: str, **values: Any) -> HttpResponse:
        context = {**self.admin_site.each_context(request), "opts": self.opts, "title": title}
        return TemplateResponse(request, f"admin/sagas/{name}.html", context | values)


def _csrf_token(request: HttpRequest) -> HttpResponse:
    """For `send_forms.html`. Without a session, the admin answers with a redirect instead."""
    return HttpResponse(get_token(request), content_type="text/plain")
