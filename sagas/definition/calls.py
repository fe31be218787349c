"""Calls a handler, and turns whatever comes of that into an answer."""

import dataclasses
import decimal
import inspect
import sys
from asyncio import CancelledError
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from enum import Enum
from functools import partial
from typing import Any, cast

from msgspec import Struct
from msgspec.structs import replace

from sagas.core.errors import DefinitionError, InvalidInput, SagaError
from sagas.core.events import REFUSALS, Answer, Outcome, TaskRetry
from sagas.core.moves import is_out_of_attempts
from sagas.core.plan import action_of, step_of
from sagas.core.run import RunState
from sagas.core.state import Attempt, Claim
from sagas.definition import data as untyped
from sagas.definition import tracebacks
from sagas.definition.arguments import Arguments, context_of
from sagas.definition.blueprint import Blueprint
from sagas.definition.codec import ValueSettings
from sagas.definition.context import Context
from sagas.definition.durations import seconds
from sagas.definition.equality import PLAIN
from sagas.definition.exceptions import Causes, leaves, never_left, retry_after_of, status_of
from sagas.definition.handlers import LAZY, Handler, is_generator
from sagas.definition.outcomes import (
    NOT_RESULTS,
    Accepted,
    Again,
    Done,
    Finish,
    Interrupted,
    NotDone,
    Rejected,
    TryAgain,
    Unbindable,
    Unknown,
    retry_after,
)
from sagas.definition.providers import Meanings, Provider
from sagas.definition.secrets import scrubbed
from sagas.definition.task_calls import TaskCall
from sagas.definition.waits import Spawn

MAX_REASON = 1000
MAX_CODE = 100
TASK_FAILED = Answer(Outcome.UNKNOWN, "its task failed")
_DENIALS = (*REFUSALS, Outcome.TRY_AGAIN, Outcome.NOT_DONE)

Awaiter = Callable[[Awaitable[Any]], Any]  # runs a coroutine to its end


