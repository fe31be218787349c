"""Calls a handler, and turns whatever comes of that into an answer."""

import inspect
from asyncio import CancelledError
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from traceback import extract_tb
from typing import Any

from sagas.core.errors import InvalidInput, SagaError
from sagas.core.events import Answer, Outcome
from sagas.core.state import Attempt, Claim, RunState
from sagas.definition.arguments import Arguments, context_of
from sagas.definition.blueprint import Blueprint
from sagas.definition.codec import Storage
from sagas.definition.context import Context
from sagas.definition.handlers import Handler
from sagas.definition.outcomes import (
    Accepted,
    Done,
    NotDone,
    Rejected,
    TryAgain,
    Unbindable,
    Unknown,
)
from sagas.definition.secrets import scrubbed
from sagas.definition.waits import Spawn

MAX_REASON = 1000


@dataclass(kw_only=True)
class Call:
    handler: Handler
    arguments: dict[str, Any]
    contexts: Sequence[str]  # the parameters that take the context
    context: Callable[[], Context]
    done: Callable[[object], Answer]  # validates and encodes a result
    meanings: Mapping[type, str]
    lookup: bool
    secrets: list[Any] = field(default_factory=list)  # among the arguments
    error: BaseException | None = None
    spawn: Spawn | None = None  # the child that the caller must start for this to be done

    def __call__(self, finish: Callable[[Awaitable[Any]], Any], connection: Any = None) -> Answer:
        """`finish` runs a coroutine to its end."""
        for parameter in self.contexts:
            context = self.context()
            self.arguments[parameter] = (
                context if connection is None else replace(context, _connection=connection)
            )
        try:
            said = self.handler.function(**self.arguments)
            if inspect.isawaitable(said):
                said = finish(said)
        except (Exception, CancelledError) as error:
            said = error
        answer = self._answer(said)
        if answer.reason:
            return replace(answer, reason=clipped(scrubbed(answer.reason, self.secrets)))
        return answer

    def _answer(self, said: object) -> Answer:
        if isinstance(said, Accepted) and not self.lookup:
            return Answer(Outcome.ACCEPTED, after=said.within)
        if isinstance(said, Spawn):
            self.spawn = said
            return Answer(Outcome.DONE, value="null")
        if isinstance(said, Unbindable):
            return Answer(Outcome.UNBOUND, str(said))
        if answer := _other_than_done(said):
            return answer
        if isinstance(said, BaseException):
            return self._classified(said)
        if self.lookup and not isinstance(said, Done):
            kind = type(said).__name__
            return Answer(Outcome.UNKNOWN, f"the reconciler gave a {kind}, not Done or NotDone")
        try:
            return self.done(said.value if isinstance(said, Done) else said)
        except Exception as error:
            return Answer(Outcome.DONE, describe(error))

    def _classified(self, error: BaseException) -> Answer:
        meanings = {} if self.lookup else self.meanings
        listed = next((meanings[kind] for kind in type(error).__mro__ if kind in meanings), None)
        if listed:
            outcome = Outcome.REJECTED if listed == "rejects" else Outcome.TRY_AGAIN
            return Answer(outcome, type(error).__name__)
        self.error = error
        frames = extract_tb(error.__traceback__)[1:]
        if isinstance(error, SagaError):
            return Answer(Outcome.UNKNOWN, str(error))
        place = f" at {Path(frames[0].filename).name}:{frames[0].lineno}" if frames else ""
        return Answer(Outcome.UNKNOWN, type(error).__name__ + place)


def bound_call(
    saga: Blueprint, storage: Storage, run: RunState, input: str, name: str, claim: Claim
) -> Call:
    """One claim's call in this process. Raises if its arguments cannot be bound."""
    lookup, secrets = not isinstance(claim, Attempt), list[Any]()
    arguments = Arguments(saga, run, input, name, lookup)
    return Call(
        handler=arguments.handler,
        arguments=arguments.values(storage.keyring, secrets),
        contexts=arguments.contexts,
        context=partial(context_of, run, name, claim),
        done=lambda value: saga.done(name, value, storage),
        meanings=arguments.operation.meanings,
        lookup=lookup,
        secrets=secrets,
    )


def stated(outcome: object, done: Callable[[object], Answer]) -> Answer:
    """An outcome that an operator or a webhook gives. A result that does not fit raises."""
    answer = done(outcome.value) if isinstance(outcome, Done) else _other_than_done(outcome)
    if answer is None:
        raise InvalidInput("the outcome must be Done(result), NotDone() or Rejected(reason)")
    return replace(answer, reason=clipped(answer.reason))


def _other_than_done(said: object) -> Answer | None:
    match said:
        case Rejected():
            return Answer(Outcome.REJECTED, said.reason)
        case TryAgain():
            return Answer(Outcome.TRY_AGAIN, "TryAgain", after=said.after)
        case Unknown():
            return Answer(Outcome.UNKNOWN, said.reason)
        case NotDone():
            return Answer(Outcome.NOT_DONE, "NotDone", new_key=bool(said.new_key))
    return None


def describe(error: BaseException) -> str:
    """Our own messages hold no values. Anyone else's might."""
    return str(error) if isinstance(error, SagaError) else type(error).__name__


def clipped(reason: str) -> str:
    return reason[:MAX_REASON].encode(errors="replace").decode()
