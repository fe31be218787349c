import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic

from pydantic import BaseModel
from typing_extensions import TypeVar

from sagas.api import pausing
from sagas.api.connections import awaited, unit_for_start
from sagas.api.listing import Listing, filter_for
from sagas.api.run import Run, who
from sagas.core.errors import DefinitionError, InvalidInput, NotFound
from sagas.core.run import DEFAULT_PRIORITY, Progress
from sagas.definition.blueprint import Blueprint
from sagas.definition.durations import Duration
from sagas.definition.inputs import ValidInput
from sagas.definition.orchestration import Orchestration
from sagas.definition.steps import Operation
from sagas.runtime import registry, starting
from sagas.runtime.framework import framework_of
from sagas.runtime.unit_of_work import UnitOfWork

if TYPE_CHECKING:
    from sagas.api.connections import AsyncJoinable, Joinable

Model = TypeVar("Model", bound=BaseModel, default=Any)
Input = BaseModel | Mapping[str, Any]


class Startable(Blueprint, Generic[Model]):
    def _define(self) -> None:
        caller = sys._getframe(2)
        top_level = caller.f_code.co_name == "<module>"
        place = f"{caller.f_code.co_filename}:{caller.f_lineno}" if top_level else None
        registry.define(self, place)

    def start(
        self,
        input: Model | Mapping[str, Any],
        connection: "Joinable | None" = None,
        *,
        priority: int = DEFAULT_PRIORITY,
        again: bool = False,
    ) -> Run:
        """Starts a run, or returns the newest that has this key, if its input is the same.

        `priority` is from 1, which goes first, to 5. With `again`, a key whose newest run has
        failed gets a new one.
        """
        engine = registry.current()
        accepted = self.accept(input, engine.settings.storage)
        unit = unit_for_start(engine, connection, "start")
        return start_accepted(self, [accepted], unit, priority, again)[0]

    async def start_async(
        self,
        input: Model | Mapping[str, Any],
        connection: "AsyncJoinable | None" = None,
        *,
        priority: int = DEFAULT_PRIORITY,
        again: bool = False,
    ) -> Run:
        """`start` without blocking the event loop."""
        start = partial(self.start, input, priority=priority, again=again)
        return await awaited(registry.current(), connection, start)

    def start_many(
        self,
        inputs: Iterable[Model | Mapping[str, Any]],
        connection: "Joinable | None" = None,
        *,
        priority: int = DEFAULT_PRIORITY,
        again: bool = False,
    ) -> list[Run]:
        """`start` for each input, in one transaction: after an error, none has been started."""
        return self._start_many(self._accept_all(inputs), priority, again, connection)

    async def start_many_async(
        self,
        inputs: Iterable[Model | Mapping[str, Any]],
        connection: "AsyncJoinable | None" = None,
        *,
        priority: int = DEFAULT_PRIORITY,
        again: bool = False,
    ) -> list[Run]:
        """`start_many` without blocking the event loop."""
        engine = registry.current()
        accepted = await awaited(engine, None, lambda _: self._accept_all(inputs))  # may take long
        return await awaited(
            engine, connection, partial(self._start_many, accepted, priority, again)
        )

    def runs(self, /, **filters: object) -> Listing:
        """Its runs, newest first, that match every filter.

        A filter is a label, a field of a composite key, `state` (one or several), `key`, `search`,
        `step`, `since` and `until` (times), or `older_than` and `newer_than` (durations).
        """
        return Listing(registry.current(), filter_for(self, filters))

    def get(self, key: object) -> Run:
        """The newest run with this key: a value, or a tuple where the key has several fields."""
        engine = registry.current()
        return self._get(key, framework_of(engine).unit(engine))

    async def get_async(self, key: object) -> Run:
        """`get` without blocking the event loop."""
        return await awaited(registry.current(), None, lambda _: self.get(key))

    def pause(
        self, operation: "str | Operation[..., Any]", reason: str = "", by: str | None = None
    ) -> None:
        """Stops every run from beginning an attempt of this operation, until `resume`."""
        pausing.pause(registry.current(), self.name, self.name_of(operation), reason, who(by))

    def resume(self, operation: "str | Operation[..., Any]") -> None:
        """Lets a paused operation make attempts again."""
        pausing.resume(registry.current(), self.name, self.name_of(operation))

    def _accept_all(self, inputs: Iterable[Model | Mapping[str, Any]]) -> list[ValidInput]:
        if isinstance(inputs, Mapping | BaseModel | str):
            raise InvalidInput("start_many takes a list of inputs; use start for one")
        return starting.accept_all(registry.current(), self, inputs)

    def _start_many(
        self, accepted: Sequence[ValidInput], priority: int, again: bool, connection: object
    ) -> list[Run]:
        unit = unit_for_start(registry.current(), connection, "start_many")
        return start_accepted(self, accepted, unit, priority, again)

    def _get(self, key: object, unit: UnitOfWork) -> Run:
        engine, text = unit.engine, self.input.key_text(key)
        for found in engine.store.reads.find(self.name, [text], unit.execute).values():
            return Run(engine, found.id)
        raise NotFound(f"{self.name} has no run with this key")


class Saga(Orchestration, Startable[Model]):
    """Steps in order, each with a compensation. The `key` fields of the input name a run.

    `publish` names the input fields and results that its lifecycle events hold. Runs
    that share one of their `locks`, such as "account:{source}", go one at a time. A run unwinds
    once its `deadline` has passed. `runs` finds them by the fields in `labels`, and those with
    different values of the field `fair_by` take turns.
    """

    def __init__(
        self,
        name: str,
        *,
        input: type[Model],
        key: str | tuple[str, ...],
        publish: Sequence[str] = (),
        locks: Sequence[str] = (),
        deadline: Duration | None = None,
        labels: Sequence[str] = (),
        fair_by: str | None = None,
    ) -> None:
        super().__init__(name, input, key, publish, locks, deadline, labels, fair_by)
        self._define()


def start_accepted(
    saga: Blueprint,
    inputs: Sequence[ValidInput],
    unit: UnitOfWork,
    priority: int = DEFAULT_PRIORITY,
    again: bool = False,
) -> list[Run]:
    if type(again) is not bool:
        raise InvalidInput(f"again must be True or False, not {type(again).__name__}")
    if isinstance(priority, bool) or not (isinstance(priority, int) and 1 <= priority <= 5):
        raise InvalidInput("priority must be a whole number from 1, which goes first, to 5")
    if unit.engine.sagas[saga.name] is not saga:
        raise DefinitionError(f"a later saga has taken the name {saga.name!r}; rename one")
    started = starting.start(saga, inputs, unit, Progress(priority=int(priority)), again)
    return [Run(unit.engine, each.run_id, each.created, unit) for each in started]
