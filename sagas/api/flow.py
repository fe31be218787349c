from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from pydantic import BaseModel

from sagas.api.connections import awaited, unit_for_start
from sagas.api.run import Run
from sagas.api.saga import Model, Startable, start_accepted
from sagas.core.errors import Conflict, InvalidInput
from sagas.core.events import Emit
from sagas.definition.choreography import Choreography, emission, event_fields
from sagas.definition.durations import Duration
from sagas.definition.handlers import taking
from sagas.definition.inputs import Assembler
from sagas.definition.options import HOUR, HookOptions
from sagas.runtime import registry
from sagas.runtime.replying import short
from sagas.runtime.unit_of_work import UnitOfWork

if TYPE_CHECKING:
    from sagas.api.connections import AsyncJoinable, Joinable


class Flow(Choreography, Startable[Model]):
    """A choreography: services subscribe to events and return events, and no one lists the steps.

    `starts` begins a run, and its `key` fields name it. `completes` ends it; `fails` is emitted
    once it has been rolled back. It parks when nothing has happened for `deadline`.
    """

    def __init__(
        self,
        name: str,
        *,
        starts: type[Model],
        key: str | tuple[str, ...],
        completes: type[BaseModel],
        fails: type[BaseModel],
        deadline: Duration = HOUR,
        publish: Sequence[str] = (),
        labels: Sequence[str] = (),
        fair_by: str | None = None,
    ) -> None:
        super().__init__(name, (starts, completes, fails), key, deadline, publish, labels, fair_by)
        self._define()

    def emit(
        self,
        event: BaseModel,
        *,
        key: object = None,
        id: str = "",
        connection: "Joinable | None" = None,
    ) -> Run:
        """Starts a run with the first event, or adds a later one to the run that has this key.

        It joins a transaction as `start` does. Events of one kind and `id` count once.
        """
        engine = registry.current()
        if isinstance(event, self.input.model):
            accepted = self.accept(event, engine.settings.storage)
            return start_accepted(self, [accepted], unit_for_start(engine, connection, "emit"))[0]
        if not isinstance(event, BaseModel) or type(event).__name__ == self.terms.fails:
            raise InvalidInput(f"emit takes an event other than {self.terms.fails}; see run.cancel")
        fields = event_fields(type(event))
        if key is None and not fields.fields >= set(self.input.key):
            raise InvalidInput(f"{fields.name} has no {', '.join(self.input.key)}, so give key=")
        unit = unit_for_start(engine, connection, "emit")
        own_key = tuple(getattr(event, name, None) for name in self.input.key)
        run = self._get(own_key if key is None else key, unit)
        answer = emission(fields, event, engine.settings.storage)
        unit.apply(run.id, Emit(short(str(id)), answer))
        return Run(engine, run.id, started_on=unit)

    async def emit_async(
        self,
        event: BaseModel,
        *,
        key: object = None,
        id: str = "",
        connection: "AsyncJoinable | None" = None,
    ) -> Run:
        """`emit` without blocking the event loop."""
        return await awaited(
            registry.current(),
            connection,
            lambda on: self.emit(event, key=key, id=id, connection=on),
        )

    def starts(
        self, saga: Startable, *, on: type[BaseModel], **options: Unpack[HookOptions]
    ) -> None:
        """Subscribes a saga, whose input is filled in by name as a handler's arguments are."""

        event = event_fields(on)
        names = saga.input.wanted(event.fields | self.input.fields)
        sources = {name: event if name in event.fields else self.input for name in names}
        applied = {
            name: each.applied(name) for name, each in sources.items() if name in each.fields
        }
        assemble = Assembler(saga.input, applied)

        def start(values: dict[str, Any]) -> None:
            engine = registry.current()
            accepted = saga.accept(assemble(values), engine.settings.storage)
            start_accepted(saga, [accepted], UnitOfWork(engine))

        # A saga's key makes its start safe to repeat.
        once = {"idempotent": True, "settle": 0, "rejects": (Conflict, InvalidInput)}
        self.subscribe(on, **once | options)(taking(names, start, f"start_{saga.name}"))  # type: ignore[arg-type]
