"""What a step's fallbacks are called in one saga."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sagas.core.errors import DefinitionError
from sagas.definition.names import checked_name
from sagas.definition.steps import Step

Named = tuple[Step[..., Any], str, Sequence[str]]  # with its name, and its old ones


def name_of(step: Step[..., Any], placed_as: str, fallback: str) -> str:
    """A step that is added twice, under other names, has its fallbacks twice."""
    return fallback if placed_as == step.name else f"{placed_as}-{fallback}"


def with_fallbacks(named: Named, others: Mapping[str, Step[..., Any]]) -> Iterator[Named]:
    """`others` are the saga's steps so far."""
    yield named
    step, name, old_names = named
    taken = [name, *old_names]
    for fallback in list(step.alternatives())[1:]:
        was = fallback.shape.get("was") or ()
        own = [fallback.name, *([was] if isinstance(was, str) else was)]
        # Its step's old name may have been the function's, or given with name=.
        names = [name_of(step, name, each) for each in own]
        names += (f"{old}-{each}" for old in old_names for each in own)
        names += own if step.name in old_names else ()
        for each in (names := list(dict.fromkeys(names))):
            is_taken = others.get(checked_name("fallback", each), fallback) is not fallback
            if is_taken or each in taken:
                raise DefinitionError(
                    f"the saga already has a step {each!r}; give the fallback another name="
                )
        taken += names
        yield fallback, names[0], names[1:]
