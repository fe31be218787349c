"""What an open operation does next: the three rules for an unknown outcome."""

from dataclasses import dataclass
from math import inf

from sagas.core.plan import COMPENSATE, Policy, action_of, is_hook, is_void
from sagas.core.run import RunState
from sagas.core.state import Cause, Code, Operation, Phase, Record, Standing

UNWANTED = "no longer wanted"


class Send(Record):
    """Queue an attempt or a lookup at `at`. Whatever comes of it, think again at `until`."""

    at: float
    lookup: bool = False
    until: float = inf


class Wait(Record):
    """A worker has it, or it is not its turn."""


@dataclass(frozen=True)
class Fail:
    """It is known to have had no effect, and will not be tried again."""

    reason: str
    code: str | None = None  # None keeps that of its rejection


@dataclass(frozen=True)
class EndRound:
    """It is known to have had no effect, and its handler has asked for another round."""


@dataclass(frozen=True)
class Park:
    reason: str


Move = Send | Wait | Fail | Park | EndRound


def next_move(run: RunState, operation: Operation, now: float) -> Move:
    policy = run.plan.policy(operation.name)
    is_running = operation.attempts and operation.having(Standing.RUNNING)
    if is_running or _has_no_handler(run, operation) or run.is_being_voided(operation):
        return Wait()
    # Rule: a round ends only when no attempt is in doubt.
    if operation.refusal and operation.refusal.again is not None and not operation.in_doubt:
        return EndRound() if is_wanted(run, operation.name) else Fail(UNWANTED, "")
    # Rule: an unknown outcome is established even if the operation is no longer wanted.
    if operation.in_doubt:
        return Wait() if operation.lookup else _establish(run, operation, policy, now)
    if operation.rejection is not None:
        return Fail(operation.rejection)
    if not is_wanted(run, operation.name) and not operation.is_unfinished:
        return Fail(UNWANTED)
    if is_out_of_attempts(operation, policy):
        return Fail(f"out of attempts ({operation.reason})", Code.OUT_OF_ATTEMPTS)
    if waits_its_turn(run, operation):
        return Wait()
    if operation.name.endswith(COMPENSATE):
        return _after_stragglers(run, operation, now)
    return Send(operation.attempt_at)


def waits_its_turn(run: RunState, operation: Operation) -> bool:
    """A compensation that has nothing in flight gives way to a newer step that has reopened."""
    return (
        operation.name.endswith(COMPENSATE)
        and not operation.in_doubt
        and (run.position(action_of(operation.name)) or 0) < run.progress.cursor
    )


def in_flight(run: RunState) -> list[Operation]:
    """The open operations that the run waits for."""
    return [
        each
        for each in run.live()
        if each.phase is Phase.OPEN and not is_hook(each.name) and not waits_its_turn(run, each)
    ]


def advice_for(run: RunState, name: str) -> str:
    """For the author of an operation that is parked because nothing can establish its outcome."""
    hold = run.operations[name].hold
    if hold is None or hold.cause is not Cause.UNKNOWN or run.plan.policy(name).reconciled:
        return ""
    advice = ["If this error means that nothing happened, raise sagas.Rejected instead."]
    if not run.plan.policy(name).idempotent:
        advice.append(
            "If repeating the call under ctx.idempotency_key is safe, declare idempotent=True."
        )
    return " ".join([*advice, "If the provider can be asked what happened, add a reconciler."])


def _has_no_handler(run: RunState, operation: Operation) -> bool:
    """A signal, a step over items or a child run ends by what happens around it."""
    step = run.plan.action(action_of(operation.name))
    if step is None:
        return False
    if step.child and (operation.child or operation.name.endswith(COMPENSATE)):
        return True
    return operation.name == step.name and (step.signal or step.concurrency > 0)


