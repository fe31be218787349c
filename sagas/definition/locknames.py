"""A saga's `locks=`: templates, filled in from its input."""

from collections import deque
from collections.abc import Sequence
from itertools import islice, product
from string import Formatter

from pydantic import BaseModel

from sagas.core.errors import DefinitionError, InvalidInput
from sagas.definition.inputs import MAX_KEY_BYTES, InputModel, key_part
from sagas.definition.names import suggestion

MAX_LOCKS = 1000


class LockNames:
    def __init__(self, saga: str, templates: Sequence[str], input: InputModel) -> None:
        self._templates: dict[str, list[str]] = {}
        for template in (templates,) if isinstance(templates, str) else templates:
            try:
                parts = [part[1:] for part in Formatter().parse(template) if part[1] is not None]
            except (ValueError, TypeError):
                raise DefinitionError(
                    f"{saga}: {template!r} is not like 'account:{{id}}'"
                ) from None
            self._templates[template] = fields = list(dict.fromkeys(str(part[0]) for part in parts))
            if any(spec or conversion for _, spec, conversion in parts) or not template.strip():
                raise DefinitionError(f"{saga}: the lock {template!r} may only name input fields")
            for name in fields:
                if name not in input.fields:
                    raise DefinitionError(
                        f"{saga}: the lock {template!r} names {name!r}, which is not an input "
                        f"field. {suggestion(name, input.fields)}"
                    )
                if input.is_secret(name):
                    raise DefinitionError(f"{saga}: {name!r} is a secret, and locks are shown")

    def __bool__(self) -> bool:
        return bool(self._templates)

    def of(self, input: BaseModel) -> tuple[str, ...]:
        """A list gives one lock for each of its items, and None gives none."""
        names: set[str] = set()
        for template, fields in self._templates.items():
            choices = [_parts(getattr(input, name), f"{name}, in a lock,") for name in fields]
            for parts in islice(product(*choices), MAX_LOCKS + 1):
                names.add(template.format_map(dict(zip(fields, parts, strict=True))))
        if len(names) > MAX_LOCKS:
            raise InvalidInput(f"the input needs more than the limit of {MAX_LOCKS:,} locks")
        if any(len(name.encode()) > MAX_KEY_BYTES for name in names):
            raise InvalidInput(f"a lock's name is longer than the limit of {MAX_KEY_BYTES} bytes")
        return tuple(sorted(names))


def _parts(value: object, label: str) -> set[str]:
    values = value if isinstance(value, list | tuple | set | frozenset | deque) else [value]
    return {key_part(each, label) for each in values if each is not None}
