"""Finds in a run what a handler names: as values for a call, or as JSON for a command."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from pydantic_core import from_json, to_json

from sagas.core import keys
from sagas.core.cached import cached_property
from sagas.core.errors import InvalidInput, Refused
from sagas.core.fanout import stored_result
from sagas.core.items import whole
from sagas.core.plan import (
    COMPENSATE,
    HOOK,
    Plan,
    action_of,
    handler_of,
    is_hook,
    item_of,
    names_of,
    step_of,
)
from sagas.core.run import RunState
from sagas.core.state import Attempt, Claim, Failure, Operation, Phase, State
from sagas.definition import data as untyped
from sagas.definition.blueprint import Blueprint
from sagas.definition.choreography import REASON
from sagas.definition.context import Context, Event
from sagas.definition.equality import PLAIN
from sagas.definition.fields import Fields
from sagas.definition.handlers import Handler
from sagas.definition.marks import only_item, unwrapped
from sagas.definition.preparing import listed
from sagas.definition.secrets import Keyring

SHORT_LIST = 16
KEPT_LISTS = 16
_UNLESS_TAKEN = ("failure", "data")
_ON_COMPLETED = f"{HOOK}{State.COMPLETED}."
_ON_PARKED = f"{HOOK}{State.MANUAL_INTERVENTION}."

# Every item of a step reads the same list, which may be long. What comes back is not changed.
_parsed_long = lru_cache(maxsize=16)(from_json)


def _parsed(text: str) -> Any:
    return _parsed_long(text) if len(text) > 2048 else from_json(text)


class _Value(Struct):
    json: Callable[[], Any]
    restore: Callable[[Keyring, list[Any]], Any]


@dataclass(slots=True)
class _Results:
    stored: str
    plain: tuple[Any, ...] | None = None


_lists: dict[tuple[str, str], _Results] = {}
# Runs share their plan. A field that one run's input lacks is found out again when it is read.
_last_checked: dict[tuple[Blueprint, str, bool], Plan] = {}


class Arguments:
    def __init__(
        self, saga: Blueprint, run: RunState, input: str, operation: str, lookup: bool
    ) -> None:
        self._saga, self._run, self._name, self._lookup = saga, run, operation, lookup
        self._input = unwrapped(_parsed(input))
        placed = saga.operations[handler_of(operation)]
        handler = placed.operation.reconciler if lookup else placed.operation.handler
        assert handler, "a worker takes only lookups whose reconciler it has"
        self.operation, self.handler = placed.operation, handler
        if _last_checked.get(key := (saga, handler_of(operation), lookup)) is not run.plan:
            check_can_bind(saga, run, self._input, operation, lookup)
            _last_checked[key] = run.plan
        action = run.operations[action_of(operation)]
        if action.event is not None:
            event_of(run, action.event)  # its items are loaded now, and not inside the handler
        self.contexts: list[str] = []
        self._found: dict[str, _Value | None] = {}
        for parameter in handler.parameters:
            if (source := placed.source(parameter)) == "ctx":
                self.contexts.append(parameter)
                continue
            index = item_of(operation) if parameter in placed.each else None
            if (found := self._find(source, index)) is None:
                if handler.is_optional(parameter):
                    _check_not_renamed(saga, self._input, source)
                    continue
                # A handler of a finish that nobody foresaw is better called with None than never.
                if not (handler.accepts_none(parameter) or (run.finishing and is_hook(operation))):
                    raise _missing(handler, source)
            self._found[parameter] = found

    def values(self, keyring: Keyring, seen: list[Any]) -> dict[str, Any]:
        """Adds each secret that it opens to `seen`."""
        return {name: each and each.restore(keyring, seen) for name, each in self._found.items()}

    def json(self) -> dict[str, Any]:
        return {name: each and each.json() for name, each in self._found.items()}

    def untyped(self) -> dict[str, str]:
        """The parameters that stand for `failure` or `data`, which no annotation can read."""
        placed = self._saga.operations[handler_of(self._name)]
        sources = {name: placed.source(name) for name in self._found}
        return {name: source for name, source in sources.items() if self._is_untyped(source)}

    def _is_untyped(self, source: str) -> bool:
        return source in _UNLESS_TAKEN and source in self._saga.reserved_names(
            self._name, self._lookup
        )

    def _find(self, source: str, index: int | None) -> _Value | None:
        saga = self._saga
        if source == "result" and self._name.endswith(COMPENSATE):
            return self._own_result(self._run.operations[action_of(self._name)])
        if self._is_untyped(source):
            if source == "failure":
                return _failure(self._run, self._name)
            return _untyped(self._run.operations[action_of(self._name)].data)
        if (event := saga.trigger(self._name)) and source in event.fields:
            return _field(event, self._event_data, source, index)
        if source in saga.input.fields:
            return _field(saga.input, self._input, source, index)
        plan = self._run.plan
        if index is not None and (step := plan.action(plan.own_name(source))) and step.concurrency:
            return self._result(f"{source}[{index}]", None)
        return self._result(source, index)

    def _own_result(self, action: Operation) -> _Value | None:
        """Not that of a fallback, which has a compensation of its own."""
        saga, name = self._saga, action.name
        if (stored := action.result) is None:
            return None
        restore = partial(saga.restore, name, stored, action.emits)
        return _Value(lambda: saga.as_json(name, _parsed(stored)), restore)

    def _result(self, known: str, index: int | None) -> _Value | None:
        """`known` is the name in this code, which the run may have under another."""
        name, saga = self._run.plan.own_name(known), self._saga
        operation = self._run.standing_for(name)
        if operation and operation.phase is Phase.FAILED and operation.in_doubt:
            # It was given up under code in which nothing named its result.
            if not self._name.startswith(_ON_PARKED):
                raise InvalidInput(f"the outcome of {name} is unknown; resolve that first")
        restore = partial(saga.restore, known)
        if operation and operation.begun and operation.phase is Phase.DONE and index is None:
            return _list_of_results(self._run, name, restore, partial(saga.as_json, known))
        if (stored := stored_result(self._run, name)) is None:
            return None
        if index is None:
            emits = self._run.operations[name].emits
            return _Value(
                lambda: saga.as_json(known, _parsed(stored)), partial(restore, stored, emits)
            )
        return _item(_parsed(stored), index, lambda data, *given: restore(_text(data), "", *given))

    @cached_property
    def _event_data(self) -> dict[str, Any]:
        return event_data(self._run, self._input, self._run.operations[action_of(self._name)].event)


def event_data(run: RunState, input: dict[str, Any], index: int | None) -> dict[str, Any]:
    """The fields of one of a flow's events, as they are stored."""
    if not index:
        return dict(input)
    event = run.event(index)
    source = run.operations.get(event.source)
    if source and source.emits == event.name and source.result:
        return dict(unwrapped(from_json(source.result)))
    ends_it = run.plan.flow and event.name == run.plan.flow.fails
    return dict(input) | {
        REASON: source.reason if source and not ends_it else str(run.progress.failure)
    }