def _establish(run: RunState, operation: Operation, policy: Policy, now: float) -> Send | Park:
    unknown = f"its outcome is unknown ({operation.reason})"
    until = _patience_ends(operation, policy, operation.waiting_since)
    # Rule: an operation that stays unknown for too long parks.
    if now >= until:
        return Park(f"{unknown}, and could not be found out in time")
    obstacle = _obstacle_to_resending(run, operation, policy, now)
    quiet_at = operation.quiet_at(policy.settle)
    if policy.reconciled:
        if operation.asked and not obstacle and operation.rejection is None:
            if is_wanted(run, operation.name):
                return Send(operation.attempt_at, until=until)
        # The first lookup that can be believed need not wait for the backoff.
        at = operation.lookup_at
        return Send(min(at, quiet_at) if operation.asked_at < quiet_at else at, True, until)
    if obstacle:
        return Park(f"{unknown}; it has no reconciler, and {obstacle}")
    if operation.rejection is not None:
        return Send(quiet_at, until=until)
    return Send(operation.attempt_at, until=until)


def _obstacle_to_resending(
    run: RunState, operation: Operation, policy: Policy, now: float
) -> str | None:
    guarded = all(each.guarded and each.key == operation.key for each in operation.in_doubt)
    # Rule: only an idempotent operation is sent again.
    if not guarded and (obstacle := _obstacle_to_repeating_key(operation, policy, now)):
        return obstacle
    if is_out_of_attempts(operation, policy):
        return "it is out of attempts"
    if operation.voided_key == operation.key:
        return "its request has been voided"
    if operation.fell_back:
        return "its fallback has begun"
    if run.unwinding and (step := run.plan.action(operation.name)) and step.pivot:
        return "a pivot is not sent once unwinding has begun"
    return None


def _obstacle_to_repeating_key(operation: Operation, policy: Policy, now: float) -> str | None:
    expiry = operation.key_expiry(operation.key)
    if not policy.idempotent:
        return "it is not idempotent"
    if expiry == -inf or any(attempt.key != operation.key for attempt in operation.in_doubt):
        return "an earlier attempt was not sent as idempotent under this key"
    first = next(attempt for attempt in operation.attempts if attempt.key == operation.key)
    # Rule: nothing is sent again once the provider may have forgotten its key.
    if now + policy.timeout + policy.settle > min(expiry, first.claimed_at + policy.key_ttl):
        return "the provider may have forgotten its key"
    return None


def _after_stragglers(run: RunState, compensation: Operation, now: float) -> Send | Park:
    """A request of the action that is still on its way could land after its compensation."""
    action = run.operations[action_of(compensation.name)]
    # Rule: a compensation waits for stragglers.
    if len(action.attempts) < 2 or not (action.in_doubt or action.having(Standing.JUDGED)):
        return Send(compensation.attempt_at)
    policy = run.plan.policy(action.name)
    quiet_at = action.quiet_at(policy.settle)
    if quiet_at < inf:
        return Send(max(quiet_at, compensation.attempt_at))
    until = _patience_ends(action, policy, max(action.waiting_since, compensation.waiting_since))
    if now >= until:
        return Park(f"an attempt of {action.name} is still running; stop its worker")
    return Send(inf, until=until)


def is_out_of_attempts(operation: Operation, policy: Policy) -> bool:
    return operation.spent - operation.excused >= policy.attempts


def _patience_ends(operation: Operation, policy: Policy, since: float) -> float:
    # Counted from `since` too, so that the reconciler gets its turn after a long outage.
    return max(operation.attempts[-1].deadline + policy.settle, since) + policy.patience


def is_wanted(run: RunState, name: str) -> bool:
    position = run.position(name)
    if position is None:
        return not is_void(name) or bool(run.operations[action_of(name)].in_doubt)
    if run.is_stopping or (run.plan.has_fallbacks and _is_superseded(run, name)):
        return False
    return not run.progress.ended if run.plan.flow else position >= run.progress.cursor


def _is_superseded(run: RunState, name: str) -> bool:
    return any(
        each.fell_back if each.name == name else each.phase is Phase.DONE and not each.hold
        for each in run.tried(name)
    )
