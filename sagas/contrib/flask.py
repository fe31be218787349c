"""The Flask extension."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from celery import Celery, signals
from flask import Blueprint, Flask, current_app, has_app_context, request, url_for
from werkzeug.wrappers import Response

from sagas.console.cli import hosted
from sagas.console.web.access import Access
from sagas.core.errors import ConfigurationError
from sagas.runtime import installation, joining
from sagas.runtime.engine import Engine
from sagas.runtime.framework import Atomic, Framework, in_session
from sagas.runtime.links import Link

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
            installation.install(celery)
        try:
            engine = installation.installed()
        except ConfigurationError:
            raise ConfigurationError(
                "Sagas needs the Celery app: call init_app(app, celery), or set "
                'app.extensions["celery"] first'
            ) from None
        engine.framework = _Flask(app)
        app.extensions["sagas"] = self
        app.cli.add_command(hosted())


class _Flask(Framework):
    def __init__(self, app: Flask) -> None:
        self._app = app
        self._url: str | None = None
        signals.worker_process_init.connect(self._drop_inherited_connections)

    @property
    def _db(self) -> Any:
        return self._app.extensions.get("sqlalchemy")

    def database_url(self, configured: str | None) -> str | None:
        if not configured and not self._url and self._db:
            with self._app.app_context():
                self._url = self._db.engine.url.render_as_string(hide_password=False)
        return configured or self._url

    def command(self, engine: Engine, words: str) -> str:
        return f"flask sagas {words}"

    def link_for_start(self, engine: Engine) -> Link:
        db = current_app.extensions.get("sqlalchemy") if has_app_context() else None
        return joining.join(engine, db.session) if db else Link(engine)

    @contextmanager
    def around_handler(self) -> Iterator[None]:
        with self._app.app_context():
            for engine in self._db.engines.values() if self._db else ():
                # Or a database restart would surface in the handler, and make its outcome unknown.
                engine.pool._pre_ping = True
            yield

    @contextmanager
    def atomic(self, engine: Engine) -> Iterator[Atomic]:
        """The transaction is `db.session`'s, so that models commit with the run."""
        if not self._db:
            with super().atomic(engine) as atomic:
                yield atomic
            return
        session = self._db.session()
        with in_session(session) as atomic:
            link = joining.join(engine, session)
            if not link.in_transaction:
                raise ConfigurationError("an atomic operation cannot use an AUTOCOMMIT session")
            with link.writing(several=True):
                yield atomic

    def own_transaction(self) -> AbstractContextManager[Atomic] | None:
        return in_session(self._db.session()) if self._db else None

    def _drop_inherited_connections(self, **_: Any) -> None:
        if self._db:
            with self._app.app_context():
                for engine in self._db.engines.values():
                    engine.dispose(close=False)


def dashboard(access: Callable[[], Access | None], name: str = "sagas") -> Blueprint:
    """The dashboard and the API. `access` says who the current user is, or None for nobody."""
    from sagas.console.web.site import Site

    blueprint, site = Blueprint(name, __name__), Site()

    @blueprint.route("/", methods=["GET", "POST"])
    @blueprint.route("/<path:path>", methods=["GET", "POST"])
    def serve(path: str = "") -> Response:
        base = url_for(".serve").rstrip("/")
        return site.respond(request.environ, base, f"/{path}", access())

    return blueprint
