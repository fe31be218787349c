import inspect
from importlib import import_module
from types import FunctionType

import pytest

from tests.simulation.__main__ import block, play

# Each rule, as the module that holds it, its words there, and what is left without it.
RULES = {
    "only an idempotent operation is sent again": (
        "moves",
        "if not guarded and (obstacle :=",
        "if False and (obstacle :=",
    ),
    "not once the provider may have forgotten the key": (
        "moves",
        "if now + policy.timeout + policy.settle >",
        "if 0 >",
    ),
    "not if the first attempt was not sent as idempotent": (
        "state",
        "            return -inf",
        "            return inf",
    ),
    "a reconciler's NotDone is believed only when quiet": (
        "evidence",
        "too_early = denies and",
        "too_early = False and",
    ),
    "quiet comes a settle after the last attempt": (
        "state",
        "each.stopped_at + max(settle, each.settle)",
        "each.stopped_at",
    ),
    "an attempt stops only past both its lease and its deadline": (
        "evidence",
        "(lapsed and overdue)",
        "(lapsed or overdue)",
    ),
    "TryAgain does not speak for another attempt": (
        "evidence",
        "case Outcome.TRY_AGAIN | Outcome.NOT_DONE:\n",
        "case Outcome.TRY_AGAIN | Outcome.NOT_DONE:\n            judge_not_done(operation)\n",
    ),
    "a retry's Rejected speaks only if it was claimed when quiet": (
        "evidence",
        "attempt.quiet\n        and attempt is",
        "attempt is",
    ),
    "an error is not a rejection": (
        "evidence",
        "    attempt.standing = Standing.UNKNOWN\n",
        "    attempt.standing = Standing.NO_EFFECT\n",
    ),
    "a silent attempt is unknown": (
        "evidence",
        "Standing.NO_EFFECT if claim.atomic else Standing.UNKNOWN",
        "Standing.NO_EFFECT",
    ),
    "unknown for too long parks": (
        "moves",
        '    if now >= until:\n        return Park(f"{unknown}',
        '    if False:\n        return Park(f"{unknown}',
    ),
    "a late error from a judged attempt parks": ("evidence", "if contradicts and", "if False and"),
    "a late error past the key's expiry parks": ("evidence", " or outlived_key", ""),
    "a late error voids a denial in progress": ("evidence", "claim.quiet = False", "pass"),
    "a late success beside another attempt parks": (
        "evidence",
        "if _may_be_second_effect(operation, attempt, draft.now) and",
        "if False and",
    ),
    "a late success reopens the run": (
        "unwinding",
        "max(draft.progress.cursor, position)",
        "draft.progress.cursor",
    ),
    "a late success reopens its item": ("unwinding", "if behind and", "if False and"),
    "a compensation waits for stragglers": (
        "moves",
        "if len(action.attempts) < 2 or",
        "if True or",
    ),
    "each compensation is acknowledged before the next": (
        "unwinding",
        "if not all(_undoes_an_item_at_the_cursor(draft, each.name) for each in in_flight(run)):",
        "if False:",
    ),
    "a compensation that fails parks": (
        "advance",
        'park(draft, operation, Cause.FAILED, f"the compensation failed: {operation.reason}")',
        "pass",
    ),
    "cancel establishes what is unknown first": (
        "moves",
        "    if operation.in_doubt:\n",
        "    if operation.in_doubt and _wanted(run, operation):\n",
    ),
    "cancel is refused after the pivot": (
        "repairs",
        "for pivot in run.pivots:",
        "for pivot in ():",
    ),
    "a failure after the pivot parks": ("advance", "elif run.past_pivot:", "elif False:"),
    "a pivot's late success parks": ("advance", "if name in draft.plan.pivots and", "if False and"),
    "best effort with a compensation is established": (
        "plan",
        "step.best_effort and not self.compensation(operation)",
        "step.best_effort",
    ),
    "an operator's denial is refused until quiet": (
        "repairs",
        "if operation.in_doubt and quiet_at > draft.now:",
        "if False:",
    ),
    "a revoked atomic attempt cannot commit": (
        "evidence",
        "if late or draft.now > attempt.deadline:",
        "if False:",
    ),
    "a reply speaks for one attempt only if it cannot be another's": (
        "replies",
        "if len(senders) == 1 and senders[0].standing in (Standing.RUNNING, Standing.UNKNOWN):",
        "for senders[0] in operation.in_doubt if senders else ():",
    ),
    "a parent undoes its child": (
        "children",
        "(child is None or child.state is State.FAILED)",
        "True",
    ),
    "nothing is sent without the run's locks": ("advance", " or draft.run.lacks_locks", ""),
}

# Tried first, to spare the search. When the simulation changes, a test's output has the new seed.
FOUND_LATE = {
    "a late error voids a denial in progress": 7831,
    "a late error past the key's expiry parks": 6508,
    "a reply speaks for one attempt only if it cannot be another's": 2759,
    "a retry's Rejected speaks only if it was claimed when quiet": 1988,
    "a pivot's late success parks": 1750,
    "nothing is sent without the run's locks": 1606,
    "a late success reopens its item": 1606,
    "a compensation waits for stragglers": 1599,
}


def functions_of(namespace, module):
    for name, value in list(namespace.items()):
        if isinstance(value, FunctionType) and value.__module__ == module:
            yield name, value
        elif isinstance(value, type) and value.__module__ == module:
            for method, function in functions_of(vars(value), module):
                yield f"{name}.{method}", function


@pytest.mark.parametrize("first", range(0, 4000, 1000))
def test_no_schedule_breaks_a_guarantee(first):
    assert block(range(first, first + 1000)) == []


def test_a_seed_replays_exactly():
    assert play(7)[0].trace == play(7)[0].trace != play(8)[0].trace


@pytest.mark.parametrize("rule", RULES)
def test_the_simulation_notices_a_missing_rule(rule, monkeypatch):
    name, words, without = RULES[rule]
    module = import_module(f"sagas.core.{name}")
    source = inspect.getsource(module)
    assert source.count(words) == 1
    mutated = dict(vars(module))
    exec(compile(source.replace(words, without), "<mutant>", "exec"), mutated)
    originals = dict(functions_of(vars(module), module.__name__))
    for label, function in functions_of(mutated, module.__name__):
        if function.__code__.co_filename == "<mutant>":
            monkeypatch.setattr(originals[label], "__code__", function.__code__)
    seeds = [FOUND_LATE.get(rule, 0), *range(1, 60_000)]
    problems = (f"seed {seed}: {problem}" for seed in seeds if (problem := play(seed)[1]))
    found = next(problems, "nothing")
    print(found)
    assert "Violation" in found
