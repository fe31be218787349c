"""The dashboard for gunicorn, or any other WSGI server."""

from wsgiref.types import WSGIApplication

from celery import Celery

from sagas.console.web.access import Tokens
from sagas.console.web.server import application
from sagas.core.errors import ConfigurationError
from sagas.runtime import registry

__all__ = ["dashboard"]


def dashboard(app: Celery) -> WSGIApplication:
    """What `sagas dashboard` serves, behind the same tokens, at the server's `SCRIPT_NAME`."""
    app.loader.import_default_modules()
    engine = registry.installed()
    tokens = Tokens(engine.settings.token, engine.settings.read_token)
    if not (tokens.repair or tokens.read):  # one made here would differ in each process
        raise ConfigurationError(
            "nobody could log in to the dashboard; set saga_dashboard_token, or "
            "saga_dashboard_read_token"
        )
    return application(engine, tokens)
