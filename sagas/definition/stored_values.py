"""Tries what a run has stored against today's types, without calling a handler."""

from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel, RootModel
from pydantic_core import from_json

from sagas.core.errors import ConfigurationError, InvalidInput
from sagas.core.plan import COMPENSATE, PREPARE, step_of
from sagas.core.run import RunState
from sagas.core.signals import KEPT
from sagas.core.state import Operation, Phase
from sagas.definition.arguments import event_data
from sagas.definition.blueprint import Blueprint, Placed
from sagas.definition.calls import describe
from sagas.definition.equality import parts
from sagas.definition.marks import UNSET, fallback_of, unwrapped
from sagas.definition.secrets import Keyring
from sagas.definition.waits import ChildStep

Read = tuple[str, Callable[[], object]]  # what is read, in words, and how


class StoredValues:
    """The run comes with all of its items, and so does a child run from `load`."""

    def __init__(
        self,
        saga: Blueprint,
        run: RunState,
        input: str,
        keyring: Keyring,
        load: Callable[[str], RunState | None],
    ) -> None:
        self._saga, self._run, self._keyring, self._load = saga, run, keyring, load
        self._input = unwrapped(from_json(input))

    def misfits(self, operation: str) -> Iterator[tuple[str, str]]:
        """What its handlers would fail to read, and why. Neither text quotes a value."""
        placed = self._saga.operations[operation]
        for parameter in {name for each in placed.handlers() for name in each.parameters}:
            for what, read in self._reads(operation, placed, parameter):
                try:
                    read()
                except ConfigurationError:  # a missing key, which is no matter of types
                    continue
                except Exception as error:
                    yield what, describe(error)
                    break

    def _reads(self, operation: str, placed: Placed, parameter: str) -> Iterator[Read]:
        saga, run, source = self._saga, self._run, placed.source(parameter)
        step = step_of(operation)

        def is_over(instance: str) -> bool:
            """Whether this operation has been done for that item, or that delivery of an event."""
            done = run.operations.get(instance + operation[len(step) :])
            return done is not None and done.phase is Phase.DONE

        if source != "result" and source in saga.reserved_names(operation, lookup=True):
            return
        if source == "result" and operation.endswith(COMPENSATE):
            yield from self._results(saga, run, step, is_over)
        elif (event := saga.trigger(operation)) and source in event.fields:
            for each in _instances(run, step):
                if not is_over(each.name):
                    data = event_data(run, self._input, each.event)
                    read = partial(event.field, data, source, self._keyring)
                    yield f"the field {source} of {event.name}", read
        elif source in saga.input.fields:
            # A saga's run that lacks a field is found out by `check_can_bind`.
            if source in self._input or run.plan.flow:
                read = partial(saga.input.field, self._input, source, self._keyring)
                yield (
                    f"the input field {source}",
                    partial(_read_whole, read, self._input.get(source)),
                )
            else:
                gone = self._input.keys() - saga.input.fields
                yield f"the input field {source}", partial(_check_not_renamed, gone, {source})
        elif parameter in placed.each and not operation.endswith(PREPARE):
            own = run.plan.own_name(source)
            yield from self._results(
                saga, run, source, lambda name: name != own and is_over(step + name[len(own) :])
            )
        else:
            yield from self._results(saga, run, source)

    def _results(
        self,
        saga: Blueprint,
        run: RunState,
        step: str,
        is_over: Callable[[str], bool] = lambda _: False,
    ) -> Iterator[Read]:
        """Also those that will become the step's result: a signal's, its items' or its child's."""
        own, code = run.plan.own_name(step), saga.steps.get(step)
        if code is None:
            return
        what = f"the result of {saga.current_name(step)}"
        for name in planned.fallbacks if (planned := run.plan.action(own)) else ():
            yield from self._results(saga, run, saga.known_name(name, run.plan))
        for each in filter(None, (*_instances(run, own), run.operations.get(KEPT + own))):
            if is_over(each.name):
                continue
            if each.phase is Phase.DONE and each.result and each.result != "null":
                stored = fallback_of(each.result)[1]
                read = partial(code.restore, stored, each.emits, self._keyring)
                yield what, partial(_read_whole, read, from_json(stored))
            elif each.phase is Phase.DONE and each.attempts and each.result and code.is_users:
                if not run.plan.flow:  # it returned None, under a type that allowed that
                    yield what, partial(code.restore, each.result, each.emits, self._keyring)
            elif each.phase is Phase.OPEN and each.child and isinstance(code, ChildStep):
                if child := self._load(each.child.run_id):
                    for name in child.plan.names:
                        yield from self._results(code.saga, child, name)


def _read_whole(read: Callable[[], object], stored: Any) -> None:
    """A renamed field with a default reads without an error, and has lost its value."""
    pending = [(read(), stored)]
    for value, data in pending:
        while isinstance(value, RootModel):  # which is stored as its root
            value = value.root
        found, data = parts(value) or {}, unwrapped(data)
        given = dict(enumerate(data)) if isinstance(data, list) else data
        if isinstance(given, dict):
            if isinstance(data, dict) and (isinstance(value, BaseModel) or is_dataclass(value)):
                _check_not_renamed(given.keys() - found.keys(), found.keys() - given.keys())
            pending += [(part, given[name]) for name, part in found.items() if name in given]


def _check_not_renamed(gone: set[str], added: set[str]) -> None:
    if (gone := gone - {UNSET}) and added:
        raise InvalidInput(
            f"{', '.join(sorted(gone))} is stored and {', '.join(sorted(added))} is not, as after "
            "a rename; keep the old field until those runs are over"
        )


def _instances(run: RunState, step: str) -> list[Operation]:
    """The step's own operation, and those of its items or its deliveries."""
    return [
        each
        for name, each in run.operations.items()
        if name == step or (name.startswith(f"{step}[") and name.endswith("]"))
    ]