class Call(Struct, kw_only=True, eq=False):
    handler: Handler
    arguments: dict[str, Any]
    contexts: Sequence[str]  # the parameters that take the context
    context: Callable[..., Context]  # takes further fields
    done: Callable[[object], Answer]  # validates and encodes a result
    storage: ValueSettings
    meanings: Meanings
    lookup: bool
    follows_unknown: bool  # an earlier attempt may have had its effect
    result_is_read: bool = False
    secrets: list[Any]  # among its arguments, and the data that it returns
    returns_secrets: bool = False
    task: TaskCall | None = None
    is_tried_again_after: Callable[[Answer], bool] = lambda _: False
    error: BaseException | None = None  # an unexpected one
    spawn: Spawn | None = None  # the child that the caller must start for this to be done
    progress: tuple[float, float] | None = None
    on_progress: Callable[[tuple[float, float]], object] = lambda _: None

    def __call__(self, finish: Awaiter, connection: Any = None) -> Answer:
        """With a `connection`, the handler's only effect is in that transaction."""
        for parameter in self.contexts:
            self.arguments[parameter] = self.context(
                _connection=connection, _on_progress=self._note_progress
            )
        # In a copy, so that no context variable that it sets reaches the next run.
        call = self._call_task if self.handler.task else self._call
        answer = copy_context().run(call, finish, connection is not None)
        if self.error:
            answer = replace(answer, error=self.note_error(self.error))
        if self.progress:
            answer = replace(answer, progress=self.progress)
        if answer.reason or answer.code:
            reason, code = (scrubbed(each, self.secrets) for each in (answer.reason, answer.code))
            return replace(answer, reason=clipped(reason), code=clipped(code)[:MAX_CODE])
        return answer

    def __repr__(self) -> str:
        """An error tracker may show it as a variable."""
        return f"<Call of {self.handler.name}>"

    def note_error(self, error: BaseException) -> str:
        """Keeps it in a form that may be reported, and returns its traceback."""
        self.error = tracebacks.from_the_handler(error)
        if self.secrets or self.returns_secrets:
            self.error = tracebacks.without_secrets(self.error, self.secrets)
        return tracebacks.as_text(self.error)

    def _note_progress(self, progress: tuple[float, float]) -> None:
        self.progress = progress
        self.on_progress(progress)

    def _call_task(self, finish: Awaiter, rolls_back: bool) -> Answer:
        assert self.handler.task
        self.task = task = TaskCall(self.handler.task, self.context(), self.arguments)
        with task.requested():
            answer = self._call(finish, rolls_back)
            if is_exhausted := task.is_exhausted_by(task.said):  # which Celery reports as a failure
                self.error = cast(BaseException, task.said)
                answer = replace(answer, task_retry=TaskRetry.EXHAUSTED)
            task.tell_hooks(answer, not is_exhausted and self.is_tried_again_after(answer))
        return answer

    def _call(self, finish: Awaiter, rolls_back: bool) -> Answer:
        decimal.setcontext(decimal.getcontext().copy())  # which is changed in place
        outside, awaited, interrupted = sys.exception(), False, ""
        try:
            said = self.task.call() if self.task else self.handler.function(**self.arguments)
            if awaited := type(said) not in PLAIN and inspect.isawaitable(said):
                said = finish(_awaited(said))
        except Interrupted as error:
            said, interrupted = error.said, error.when
        except (Exception, CancelledError) as error:
            said = error
        try:
            answer = self._answer(said)
        except Unbindable as error:
            return Answer(Outcome.UNBOUND, str(error))
        except Exception as error:  # from a subclass of an outcome, or a provider's `classify`
            return self._unexpected(error)
        if rolls_back:
            return answer
        if isinstance(said, BaseException) and answer.outcome in (*_DENIALS, Outcome.UNKNOWN):
            causes = Causes(said, outside, awaited)
            provider = self.meanings.provider
            if provider and provider.replays_refusals and _would_be_replayed(answer, causes):
                answer = replace(answer, new_key=True)
            if answer.outcome in _DENIALS:
                answer = self._checked(answer, said, causes)
            if provider:
                answer = _with_details(answer, said, causes, provider)
            if answer.outcome is Outcome.UNKNOWN and causes.is_network_error():
                answer = replace(answer, network_error=True)
        if interrupted and answer.outcome in _DENIALS:
            return Answer(Outcome.UNKNOWN, f"{self._named(said)} {interrupted}")
        return answer

    def _answer(self, said: Any) -> Answer:
        if type(said) in PLAIN and not self.lookup:  # the usual case, at less cost
            return self._done(said)
        if isinstance(said, type) and issubclass(said, (Done, *NOT_RESULTS)):
            said = said()  # type: ignore[call-arg]  # as `raise` would
        if isinstance(said, Accepted):
            within, provider = seconds("within", said.within, least=0.01), self.meanings.provider
            # If a reply refuses it, the same key would only be accepted again.
            replays = provider is not None and provider.replays_refusals
            return self._with_data(Answer(Outcome.ACCEPTED, after=within, new_key=replays), said)
        if isinstance(said, Spawn):
            self.spawn = dataclasses.replace(said, results_are_read=self.result_is_read)
            return Answer(Outcome.DONE, value="null")
        if isinstance(said, Unbindable):
            return Answer(Outcome.UNBOUND, str(said))
        if answer := _other_than_done(said):
            return self._with_data(answer, said)
        if isinstance(said, BaseException):
            return self._listed(said) or self._of_group(said) or self._unexpected(said)
        if isinstance(said, LAZY) and is_generator(self.handler.body):
            return Answer(Outcome.UNBOUND, f"{self.handler.name} is a generator, and did not run")
        if isinstance(said, Generator | AsyncGenerator | map):
            return Answer(Outcome.UNKNOWN, f"it returned a {type(said).__name__} that nothing ran")
        if self.lookup and not isinstance(said, Done):
            kind = type(said).__name__
            return Answer(Outcome.UNKNOWN, f"the reconciler gave a {kind}, not Done or NotDone")
        answer = self._done(said.value if isinstance(said, Done) else said)
        return replace(answer, finishes=True) if isinstance(said, Finish) else answer

    def _with_data(self, answer: Answer, said: object) -> Answer:
        """Data that cannot be stored does not change the outcome. A round needs its carry."""
        try:
            return replace(answer, data=_data_of(said, self.storage, self.secrets))
        except SagaError as error:
            if isinstance(said, Again):
                raise Unbindable(error) from None
            self.error = error
            return answer

    def _done(self, value: object) -> Answer:
        try:
            return self.done(value)
        except Exception as error:
            return Answer(Outcome.DONE, describe(error))

    def _listed(self, error: BaseException) -> Answer | None:
        if self.lookup:  # a lookup that is refused says nothing about the operation
            return None
        listed = _as_listed(self.meanings.own, self.task.cause_of(error) if self.task else error)
        is_rejected = listed and listed.outcome is Outcome.REJECTED
        if self.task and not is_rejected and (answer := self.task.answer_to(error)):
            return answer
        if listed:
            return listed
        return self._ask(self.meanings.provider, error) if self.meanings.provider else None

    def _ask(self, provider: Provider, error: BaseException) -> Answer | None:
        if (code := _code(provider, error)) in provider.already_undone:
            context = self.context()
            if context.action_key != context.idempotency_key:  # so this is a compensation
                return Answer(Outcome.DONE, code, "null")
        if answer := _as_listed(self.meanings.providers_own, error):
            return replace(answer, code=code)
        verdict = provider.classify(error) if provider.classify else None
        if (answer := _other_than_done(verdict)) is None:
            return None
        if answer.outcome is Outcome.UNKNOWN:  # in progress, which waiting may cure
            answer = replace(self._unexpected(error), network_error=True)
        else:
            answer = replace(answer, reason=type(error).__name__, network_error=never_left(error))
        if provider.reports and provider.reports(error):
            self.error = error
        if answer.outcome is Outcome.REJECTED:
            answer = self._with_data(replace(answer, code=answer.code or code), verdict)
        # Unless it was given a reason, the error's type is the more telling one.
        return replace(answer, reason=getattr(verdict, "__dict__", {}).get("reason", answer.reason))

    def _of_group(self, group: BaseException) -> Answer | None:
        """A group says "no effect" only if each of its errors does."""
        if not isinstance(group, BaseExceptionGroup):
            return None
        answers = []
        for error in leaves(group):
            answers.append(self._answer(error))
            if answers[-1].outcome not in _DENIALS:
                return replace(answers[-1], outcome=Outcome.UNKNOWN)
        return max(answers, key=lambda each: (each.outcome is Outcome.REJECTED, each.after or 0))

    def _checked(self, denial: Answer, error: BaseException, causes: Causes) -> Answer:
        """Holds an error that says "no effect" to what its causes prove."""
        if lost := causes.lost_reply():
            is_itself = lost == type(leaves(error)[0]).__name__
            unknown = self._unexpected(error, "" if is_itself else f", from {lost}")
            return replace(unknown, after=denial.after)
        if (self.follows_unknown or self.lookup) and causes.ignores_the_key():
            outcome = Outcome.UNKNOWN if self.lookup else Outcome.TRY_AGAIN
            return replace(denial, outcome=outcome, new_key=False)
        return denial

    def _unexpected(self, error: BaseException, cause: str = "") -> Answer:
        self.error = error
        if isinstance(error, DefinitionError):
            return Answer(Outcome.UNKNOWN, f"{self._named(error)}: {error}")
        if isinstance(error, SagaError):
            return Answer(Outcome.UNKNOWN, str(error))
        return Answer(Outcome.UNKNOWN, self._named(error) + cause)

    def _named(self, said: object) -> str:
        if not isinstance(said, BaseException):
            return type(said).__name__
        error = leaves(said)[0]
        return type(error).__name__ + (self.handler.place(error) or self.handler.place(said))


