"""The Flask extension."""

from collections.abc import Callable

from celery import Celery
from flask import Blueprint, Flask, request, url_for
from werkzeug.wrappers import Response

from sagas.console.cli import hosted
from sagas.console.web.access import Access, Login
from sagas.contrib.flask import lasting
from sagas.contrib.flask.framework import FlaskFramework
from sagas.core.errors import ConfigurationError
from sagas.runtime import registry
from sagas.runtime.celery.installation import install
from sagas.store.autogenerate import hide_our_tables

__all__ = ["Access", "Sagas", "dashboard"]


class Sagas:
    """Runs steps in an app context, and has `start()` join Flask-SQLAlchemy's session."""

    def __init__(self, app: Flask | None = None, celery: Celery | None = None) -> None:
        self._celery = celery
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask, celery: Celery | None = None) -> None:
        """`celery` defaults to `app.extensions["celery"]`, then to the installed app."""
        if celery := celery or self._celery or app.extensions.get("celery"):
            install(celery)
        try:
            engine = registry.installed()
        except ConfigurationError:
            raise ConfigurationError(
                "Sagas needs the Celery app: call init_app(app, celery), or set "
                'app.extensions["celery"] first'
            ) from None
        engine.framework = FlaskFramework(app)
        lasting.watch()
        hide_our_tables()
        app.extensions["sagas"] = self
        app.cli.add_command(hosted())


def dashboard(
    access: Callable[[], Access | None],
    name: str = "sagas",
    *,
    login_url: Callable[[str], str] | None = None,
    log_out: Callable[[], object] | None = None,
) -> Blueprint:
    """The dashboard and the API. `access` says who the current user is, or None for nobody.

    `login_url` is given the address to come back to, and returns that of the app's login.
    `log_out` ends the current user's session; with it, pages have a button for that.
    """
    from sagas.console.web.site import Site

    blueprint, site = Blueprint(name, __name__), Site()
    login = Login(url=login_url, log_out=log_out)

    @blueprint.route("/", methods=["GET", "POST"])
    @blueprint.route("/<path:path>", methods=["GET", "POST"])
    def serve(path: str = "") -> Response:
        base = url_for(".serve").rstrip("/")
        return site.respond(request.environ, base, f"/{path}", access(), login)

    return blueprint
