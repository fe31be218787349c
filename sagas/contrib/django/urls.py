"""The dashboard and the API, for users who have the permission to view or to repair runs."""

from io import BytesIO

from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.urls import re_path
from django.views.decorators.csrf import csrf_exempt

from sagas.console.web.access import Access
from sagas.console.web.site import Site
from sagas.contrib.django.models import may_repair, may_view

_site = Site()


@csrf_exempt  # the site has a check of its own, which lets a bearer token pass
def serve(request: HttpRequest, path: str) -> HttpResponse:
    user = request.user
    access = Access(user.get_username(), may_repair(user)) if may_view(user) else None
    environ = {
        **request.META,
        "wsgi.input": BytesIO(request.body),
        "wsgi.url_scheme": request.scheme,
    }
    answer = _site.respond(environ, request.path.removesuffix(path).rstrip("/"), f"/{path}", access)
    if answer.status_code == 401 and answer.mimetype == "text/html":
        if user.is_authenticated:
            raise PermissionDenied
        return redirect_to_login(request.get_full_path())
    return HttpResponse(answer.get_data(), status=answer.status_code, headers=dict(answer.headers))


serve.login_required = False  # type: ignore[attr-defined]  # it asks for the login itself
app_name = "sagas"
urlpatterns = [re_path(r"^(?P<path>.*)$", serve, name="dashboard")]
