"""A handler that another service's saga commands."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pydantic_core import from_json, to_json

from sagas.core.errors import InvalidInput
from sagas.core.events import Answer, Outcome
from sagas.core.state import Failure
from sagas.definition import data as untyped
from sagas.definition.calls import Call
from sagas.definition.codec import Codec, ValueSettings
from sagas.definition.context import Context
from sagas.definition.handlers import Handler
from sagas.definition.names import checked_remote_name
from sagas.definition.secrets import Keyring
from sagas.definition.steps import Operation


class Participant:
    def __init__(self, name: str, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self.name = checked_remote_name(name)
        own = Operation(function, "participant", options)
        self.handler: Handler = own.handler
        self.origin = f"{function.__module__}.{own.handler.name}"
        # A step that also serves as a participant brings its provider, `rejects` and `try_again`.
        self._meanings = own.meanings
        if isinstance(function, Operation):
            self._meanings = own.meanings.over(function.meanings)
        self._result = Codec(self.handler.result_type(), f"the result of {name}")
        self._parameters = {
            each: Codec(self.handler.annotation(each), f"the argument {each} of {name}")
            for each in self.handler.parameters
            if each != "ctx"
        }

    def call(
        self,
        data: Mapping[str, Any],
        kinds: Mapping[str, str],
        context: Callable[..., Context],
        carry: str | None,
        lookup: bool,
        follows_unknown: bool,
        storage: ValueSettings,
    ) -> Call:
        """Raises if the command does not hold what the handler names. See `Arguments.untyped`."""
        arguments, secrets = {}, list[Any]()
        for name, codec in self._parameters.items():
            if name in data:
                read: Callable[..., Any] = _READERS.get(kinds.get(name, ""), codec.decode)
                arguments[name] = read(to_json(data[name]).decode(), storage.keyring, secrets)
            elif not self.handler.has_default(name):
                raise InvalidInput(f"{self.name} takes {name!r}, which its stub does not name")
        return Call(
            handler=self.handler,
            arguments=arguments,
            contexts=["ctx"] if "ctx" in self.handler.parameters else [],
            context=partial(context, carry=untyped.decode(carry, storage.keyring, secrets)),
            storage=storage,
            done=lambda value: sendable(self._result, value, storage),
            meanings=self._meanings,
            lookup=lookup,
            follows_unknown=follows_unknown,
            secrets=secrets,
            returns_secrets=self._result.holds_secrets,
        )


def _failure(stored: str, keyring: Keyring, secrets: list[Any]) -> Failure:
    given = from_json(stored)
    data = untyped.decode(to_json(given["data"]).decode(), keyring, secrets)
    return Failure(given["step"], given["reason"], given["code"], data)


_READERS: dict[str, Callable[..., Any]] = {"failure": _failure, "data": untyped.decode}


def sendable(codec: Codec, value: object, storage: ValueSettings) -> Answer:
    """Names the value's type, by which a flow tells one event from another."""
    value = codec.validate(value, storage)
    kind = "" if value is None else type(value).__name__
    return Answer(Outcome.DONE, value=codec.encode(value, storage), emits=kind)