def check_can_bind(
    saga: Blueprint,
    run: RunState,
    input: dict[str, Any],
    operation: str,
    lookup: bool,
) -> None:
    """Raises if today's code names what this run's plan and input can never give it."""
    placed, places = saga.operations[handler_of(operation)], run.plan.positions
    if (step := run.plan.action(step_of(operation))) and step.name in saga.operations:
        # Or each item would get the whole list, or the step would pass with no items.
        if bool(step.concurrency) != bool(saga.operations[step.name].each):
            raise InvalidInput(f"{step.name} has gained or lost each=; give it another name")
    _check_not_merged(saga, run.plan, step_of(operation))
    event, own_place = saga.trigger(operation), places.get(step_of(operation), len(places))
    if (handler := placed.operation.reconciler if lookup else placed.operation.handler) is None:
        return
    for parameter in handler.parameters:
        source = placed.source(parameter)
        if source in saga.reserved_names(operation, lookup) or (event and source in event.fields):
            continue
        if source in saga.input.fields:
            saga.input.stored(input, source)
            continue
        _check_not_merged(saga, run.plan, source)
        if places.get(run.plan.own_name(source), own_place) >= own_place:
            if handler.is_optional(parameter):
                _check_not_renamed(saga, input, source)
            elif not handler.accepts_none(parameter):
                raise _missing(handler, source)
        elif source not in saga.steps:
            raise InvalidInput(f"the step {source} is no longer defined; retire it instead")


def check_can_complete(saga: Blueprint, run: RunState) -> None:
    """Refuses an early finish that would leave an `on` handler without a result it needs."""
    for name, placed in saga.operations.items():
        handler = placed.operation.handler
        for parameter in handler.parameters if name.startswith(_ON_COMPLETED) else ():
            step = run.plan.own_name(parameter)
            done = run.standing_for(step) if step in run.plan.positions else None
            is_missing = step in run.plan.positions and not (done and done.phase is Phase.DONE)
            if is_missing and not handler.accepts_none(parameter):
                raise Refused(
                    f"{name} needs the result of {step}, which finishing could skip; annotate it "
                    "to accept None"
                )


def _check_not_renamed(saga: Blueprint, input: dict[str, Any], source: str) -> None:
    """Or a task's default would take the place of what the run was started with."""
    if source in unwrapped(input) and saga.input.model.model_config.get("extra") != "allow":
        raise InvalidInput(f"this run has the input field {source}, which is no longer defined")


