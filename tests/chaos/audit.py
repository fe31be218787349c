"""Judges each order by the provider's ledger."""

from collections import Counter

from sagas import NotFound

UNDONE_BY = {"reserve": "release", "charge": "refund", "ship": "unship"}
FINDINGS = (
    "double effects",
    "effects standing in a failed run",
    "effects missing",
    "lost runs",
    "parked runs",
)


def audit(cluster, orders):
    """Returns how many runs ended in each state, and the orders behind each finding."""
    states, findings = Counter(), {name: [] for name in FINDINGS}
    for order, saga in orders.items():
        effects = Counter(cluster.provider.ledger(order))
        try:
            state = cluster.sagas[saga].get(order).status().state
        except NotFound:
            state = "missing"
        states[f"{saga} {state}"] += 1
        standing = [effects[call] - effects[undo] for call, undo in UNDONE_BY.items()]
        wrong = (
            max(effects.values(), default=0) > 1,
            state == "failed" and any(standing),
            state == "completed" and not all(standing),
            state not in ("completed", "failed", "manual_intervention"),
            state == "manual_intervention",
        )
        for name, applies in zip(FINDINGS, wrong, strict=True):
            findings[name] += [order] * applies
    return states, findings
