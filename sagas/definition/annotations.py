"""Refuses, at import, a parameter whose annotation cannot take what it names."""

import re
from collections.abc import Callable
from typing import Any

from sagas.core.errors import DefinitionError
from sagas.definition.blueprint import Placed
from sagas.definition.kinds import item_type, may_take
from sagas.definition.preparing import Preparation


def check_annotations(where: str, placed: Placed, type_of: Callable[[str], Any]) -> None:
    """`type_of` gives the type of a field or a result by its name."""
    operation = placed.operation
    if operation.policy.remote:  # its arguments travel as JSON, and are read by the service's types
        return
    for handler in operation.callables if isinstance(operation, Preparation) else placed.handlers():
        for parameter in handler.parameters:
            if (source := placed.source(parameter)) == "ctx":
                continue
            wanted, given, what = handler.declared_type(parameter), type_of(source), repr(source)
            if parameter in placed.each:
                given, what = item_type(given), f"one item of {what}"
            if not may_take(wanted, given):
                raise DefinitionError(
                    f"{where}: {handler.name} takes {parameter}: {_shown(wanted)}, but {what} is "
                    f"{_shown(given)}; correct the annotation, since nothing converts the value"
                )


def _shown(annotation: Any) -> str:
    text = annotation.__name__ if isinstance(annotation, type) else repr(annotation)
    return re.sub(r"(?:[\w<>]+\.)+(?=\w)", "", text).replace("NoneType", "None")
