"""Ties this process's sagas to one Celery app."""

from pathlib import Path
from typing import Any

from celery import Celery, signals
from celery.utils.text import str_to_list

from sagas.core.errors import ConfigurationError
from sagas.runtime import coordinator, folder, registry
from sagas.runtime.broker_connections import notice_silence
from sagas.runtime.celery import internals, service, tasks
from sagas.runtime.celery.failover import FailoverBootstep
from sagas.runtime.engine import Engine
from sagas.runtime.logs import fatal
from sagas.runtime.relay import Relay
from sagas.runtime.settings import check_broker_client, read_services

_worker_options: dict[str, Any] = {}


def install(app: Celery, *, embedded: str | Path | None = None) -> None:
    """Runs this process's sagas on `app`.

    With `embedded`, a folder holds a SQLite database and a broker, where the config names none.
    """
    if not isinstance(app, Celery):
        raise ConfigurationError(f"install takes a Celery app, not {app!r}")
    if registry.installed_app() is app:
        return
    engine = registry.new_engine(app, Path(embedded).absolute() if embedded else None)
    engine.listener = Relay(engine)

    def default_broker(source: Any, **_: Any) -> None:
        if engine.embedded and not source.broker_url:
            source.broker_url = folder.url_for(engine.embedded / "broker")

    app.on_after_configure.connect(default_broker, weak=False)
    app.on_after_finalize.connect(lambda **_: tasks.register(engine), weak=False)
    if app.configured:
        default_broker(app.conf)
    if app.finalized:
        tasks.register(engine)


def _engine_of(app: Celery) -> Engine | None:
    only_participants = service.served and not registry.sagas  # then there is no saga database
    is_ours = registry.installed_app() is app and not only_participants
    return registry.installed() if is_ours else None


def _read_saga_queues(engine: Engine, options: dict[str, Any]) -> None:
    """A worker without -Q reads every queue whose handlers it has, less those of -X."""
    queues, excluded = engine.app.amqp.queues, str_to_list(options.get("exclude_queues")) or ()
    for saga in list(registry.sagas.values()):
        for policy in engine.plan(saga).plan.policies.values():
            if policy.remote in ("", *service.served):
                engine.declare(policy.queue)
                if not options.get("queues") and policy.queue not in excluded:
                    queues.select_add(queues[policy.queue])


def _before_the_transport_loads(sender: Celery, **_: Any) -> None:
    """A worker and beat both load it before their own start-up signals."""
    if registry.installed_app() is sender:
        with fatal():
            check_broker_client(sender)


def _before_includes(instance: Any, options: dict[str, Any], **_: Any) -> None:
    """The modules of -I are not imported yet, so no plan can be made."""
    _worker_options.update(options)
    if engine := _engine_of(instance.app):
        # Or -Q would be refused where Celery creates no missing queues.
        for saga in registry.sagas.values():
            for placed in saga.operations.values():
                if (policy := placed.operation.policy).queue and not policy.remote:
                    engine.declare(policy.queue)


def _join_worker(sender: Any, **_: Any) -> None:
    from sagas.runtime.celery.service_worker import ServiceBootstep
    from sagas.runtime.celery.worker import WorkerBootstep

    if engine := _engine_of(sender.app):
        with fatal():
            _read_saga_queues(engine, _worker_options)
        tasks.register(engine)
        sender.app.steps["worker"].add(
            type("Sagas", (WorkerBootstep,), {"engine": engine, "name": "sagas"})
        )
    elif service.served:
        with fatal():
            read_services(sender.app)
    if service.served:
        sender.app.steps["worker"].add(ServiceBootstep)
    if engine or service.served:
        with fatal():
            _refuse_async_under_gevent(sender, engine)
        notice_silence(sender.app)
        sender.app.steps["consumer"].update([internals.Workarounds, FailoverBootstep])


def _refuse_async_under_gevent(worker: Any, engine: Engine | None) -> None:
    """Its greenlets would all take one's event loop for their own, and its threads are not real."""
    if not internals.is_green(worker.pool_cls):
        return
    names = [name for name, each in service.served.items() if each.participant.handler.is_async]
    for name, info in engine.all_tasks().items() if engine else ():
        is_read = info.policy.queue in worker.app.amqp.queues.consume_from
        if is_read and info.is_async and not info.policy.remote:
            names.append(name)
    if names:
        raise ConfigurationError(
            f"a gevent or eventlet pool cannot run the async handler {names[0]}; give such steps "
            "a queue that a prefork, threads or solo worker reads"
        )


def _schedule_coordinator(sender: Any, **_: Any) -> None:
    """Added here because an app's `beat_schedule` may be assigned, and so replaced, at any time."""
    if engine := _engine_of(sender.app):
        with fatal():
            interval = engine.settings.sweep_interval
        notice_silence(sender.app)
        if any("django_celery_beat" in each.__module__ for each in type(sender.scheduler).__mro__):
            interval = max(1, round(interval))  # it stores whole seconds
        entry = {"task": coordinator.TASK, "schedule": interval}
        sender.scheduler.update_from_dict({coordinator.TASK: entry})


signals.import_modules.connect(_before_the_transport_loads)
signals.celeryd_init.connect(_before_includes)
signals.worker_init.connect(_join_worker)
signals.beat_init.connect(_schedule_coordinator)
