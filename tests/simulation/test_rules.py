"""The simulation can fail: it finds a violation when any one rule is taken out of the core."""

import ast

import pytest

from tests.simulation import mutations, staged
from tests.simulation.__main__ import play
from tests.simulation.mutations import (
    also_call_body_of,
    always,
    and_to_or,
    assign_first_branch_of,
    assume,
    drop_operand,
    for_every_element,
    give_way_to_check,
    keep,
    never,
    skip,
)

SILENT = "a silent attempt is unknown, unless it is atomic"
REJECTED = "a retry's Rejected speaks for earlier attempts only if it was claimed when quiet"

# The words of each `# Rule:` comment in the core, and how to take that rule out.
RULES = {
    "only an idempotent operation is sent again": never,
    "nothing is sent again once the provider may have forgotten its key": never,
    "a key protects only if every attempt under it was sent as idempotent": keep(
        ast.UnaryOp, "operand"
    ),
    "a refused key is replaced only when no attempt is in doubt": drop_operand(1),
    "a reconciler's NotDone is believed only when quiet": never,
    "an operation is quiet only once its last attempt has settled": keep(ast.BinOp, "left"),
    "a silent attempt stops only past both its lease and its deadline": and_to_or,
    "TryAgain only backs off, and does not speak for another attempt": also_call_body_of(
        REJECTED, argument=1
    ),
    REJECTED: drop_operand(0),
    "an error is not a rejection": assign_first_branch_of(SILENT),
    SILENT: keep(ast.IfExp, "body"),
    "an operation that stays unknown for too long parks": never,
    "a late error from a judged attempt parks": never,
    "a late error past the key's expiry parks": drop_operand(1),
    "a late error voids a denial in progress": skip,
    "a late success beside another attempt parks": never,
    "a late success reopens the run": skip,
    "a late success reopens its item": never,
    "a compensation waits for stragglers": always,
    "each compensation is acknowledged before the next": never,
    "a compensation that fails parks": skip,
    "an unknown outcome is established even if the operation is no longer wanted": (
        give_way_to_check(2)
    ),
    "a failure after the pivot parks": never,
    "a pivot's late success parks": never,
    "the outcome of a best-effort step with a compensation is established": drop_operand(1),
    "an operator's denial is refused until quiet": never,
    "a revoked atomic attempt cannot commit": never,
    "a reply speaks for one attempt only if it cannot be another's": for_every_element,
    "a child's step is undone only once the child has failed": drop_operand(1),
    "a parent parks while a child that it no longer waits for has reopened": never,
    "a child that was cancelled has no fallback": never,
    "nothing is sent without the run's locks": drop_operand(1),
    "a round ends only when no attempt is in doubt": drop_operand(2),
    "no round is sent beyond the limit of the deployed code": never,
    "a step has not ended while a fallback or a void of it is open": assume(True),
    "only the alternative that took effect is compensated": drop_operand(1),
    "the success of a second alternative parks": never,
    "a success that its void contradicts parks": never,
    "a cancelled run unwinds only once its pivot is known not done": drop_operand(1),
    "a run that finishes early waits for what is in flight": drop_operand(1),
    "a run unwinds once its deadline has passed": never,
    "a void is sent for a request that is no longer awaited": never,
    "a request that is open beside a success under another key is voided": never,
}

# Tried first, to spare the search. When the simulation changes, a test's output has the new seed.
FOUND_LATE = {
    "a round ends only when no attempt is in doubt": 13649,
    "the success of a second alternative parks": 10568,
    "a late error voids a denial in progress": 9609,
    "a late success reopens its item": 7937,
    "a late error past the key's expiry parks": 5950,
    "a compensation waits for stragglers": 3721,
    "nothing is sent without the run's locks": 2825,
    REJECTED: 2302,
    "a child that was cancelled has no fallback": 11186,
    "no round is sent beyond the limit of the deployed code": staged.fewer_rounds_during_a_wait,
    "a request that is open beside a success under another key is voided": (
        staged.late_success_beside_an_open_round
    ),
    "a parent parks while a child that it no longer waits for has reopened": (
        staged.late_success_in_a_failed_child
    ),
}


def test_each_rule_has_one_comment_in_the_core_and_one_mutation():
    marked = [words for module in mutations.MODULES for words, _ in mutations.comments(module)]
    assert sorted(marked) == sorted(RULES)
    assert FOUND_LATE.keys() <= RULES.keys()


@pytest.mark.parametrize("rule", RULES)
def test_the_simulation_notices_a_missing_rule(rule, monkeypatch):
    seeds = [FOUND_LATE.get(rule, 0), *range(60_000)]
    with monkeypatch.context() as patch:
        mutations.remove(rule, RULES[rule], patch)
        problems = ((seed, problem) for seed in seeds if (problem := play(seed)[1]))
        seed, problem = next(problems, (None, "nothing was noticed"))
    print(problem)
    assert "Violation" in problem
    assert play(seed)[1] is None, "this seed fails with the rule in place too"
