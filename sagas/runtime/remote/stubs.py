"""What a stub makes of an attempt: the grant that its service gets, and the answer that is kept."""

from msgspec.structs import replace
from pydantic import BaseModel

from sagas.core import keys
from sagas.core.decide import held
from sagas.core.errors import Refused, SagaError
from sagas.core.events import Answer, Outcome
from sagas.core.plan import COMPENSATE, action_of, handler_of
from sagas.core.run import RunState
from sagas.core.state import Attempt, Claim, Standing
from sagas.definition import data as untyped
from sagas.definition.arguments import context_of
from sagas.definition.calls import describe, follows_unknown
from sagas.definition.codec import Validated
from sagas.definition.names import service_of
from sagas.runtime.engine import Engine, TaskInfo
from sagas.runtime.remote.envelopes import CONTEXT, Address, Grant


class NotOurs(Exception):
    """This worker's code lacks the stub."""


def grant_in(engine: Engine, run: RunState, token: str) -> Grant | None:
    """If the run holds that claim, and its handler may still be entered."""
    if (found := held(run, token)) is None:
        return None
    name, claim = found
    if isinstance(claim, Attempt) and (claim.reported or claim.standing is not Standing.RUNNING):
        return None
    return engine.store.reads.with_items(run, lambda: _grant_for(run, name, claim))


def _grant_for(run: RunState, name: str, claim: Claim) -> Grant:
    context = vars(context_of(run, name, claim))
    return Grant(
        seconds=max(0, claim.deadline - claim.claimed_at),
        key=claim.key,
        renewed=run.operations[name].forgiven,
        undoes_guarded=_undoes_guarded(run, name),
        follows_unknown=follows_unknown(run, name, claim),
        **{field: context[field] for field in CONTEXT},
    )


def reported(engine: Engine, to: Address, answer: Answer) -> Answer:
    """A result that does not fit is still an effect."""
    try:
        return received(engine, to.saga, to.operation, to.lookup, answer, validated=True)
    except (SagaError, ValueError, TypeError) as error:
        if answer.outcome is Outcome.DONE:
            return Answer(Outcome.DONE, describe(error), finishes=answer.finishes)
        if answer.outcome is Outcome.AGAIN:
            return Answer(Outcome.UNBOUND, describe(error))
        return replace(answer, value=None, emits="", data=None, error=describe(error))


def received(
    engine: Engine, saga: str, operation: str, lookup: bool, answer: Answer, validated: bool = False
) -> Answer:
    """The service's result, held to the stub's annotation and sealed with our own key."""
    policy, settings = stub(engine, saga, operation, lookup).policy, engine.settings
    command = policy.remote_lookup if lookup else policy.remote
    keyring = settings.services.storage_for(command).keyring
    data = untyped.encode(untyped.decode(answer.data, keyring), settings.storage, "its data")
    if answer.outcome is not Outcome.DONE or answer.value is None:
        return replace(answer, value=None, emits="", data=data)
    definition = engine.sagas[saga]
    step = definition.steps.get(handler_of(operation))
    value = step.restore(answer.value, answer.emits, keyring) if step else None
    if validated and not isinstance(value, BaseModel | None):
        value = Validated(value)
    done = definition.done(operation, value, settings.storage)
    said = {"finishes": done.finishes or answer.finishes, "progress": answer.progress}
    return replace(done, reason=done.reason or answer.reason, **said)


def stub(engine: Engine, saga: str, operation: str, lookup: bool) -> TaskInfo:
    if (info := engine.task(keys.task_name(saga, operation, lookup))) is None:
        raise NotOurs
    if not info.policy.remote:
        raise Refused(f"{operation} is not remote")
    return info


def _undoes_guarded(run: RunState, name: str) -> bool:
    action, plan = run.operations[action_of(name)], run.plan
    return (
        name.endswith(COMPENSATE)
        and service_of(plan.policy(name).remote) == service_of(plan.policy(action.name).remote)
        and {attempt.guarded for attempt in action.attempts} == {True}
    )
