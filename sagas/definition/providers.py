"""What a provider promises about keys, and how it says "declined", "busy" and "perhaps done"."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from sagas.core.errors import DefinitionError
from sagas.definition.durations import Duration, seconds
from sagas.definition.outcomes import NotDone, Rejected, TryAgain, Unknown

Verdict = Rejected | TryAgain | NotDone | Unknown | None

# Words or a short number. A message, a token and a card number do not fit, and are never stored.
_CODE = re.compile(r"[A-Za-z]+([_.-][A-Za-z]+)*_?[0-9]{0,4}|[0-9]{1,6}")
MAX_CODE = 64


@dataclass(frozen=True)
class Provider:
    """The rules of one API, for `provider=`. `dataclasses.replace` makes a variant."""

    name: str
    """The name of the API, such as "stripe"."""
    _: KW_ONLY
    idempotent: bool = False
    """Whether a request is safe to repeat with the same key. A step can override it."""
    key_ttl: Duration | None = None
    """How long the API remembers an idempotency key. A step can override it."""
    settle: Duration | None = None
    """How long the API may take to finish a request. A step can override it."""
    lookup_lag: Duration = 0
    """Added to the provider's `settle` when the operation has a reconciler."""
    replays_refusals: bool = False
    """Whether the API repeats a refusal for the same key, so that a retry needs a new key."""
    rejects: type[Exception] | Sequence[type[Exception]] = ()
    """Exception types which mean that nothing happened, and that this is final."""
    try_again: type[Exception] | Sequence[type[Exception]] = ()
    """Exception types which mean that nothing happened, and that a retry may work."""
    classify: Callable[[BaseException], Verdict] | None = None
    """Returns the outcome for an error that is in neither `rejects` nor `try_again`."""
    code: Callable[[BaseException], object] | None = None
    """Returns the code to store for an error."""
    reports: Callable[[BaseException], bool] | None = None
    """Says whether an error that `classify` has judged also goes to the error tracker."""
    already_undone: Collection[str] = ()
    """The error codes that count as success in a compensation."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise DefinitionError(f"a provider's name must be text, not {self.name!r}")
        for name in ("idempotent", "replays_refusals"):
            if not isinstance(getattr(self, name), bool):
                raise DefinitionError(f"{self.name}: {name} must be True or False")
        for name in ("key_ttl", "settle"):
            if getattr(self, name) is not None:
                seconds(f"{self.name}: {name}", getattr(self, name))
        seconds(f"{self.name}: lookup_lag", self.lookup_lag)
        for name in ("classify", "code", "reports"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise DefinitionError(f"{self.name}: {name} must be a function of an exception")
        if isinstance(self.already_undone, str):
            raise DefinitionError(f"{self.name}: already_undone must be a list of codes")

    def __repr__(self) -> str:
        return f"<Provider {self.name}>"

    def options(self, role: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those of an operation that it sets, unless they are `given`."""
        if given.get("atomic"):
            raise DefinitionError(
                "an atomic operation has no effect outside its transaction, so it takes no provider"
            )
        if role == "participant":  # its stub is what is timed and sent again
            return {}
        own = {"idempotent": self.idempotent, "key_ttl": self.key_ttl, "settle": self.settle}
        return {name: value for name, value in own.items() if value is not None}

    def added_settle(self, given: Mapping[str, Any]) -> float:
        """What a reconciler adds. Whoever gives `settle` knows how theirs looks."""
        return 0 if "settle" in given else seconds("lookup_lag", self.lookup_lag)

    def code_of(self, error: BaseException) -> str:
        """Empty unless it is safe to store."""
        code = self.code(error) if self.code else None
        text = str(code) if isinstance(code, str | int) and not isinstance(code, bool) else ""
        return text if len(text) <= MAX_CODE and _CODE.fullmatch(text) else ""


@dataclass(frozen=True)
class Meanings:
    """What the errors of one handler mean. Each mapping is from a type to the option listing it."""

    own: Mapping[type, str]
    provider: Provider | None
    providers_own: Mapping[type, str]

    def over(self, inherited: "Meanings") -> "Meanings":
        rules = self if self.provider else inherited
        return Meanings({**inherited.own, **self.own}, rules.provider, rules.providers_own)
