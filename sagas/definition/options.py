"""The options of an operation, checked at import."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Required, TypedDict, get_type_hints

from pydantic import BaseModel

from sagas.core.errors import DefinitionError
from sagas.core.plan import Policy
from sagas.definition.durations import LONGEST, Duration, seconds
from sagas.definition.exceptions import is_too_wide, narrower_than
from sagas.definition.names import checked_remote_name, suggestion
from sagas.definition.providers import Provider

Role = Literal["action", "fallback", "compensation", "hook", "subscriber", "participant"]
ExceptionTypes = type[Exception] | Sequence[type[Exception]]

HOUR = 3600
MAX_DELAY = 300
MAX_LIMIT = 100_000  # each attempt that counts against a limit is a row to count
MAX_ATTEMPTS = 1000  # each is a few lines of history
MAX_ROUNDS = 100_000


@dataclass(frozen=True)
class Retry:
    """How often an operation is tried. The wait between attempts doubles, with jitter."""

    attempts: int = 5
    """The most attempts to make, including the first."""
    delay: Duration | None = None
    """The first wait. The default is a second, or `max_delay` if that is shorter."""
    max_delay: Duration | None = None
    """The longest wait. The default is five minutes, or `delay` if that is longer."""

    def __post_init__(self) -> None:
        whole_number("attempts", self.attempts, MAX_ATTEMPTS)
        most = MAX_DELAY if self.max_delay is None else seconds("max_delay", self.max_delay)
        first = min(1, most) if self.delay is None else seconds("delay", self.delay)
        if self.max_delay is not None and first > most:
            raise DefinitionError(f"delay ({first:g} s) is longer than max_delay ({most:g} s)")
        object.__setattr__(self, "delay", first)
        object.__setattr__(self, "max_delay", max(first, most))


class HookOptions(TypedDict, total=False):
    queue: str
    timeout: Duration
    retry: Retry


class MeaningOptions(TypedDict, total=False):
    provider: Provider
    rejects: ExceptionTypes
    try_again: ExceptionTypes


class OperationOptions(HookOptions, MeaningOptions, total=False):
    remote: str
    settle: Duration
    idempotent: bool
    key_ttl: Duration
    atomic: bool
    max_in_flight: int
    rate_limit: str


class PlaceOptions(TypedDict, total=False):
    """Where a step stands in one saga, and what it used to be called there."""

    was: str | Sequence[str]
    needs: Sequence[Any]
    when: Callable[..., object]
    delay: Duration | Callable[..., object]


class EachOptions(PlaceOptions, total=False):
    each: Required[Mapping[str, str]]
    concurrency: int


class ActionOptions(OperationOptions, total=False):
    name: str
    rounds: int


class FallbackOptions(ActionOptions, total=False):
    was: str | Sequence[str]


class StepOptions(ActionOptions, PlaceOptions, total=False):
    pivot: bool
    best_effort: bool


class EachStepOptions(StepOptions, EachOptions):
    pass


class SignalOptions(TypedDict, total=False):
    timeout: Duration | None
    best_effort: bool
    needs: Sequence[Any] | None
    when: Callable[..., object] | None
    was: str | Sequence[str] | None


class SubscriberOptions(ActionOptions, total=False):
    best_effort: bool
    failure: type[BaseModel]


_ALLOWED = {
    "subscriber": get_type_hints(SubscriberOptions),
    "participant": get_type_hints(MeaningOptions),
    "action": get_type_hints(EachStepOptions),
    "fallback": get_type_hints(FallbackOptions),
    "compensation": get_type_hints(OperationOptions),
    "hook": get_type_hints(HookOptions),
}


def check_names(role: Role, options: Mapping[str, Any]) -> None:
    if role == "subscriber" and "was" in options:
        raise DefinitionError(
            "a subscriber takes no was=, since other services know it by its name; keep that "
            "with name=, or keep the old subscriber under @flow.retire"
        )
    for name, value in options.items():
        if role == "fallback" and name in _ALLOWED["action"].keys() - _ALLOWED[role].keys():
            raise DefinitionError(f"a fallback takes no {name}; give that to its step")
        if name not in _ALLOWED[role]:
            raise DefinitionError(f"unknown option {name!r}. {suggestion(name, _ALLOWED[role])}")
        if _ALLOWED[role][name] is bool and not isinstance(value, bool):
            raise DefinitionError(f"{name} must be True or False, not {value!r}")
    if not isinstance(options.get("provider"), Provider | None):
        raise DefinitionError(f"provider must be a sagas.Provider, not {options['provider']!r}")
    if options.get("pivot") and options.get("best_effort"):
        raise DefinitionError("a best_effort step cannot be a pivot")
    if "remote" in options:
        checked_remote_name(options["remote"])
        if not options.get("queue"):
            raise DefinitionError("a remote operation must name its service's queue=")
        for name in options.keys() & {"atomic", "rejects", "try_again"}:
            instead = "a barrier" if name == "atomic" else name
            raise DefinitionError(f"a stub takes no {name}; give its participant {instead}")


def policy_from(role: Role, options: Mapping[str, Any]) -> Policy:
    """An empty queue stands for the one that Celery routes the task to."""
    retry = options.get("retry", Retry(20 if role in ("compensation", "hook") else 5))
    if not isinstance(retry, Retry):
        raise DefinitionError(f"retry must be a sagas.Retry, such as Retry(attempts=3): {retry!r}")
    queue = options.get("queue")
    if queue is not None and not (isinstance(queue, str) and queue.strip() and queue.isprintable()):
        raise DefinitionError(f"queue must be the name of a Celery queue, not {queue!r}")
    hook = role == "hook"  # at least once: always safe to send again, and nobody to wait for
    return Policy(
        queue=queue or "",
        timeout=seconds("timeout", options.get("timeout", 300), least=0.01),
        settle=seconds("settle", options.get("settle", 0 if hook else 60)),
        attempts=retry.attempts,
        delay=seconds("delay", retry.delay),
        max_delay=seconds("max_delay", retry.max_delay),
        idempotent=options.get("idempotent", hook),
        key_ttl=seconds("key_ttl", options.get("key_ttl", LONGEST if hook else 5 * HOUR)),
        atomic=options.get("atomic", False),
        reconciled=False,
        persistent="retry" not in options,
        patience=7 * 24 * HOUR if hook else HOUR,
        remote=options.get("remote", ""),
        max_in_flight=whole_number("max_in_flight", options["max_in_flight"], MAX_LIMIT)
        if "max_in_flight" in options
        else 0,
        rate=_rate(options["rate_limit"]) if "rate_limit" in options else None,
        rounds=whole_number("rounds", options["rounds"], MAX_ROUNDS) if "rounds" in options else 0,
    )


def whole_number(name: str, value: object, most: int) -> int:
    if type(value) is not int or not 1 <= value <= most:
        raise DefinitionError(f"{name} must be a whole number from 1 to {most}, not {value!r}")
    return value


def _rate(text: object) -> tuple[int, float]:
    found = re.fullmatch(r"(\d{1,9})/([smh])", text) if isinstance(text, str) else None
    if not found:
        raise DefinitionError(f"rate_limit must be like '10/s', '100/m' or '1000/h', not {text!r}")
    return whole_number("rate_limit", int(found[1]), MAX_LIMIT), {"s": 1, "m": 60, "h": HOUR}[
        found[2]
    ]


def exception_meanings(options: Mapping[str, Any]) -> dict[type, str]:
    """Maps each listed exception type to the option that lists it."""
    meanings: dict[type, str] = {}
    for option in ("rejects", "try_again"):
        listed = options.get(option, ())
        for kind in listed if isinstance(listed, list | tuple | set | frozenset) else [listed]:
            if not (isinstance(kind, type) and issubclass(kind, BaseException)):
                raise DefinitionError(f"{option} takes exception types, not {kind!r}")
            if is_too_wide(kind):
                raise DefinitionError(
                    f"{option}={kind.__name__} is too wide: it also catches a lost reply, after "
                    f"which the effect may exist. Instead, list {narrower_than(kind)}"
                )
            if meanings.setdefault(kind, option) != option:
                raise DefinitionError(f"{kind.__name__} is in both rejects and try_again")
    return meanings
