"""Ties this process's sagas to one Celery app."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from celery import Celery, signals
from celery.utils.text import str_to_list

from sagas.core.errors import ConfigurationError, DefinitionError
from sagas.definition.blueprint import Blueprint
from sagas.runtime import coordinator, folder, tasks
from sagas.runtime.engine import Engine
from sagas.runtime.framework import Framework
from sagas.runtime.logs import fatal
from sagas.runtime.remote import service
from sagas.runtime.settings import read_services

_sagas: dict[str, Blueprint] = {}
_defined_at: dict[str, tuple[Engine | None, str]] = {}
_engine: Engine | None = None
_stand_ins: list[Engine] = []
_framework = Framework()
_worker_options: dict[str, Any] = {}


def install(app: Celery, *, embedded: str | Path | None = None) -> None:
    """Runs this process's sagas on `app`.

    With `embedded`, a folder holds a SQLite database and a broker, where the config names none.
    """
    global _engine
    if not isinstance(app, Celery):
        raise ConfigurationError(f"install takes a Celery app, not {app!r}")
    if _engine and _engine.app is app:
        return
    engine = _engine = Engine(
        app, Path(embedded).absolute() if embedded else None, _sagas, _framework
    )

    def default_broker(source: Any, **_: Any) -> None:
        if engine.embedded and not source.broker_url:
            source.broker_url = folder.url_for(engine.embedded / "broker")

    app.on_after_configure.connect(default_broker, weak=False)
    app.on_after_finalize.connect(lambda **_: tasks.register(engine), weak=False)
    if app.configured:
        default_broker(app.conf)
    if app.finalized:
        tasks.register(engine)


def use_framework(framework: Framework) -> bool:
    """For whichever app is installed, now or later. Returns whether one is by now."""
    global _framework
    _framework = framework
    if _engine:
        _engine.framework = framework
    return _engine is not None


def installed_app() -> Celery | None:
    return _engine and _engine.app


def defines(saga: str) -> bool:
    return bool(_engine or _stand_ins) and saga in _sagas


def framework() -> Framework:
    return _engine.framework if _engine else _framework


@contextmanager
def standing_in(engine: Engine) -> Iterator[None]:
    """For the test kit: application code reaches this engine, whatever is installed."""
    _stand_ins.append(engine)
    try:
        yield
    finally:
        _stand_ins.remove(engine)


def defined() -> dict[str, Blueprint]:
    return _sagas


def current() -> Engine:
    return _stand_ins[-1] if _stand_ins else installed()


def installed() -> Engine:
    if _engine is None:
        raise ConfigurationError("no Celery app is installed; call sagas.install(app) first")
    return _engine


def define(saga: Blueprint, place: str | None) -> None:
    """`place` is the line of a definition at module level. Reloading it replaces the saga."""
    if place:
        engine, earlier = _defined_at.get(saga.name, (None, place))
        if earlier != place and engine is _engine:
            raise DefinitionError(f"a saga named {saga.name!r} is already defined at {earlier}")
        _defined_at[saga.name] = (_engine, place)
    _sagas[saga.name] = saga


def _engine_of(app: Celery) -> Engine | None:
    only_participants = service.served and not _sagas  # then there is no saga database
    return _engine if _engine and _engine.app is app and not only_participants else None


def _read_saga_queues(engine: Engine, options: dict[str, Any]) -> None:
    """A worker without -Q reads every queue whose handlers it has, less those of -X."""
    queues, excluded = engine.app.amqp.queues, str_to_list(options.get("exclude_queues")) or ()
    for saga in list(_sagas.values()):
        for policy in engine.plan(saga).plan.policies.values():
            if policy.remote in ("", *service.served):
                engine.declare(policy.queue)
                if not options.get("queues") and policy.queue not in excluded:
                    queues.select_add(queues[policy.queue])


def _before_includes(instance: Any, options: dict[str, Any], **_: Any) -> None:
    """The modules of -I are not imported yet, so no plan can be made."""
    _worker_options.update(options)
    if engine := _engine_of(instance.app):
        for saga in _sagas.values():  # or -Q would be refused where Celery creates no queues
            for placed in saga.operations.values():
                if (policy := placed.operation.policy).queue and not policy.remote:
                    engine.declare(policy.queue)


def _join_worker(sender: Any, **_: Any) -> None:
    from sagas.runtime.workarounds import Workarounds
    from sagas.runtime.worker import Watch

    if engine := _engine_of(sender.app):
        with fatal():
            _read_saga_queues(engine, _worker_options)
        tasks.register(engine)
        sender.app.steps["worker"].add(type("Sagas", (Watch,), {"engine": engine, "name": "sagas"}))
    elif service.served:
        with fatal():
            read_services(sender.app)
    if engine or service.served:
        sender.app.steps["consumer"].add(Workarounds)


def _schedule_coordinator(sender: Any, **_: Any) -> None:
    """Added here because an app's `beat_schedule` may be assigned, and so replaced, at any time."""
    if engine := _engine_of(sender.app):
        with fatal():
            interval = engine.settings.sweep_interval
        if any("django_celery_beat" in each.__module__ for each in type(sender.scheduler).__mro__):
            interval = max(1, round(interval))  # it stores whole seconds
        entry = {"task": coordinator.TASK, "schedule": interval}
        sender.scheduler.update_from_dict({coordinator.TASK: entry})


signals.celeryd_init.connect(_before_includes)
signals.worker_init.connect(_join_worker)
signals.beat_init.connect(_schedule_coordinator)
