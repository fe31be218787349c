"""`provider=STRIPE`, for Stripe's v1 API through its SDK. docs/providers.md has the sources."""

from datetime import timedelta

from sagas.definition.exceptions import comes_from, header_of, names_of, never_left
from sagas.definition.outcomes import Rejected, TryAgain, Unknown
from sagas.definition.providers import Provider, Verdict

__all__ = ["STRIPE"]

_BUSY = {"stripe.RateLimitError", "stripe.AuthenticationError", "stripe.PermissionError"}
_REFUSED = {"stripe.CardError", "stripe.InvalidRequestError"}
_OUR_FAULT = {"stripe.AuthenticationError", "stripe.PermissionError", "stripe.InvalidRequestError"}
# These come as a 400, also when the payment that was asked for is in progress or done.
_PERHAPS_DONE = ("payment_intent_unexpected_state", "charge_already_captured")


def _classify(error: BaseException) -> Verdict:
    if not comes_from(error, "stripe"):
        return None
    if names_of(error) & _BUSY or never_left(error):
        return TryAgain()
    if not names_of(error) & _REFUSED:
        return None
    if _code(error) in _PERHAPS_DONE:
        return Unknown()
    return TryAgain() if header_of(error, "stripe-should-retry") == "true" else Rejected()


def _code(error: BaseException) -> object:
    if not comes_from(error, "stripe"):
        return None
    details = getattr(error, "error", None)
    return (
        getattr(details, "decline_code", None)
        or getattr(details, "code", None)
        or getattr(error, "code", None)
    )


STRIPE = Provider(
    "stripe",
    idempotent=True,
    key_ttl=timedelta(hours=24),
    settle=timedelta(minutes=2),  # Stripe names no bound; its SDK gives a request 80 seconds
    lookup_lag=timedelta(hours=1),  # of its search, during an outage
    replays_refusals=True,
    classify=_classify,
    code=_code,
    reports=lambda error: bool(names_of(error) & _OUR_FAULT),
    already_undone=("charge_already_refunded",),
)
"""Stripe's rules, for `provider=`: how its idempotency keys work, and what its errors mean."""