def _check_not_merged(saga: Blueprint, plan: Plan, step: str) -> None:
    """Or one handler would do the work of two steps, twice."""
    if saga.aliases and len(both := plan.positions.keys() & names_of(step, saga.aliases)) > 1:
        raise InvalidInput(
            f"this run has the steps {' and '.join(sorted(both))}, which was= makes one; retire "
            "one instead"
        )


def _missing(handler: Handler, source: str) -> InvalidInput:
    return InvalidInput(f"{handler.name} names {source!r}, which this run does not have")


def _untyped(stored: str | None) -> _Value:
    return _Value(lambda: stored and from_json(stored), partial(untyped.decode, stored))


def _failure(run: RunState, name: str) -> _Value:
    """For a fallback, that of the alternative before it. Otherwise the run's."""
    if run.plan.action(name):
        names = run.plan.alternatives(name)
        failure: Failure | None = run.operations[names[names.index(name) - 1]].failure
    elif name.startswith(_ON_COMPLETED):
        failure = None
    else:
        failure = run.progress.failure or run.parking_failure()
        if name.startswith(_ON_PARKED):
            failure = run.parking_failure() or failure or Failure(None, "it is no longer parked")
    if failure is None:
        return _untyped(None)
    data = _untyped(run.failure_data(failure))
    return _Value(
        lambda: vars(failure) | {"data": data.json()},
        lambda *given: dataclasses.replace(failure, data=data.restore(*given)),
    )


def _list_of_results(
    run: RunState, name: str, restore: Callable[..., Any], as_json: Callable[[Any], Any]
) -> _Value:
    """Every item of a later step may name it, so it is put together once in a process."""
    key = run.id, name
    if (kept := _lists.get(key)) is None:
        kept = _Results(stored_result(run, name) or "[]")
        for oldest in list(_lists)[: 1 - KEPT_LISTS]:
            _lists.pop(oldest, None)
        _lists[key] = kept

    def restored(keyring: Keyring, seen: list[Any]) -> Any:
        if kept.plain is not None:
            return list(kept.plain)
        values = restore(kept.stored, "", keyring, seen)
        if all(type(each) in PLAIN for each in values):  # which no handler can change
            kept.plain = tuple(values)
        return values

    return _Value(lambda: as_json(_parsed(kept.stored)), restored)


def _field(model: Fields, data: dict[str, Any], name: str, index: int | None) -> _Value:
    if index is None:
        return _Value(partial(model.stored, data, name), partial(model.field, data, name))
    items = model.stored(data, name)
    return _item(items, index, lambda data, *given: model.field({name: data}, name, *given))


def _item(items: Any, index: int, restore: Callable[[Any, Keyring, list[Any]], Any]) -> _Value:
    def restored(keyring: Keyring, seen: list[Any]) -> Any:
        if len(unwrapped(items)) <= SHORT_LIST:  # a tuple may have a type for each position
            if isinstance(whole := listed(restore(items, keyring, seen)), Sequence):
                return whole[index]
        return next(iter(listed(restore(only_item(items, index), keyring, seen))))

    return _Value(lambda: unwrapped(items)[index], restored)


def _text(data: Any) -> str:
    return to_json(data).decode()


def context_of(run: RunState, name: str, claim: Claim, **more: Any) -> Context:
    lookup, action = not isinstance(claim, Attempt), run.operations[action_of(name)]
    # The action may be done under another key than that of the request that a void withdraws.
    request = run.request_of(run.operations[name]) if action.void else None
    return Context(
        run_id=run.id,
        step=action_of(name) if run.plan.action(action.name) else step_of(name),
        attempt=run.operations[name].attempt_count if lookup else claim.number,
        command_key=keys.command_key(run.id, name, claim.number, lookup),
        idempotency_key=keys.idempotency_key(run.id, name, claim.key),
        action_key=keys.idempotency_key(run.id, action.name, (request or action).key),
        deadline=datetime.fromtimestamp(claim.deadline, UTC),
        event=None if action.event is None else event_of(run, action.event),
        round=action.round,
        **more,
    )


def event_of(run: RunState, index: int) -> Event:
    event = run.event(index)
    source: Operation | None = run.operations.get(event.source)
    cause = source.event if source else None
    if index and run.plan.flow and event.name == run.plan.flow.fails:
        everything = replace(run, operations=whole(run.operations))
        own = (n for n in range(index) if everything.event(n).source == event.source)
        cause = max(own, default=cause) if source else None
    causation_id = None if cause is None else keys.event_id(run.id, cause)
    return Event(event.name, keys.event_id(run.id, index), causation_id)
