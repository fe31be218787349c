"""The dashboard and the API, for users who have the permission to view or to repair runs."""

from contextlib import suppress
from functools import partial
from io import BytesIO
from typing import Any
from urllib.parse import quote

from django.conf import global_settings, settings
from django.contrib.auth import logout
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import resolve_url
from django.urls import NoReverseMatch, Resolver404, re_path, resolve, reverse
from django.views.decorators.csrf import csrf_exempt

from sagas.console.web.access import Access, Login
from sagas.console.web.site import Site
from sagas.contrib.django.models import may_repair, may_view

_site = Site()


@csrf_exempt  # the site has a check of its own, which lets a bearer token pass
def serve(request: HttpRequest, path: str) -> HttpResponse:
    user = request.user
    access = Access(user.get_username(), may_repair(user)) if may_view(user) else None
    login_page = None if user.is_authenticated else _login_page()
    login = Login(
        url=partial(_leading_back, login_page) if login_page else None,
        log_out=partial(logout, request),
    )
    base = quote(request.path.removesuffix(path).rstrip("/"))
    answer = _site.respond(_environ(request), base, f"/{path}", access, login)
    if answer.status_code == 401 and answer.mimetype == "text/html" and user.is_authenticated:
        raise PermissionDenied
    parts: dict[str, Any] = {
        "content": answer.data,
        "status": answer.status_code,
        "headers": dict(answer.headers),
    }
    if answer.location:  # Django's test client follows only a redirect of its own class
        return HttpResponseRedirect(answer.location, **parts)
    return HttpResponse(**parts)


def _environ(request: HttpRequest) -> dict[str, Any]:
    """The request as WSGI has it: Django has decoded parts of it, and ASGI keeps others apart."""
    environ = {
        **request.META,
        "SCRIPT_NAME": "",
        "PATH_INFO": request.path.encode().decode("latin-1"),
        "CONTENT_LENGTH": str(len(request.body)),
        "wsgi.input": BytesIO(request.body),
        "wsgi.input_terminated": True,
        "wsgi.url_scheme": request.scheme,
    }
    if isinstance(request, ASGIRequest):
        environ["RAW_URI"] = (request.scope.get("raw_path") or b"").decode("latin-1")
        environ["QUERY_STRING"] = environ["QUERY_STRING"].encode().decode("latin-1")
    return environ


def _login_page() -> str | None:
    """LOGIN_URL or, where that leads nowhere, the admin's login."""
    with suppress(NoReverseMatch, Resolver404):
        url = resolve_url(settings.LOGIN_URL)
        # Only Django's default is doubted. A path that the project chose may be its proxy's.
        if url != global_settings.LOGIN_URL or resolve(url).func is not serve:
            return url
    with suppress(NoReverseMatch):
        return reverse("admin:login")
    return None


def _leading_back(login_page: str, address: str) -> str:
    return redirect_to_login(address, login_page).url


serve.login_required = False  # type: ignore[attr-defined]  # it asks for the login itself
app_name = "sagas"
urlpatterns = [re_path(r"^(?P<path>[\s\S]*)$", serve, name="dashboard")]