def _as_listed(listed: Mapping[type, str], error: BaseException) -> Answer | None:
    option = next((listed[kind] for kind in type(error).__mro__ if kind in listed), None)
    outcome = Outcome.REJECTED if option == "rejects" else Outcome.TRY_AGAIN
    return Answer(outcome, type(error).__name__) if option else None


def _would_be_replayed(answer: Answer, causes: Causes) -> bool:
    """A rejection with no error behind it was read from a response, which is stored too."""
    if answer.outcome is Outcome.REJECTED and not causes.is_refusal():
        return True
    return answer.outcome in _DENIALS and causes.is_stored_refusal()


def _with_details(answer: Answer, said: object, causes: Causes, provider: Provider) -> Answer:
    """Adds the status, the code and the `Retry-After`, where the handler gave none of its own."""
    if answer.after is None:
        # A zero leaves the backoff in place, or an outage would be met with a tight loop.
        answer = replace(answer, after=next(filter(None, map(retry_after_of, causes)), None))
    for error in () if isinstance(said, Rejected | Unknown) else causes:
        if details := [str(each) for each in (status_of(error), _code(provider, error)) if each]:
            return replace(answer, reason=f"{answer.reason} ({', '.join(details)})")
    return answer


def _code(provider: Provider, error: BaseException) -> str:
    with suppress(Exception):  # its function also meets errors that it was not written for
        return provider.code_of(error)
    return ""


