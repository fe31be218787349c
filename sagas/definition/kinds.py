"""Whether a value of one annotation may be of another.

A false alarm would stop a program that works. So two types fit if any value could be of both, and
so does whatever is not understood here.
"""

from collections import abc, deque
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import RootModel, SecretBytes, SecretStr

from sagas.definition.fields import is_model

MAX_DEPTH = 6  # an alias may refer to itself
_PROMOTED = {float: (int,), complex: (int, float), bytes: (bytearray,)}
_LISTS = (list, set, frozenset, deque, abc.Sequence, abc.MutableSequence, abc.Set, abc.MutableSet)
_LISTS += (abc.Collection, abc.Iterable)  # type: ignore[assignment]
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)


class _Kind(NamedTuple):
    """One alternative of an annotation. `object` stands for all that is not understood."""

    cls: type
    arguments: tuple[Any, ...] = ()


def may_take(wanted: Any, given: Any, depth: int = 0) -> bool:
    if wanted is NoneType and not depth:  # any result may be missing
        return True
    with suppress(Exception):  # a class may refuse to be compared, as a protocol does
        return depth > MAX_DEPTH or any(
            _overlap(one, other, depth) for one in _kinds(wanted) for other in _kinds(given)
        )
    return True


def _overlap(wanted: _Kind, given: _Kind, depth: int) -> bool:
    if not _classes_overlap(wanted.cls, given.cls):
        return False
    if wanted.cls in _MAPPINGS and given.cls in _MAPPINGS:
        pairs = zip(wanted.arguments, given.arguments, strict=False)
        return all(may_take(one, other, depth + 1) for one, other in pairs)
    return may_take(_element(wanted), _element(given), depth + 1)


def _classes_overlap(wanted: type, given: type) -> bool:
    if issubclass(given, (wanted, *_PROMOTED.get(wanted, ()))) or issubclass(wanted, given):
        return True
    if (wanted.__module__, wanted.__qualname__) == (given.__module__, given.__qualname__):
        return True  # its module was reloaded
    if given.__module__ == abc.__name__:
        return wanted.__module__ == abc.__name__  # a list is both a Sequence and Reversible
    # A subclass of a model may bring a mixin.
    return given.__module__ != "builtins" and any(
        _classes_overlap(wanted, each) for each in type.__subclasses__(given)
    )


def _kinds(annotation: Any, depth: int = 0) -> Iterator[_Kind]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if inner := _stands_for(annotation):
        for each in inner:
            yield from _kinds(each, depth + 1) if depth < MAX_DEPTH else [_Kind(object)]
        return
    cls = NoneType if annotation is None else origin or annotation
    if cls is Any or not isinstance(cls, type) or getattr(cls, "_is_protocol", False):
        yield _Kind(object)
    elif is_model(cls):
        generic = getattr(cls, "__pydantic_generic_metadata__", {}).get("origin")
        yield _Kind(generic or cls, _root_of(cls))
    elif hasattr(cls, "__get_pydantic_core_schema__") and cls not in (SecretStr, SecretBytes):
        yield _Kind(object)  # it may stand for another class, as EmailStr does for str
    elif issubclass(cls, dict) and hasattr(cls, "__total__"):  # a TypedDict
        yield _Kind(dict)
    else:
        yield _Kind(cls, arguments)
        if issubclass(cls, Enum):  # with `use_enum_values`, a field holds the member's value
            yield from (_Kind(type(each.value)) for each in cls)


def _root_of(model: Any) -> tuple[Any, ...]:
    return (model.model_fields["root"].annotation,) if issubclass(model, RootModel) else ()


def _stands_for(annotation: Any) -> tuple[Any, ...]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return arguments
    if origin is Annotated:
        return arguments[:1]
    if origin is Literal:
        return tuple(map(type, arguments))
    if type(annotation).__name__ == "NewType":
        return (annotation.__supertype__,)
    return (annotation.__value__,) if type(annotation).__name__ == "TypeAliasType" else ()


def _element(kind: _Kind) -> Any:
    if kind.cls is tuple and kind.arguments:
        return Union[tuple(each for each in kind.arguments if each is not ...)]  # noqa: UP007
    return kind.arguments[0] if kind.cls in _LISTS and kind.arguments else Any


def item_type(annotation: Any) -> Any:
    with suppress(Exception):
        items = [
            item_type(kind.arguments[0]) if issubclass(kind.cls, RootModel) else _element(kind)
            for kind in _kinds(annotation)
            if kind.cls is not NoneType
        ]
        return Union[tuple(items)]  # noqa: UP007
    return Any
