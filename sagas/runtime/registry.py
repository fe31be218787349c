"""This process's sagas, and the engine and framework that they run on."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from celery import Celery

from sagas.core.errors import ConfigurationError, DefinitionError
from sagas.definition.blueprint import Blueprint
from sagas.runtime.engine import Engine
from sagas.runtime.framework import Framework

sagas: dict[str, Blueprint] = {}
_defined_at: dict[str, tuple[Engine | None, str]] = {}
_engine: Engine | None = None
_stand_ins: list[Engine] = []
_framework = Framework()


def new_engine(app: Celery, embedded: Path | None) -> Engine:
    global _engine
    _engine = Engine(app, embedded, sagas, _framework)
    return _engine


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
    return bool(_engine or _stand_ins) and saga in sagas


def framework() -> Framework:
    """The project's own, also in the test kit."""
    return cast(Framework, _engine.framework) if _engine else _framework


@contextmanager
def standing_in(engine: Engine) -> Iterator[None]:
    """For the test kit: application code reaches this engine, whatever is installed."""
    _stand_ins.append(engine)
    try:
        yield
    finally:
        _stand_ins.remove(engine)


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
    sagas[saga.name] = saga