async def _awaited(said: Any) -> Any:
    while inspect.isawaitable(said):  # an async decorator may return the coroutine that it wraps
        said = await said
    return said


def bound_call(
    saga: Blueprint, storage: ValueSettings, run: RunState, input: str, name: str, claim: Claim
) -> Call:
    """One claim's call in this process. Raises if its arguments cannot be bound."""
    lookup, secrets = not isinstance(claim, Attempt), list[Any]()
    arguments = Arguments(saga, run, input, name, lookup)
    stored = run.operations[action_of(name)].carry
    carry = untyped.decode(stored, storage.keyring, secrets) if arguments.contexts else None
    call = Call(
        handler=arguments.handler,
        arguments=arguments.values(storage.keyring, secrets),
        contexts=arguments.contexts,
        context=partial(context_of, run, name, claim, carry=carry),
        storage=storage,
        done=lambda value: saga.done(name, value, storage),
        meanings=arguments.operation.meanings,
        lookup=lookup,
        follows_unknown=follows_unknown(run, name, claim),
        result_is_read=step_of(name) in run.plan.read,
        secrets=secrets,
        returns_secrets=arguments.operation.returns_secrets,
    )
    if call.handler.task:
        call.is_tried_again_after = partial(_is_tried_again, run, name)
    return call


def _is_tried_again(run: RunState, name: str, answer: Answer) -> bool:
    """As far as can be told before the report."""
    operation, policy = run.operations[name], run.plan.policy(name)
    may_repeat = policy.idempotent or policy.reconciled or policy.atomic
    if answer.outcome is Outcome.REJECTED or (answer.outcome is Outcome.UNKNOWN and not may_repeat):
        return False
    is_excused = (
        answer.outcome is Outcome.AGAIN
        or answer.task_retry
        or (answer.network_error and policy.persistent)
    )
    return bool(is_excused) or not is_out_of_attempts(operation, policy)


def follows_unknown(run: RunState, name: str, claim: Claim) -> bool:
    if len((operation := run.operations[name]).attempts) == 1 and isinstance(claim, Attempt):
        return False
    return operation.is_unfinished or any(each.token != claim.token for each in operation.in_doubt)


def stated(outcome: object, done: Callable[[object], Answer], storage: ValueSettings) -> Answer:
    """An outcome that an operator or a webhook gives. A value that does not fit raises."""
    if isinstance(outcome, Done):
        answer = done(outcome.value)
        answer = replace(answer, finishes=answer.finishes or isinstance(outcome, Finish))
    elif said := _other_than_done(outcome):
        secrets: list[Any] = []
        data = _data_of(outcome, storage, secrets)
        answer = replace(said, data=data, reason=scrubbed(said.reason, secrets))
    else:
        raise InvalidInput("the outcome must be Done(result), NotDone() or Rejected(reason)")
    return replace(answer, reason=clipped(answer.reason), code=clipped(answer.code)[:MAX_CODE])


def _data_of(said: object, storage: ValueSettings, secrets: list[Any]) -> str | None:
    """Adds the secrets in a rejection's data to `secrets`, and masks those that it only spells."""
    if isinstance(said, Again):
        return untyped.encode(said.carry, storage, "the carry of Again", private=True)
    if isinstance(said, Accepted):
        return untyped.encode(said.data, storage, "the data of Accepted")
    if not isinstance(said, Rejected):
        return None
    secrets += untyped.secrets_in(said.data)  # first, since the data may be refused
    return untyped.encode(said.data, storage, "the data of Rejected", secrets)


def _other_than_done(said: object) -> Answer | None:
    match said:
        case Rejected():
            code = said.code.value if isinstance(said.code, Enum) else said.code
            return Answer(Outcome.REJECTED, str(said.reason), code=str(code or ""))
        case Again():
            return Answer(Outcome.AGAIN, after=said.after)
        case TryAgain():
            after = None if said.after is None else retry_after(said.after)
            return Answer(Outcome.TRY_AGAIN, type(said).__name__, after=after)
        case Unknown():
            return Answer(Outcome.UNKNOWN, str(said.reason))
        case NotDone():
            return Answer(Outcome.NOT_DONE, "NotDone", new_key=bool(said.new_key))
    return None


def describe(error: BaseException) -> str:
    """Our own messages hold no values. Anyone else's might."""
    return str(error) if isinstance(error, SagaError) else type(error).__name__


def clipped(reason: str) -> str:
    return reason[:MAX_REASON].encode(errors="replace").decode()
