"""A user's function, and what its signature says."""

import inspect
from collections.abc import Callable, Iterable
from types import SimpleNamespace, UnionType
from typing import Any, Literal, Never, NoReturn, Union, get_args, get_origin, get_type_hints

from sagas.core.errors import DefinitionError
from sagas.definition.outcomes import Accepted, Done, NotDone, Rejected, TryAgain, Unknown

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Handler:
    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise DefinitionError(f"{function!r} is not a function; options are given by keyword")
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise DefinitionError(f"{self.name} is a generator, so calling it would do nothing")
        self._signature = inspect.signature(function)
        self.parameters = tuple(self._signature.parameters)
        for parameter in self._signature.parameters.values():
            if parameter.kind not in _BY_NAME:
                raise DefinitionError(
                    f"{self.name} takes {parameter} ({parameter.kind.description}); a handler "
                    "names each thing that it needs"
                )

    def accepts_none(self, parameter: str) -> bool:
        annotation = self._signature.parameters[parameter].annotation
        return annotation is not inspect.Parameter.empty and any(
            each in (Any, object, type(None))
            or (get_origin(each) is Literal and None in get_args(each))
            for each in alternatives(self._resolve(annotation, extras=False))
        )

    def annotation(self, parameter: str) -> Any:
        annotation = self._signature.parameters[parameter].annotation
        return Any if annotation is inspect.Parameter.empty else self._resolve(annotation, True)

    def has_default(self, parameter: str) -> bool:
        return self._signature.parameters[parameter].default is not inspect.Parameter.empty

    def result_type(self) -> Any:
        """The return annotation without the outcomes, which are not results."""
        if self._signature.return_annotation is inspect.Signature.empty:
            return Any
        results = [
            get_args(each)[0] if get_origin(each) is Done else each
            for each in alternatives(self._resolve(self._signature.return_annotation, extras=True))
            if each not in (Accepted, Rejected, TryAgain, Unknown, NotDone, NoReturn, Never)
        ]
        return Union[tuple(results)] if results and Done not in results else Any  # noqa: UP007

    def _resolve(self, annotation: object, extras: bool) -> Any:
        # One at a time: annotations that the engine does not read need not exist at run time.
        holder = SimpleNamespace(__annotations__={"hint": annotation})
        namespace = getattr(inspect.unwrap(self.function), "__globals__", {})
        try:
            return get_type_hints(holder, namespace, include_extras=extras)["hint"]
        except NameError as error:
            raise DefinitionError(
                f"an annotation of {self.name} cannot be read ({error}); define or import that "
                "type at module level, before the handler"
            ) from None


def alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def taking(
    names: Iterable[str], call: Callable[[dict[str, Any]], Any], name: str, returns: Any = Any
) -> Callable[..., Any]:
    """A handler that the engine makes, which names these things."""

    def handler(**values: Any) -> Any:
        return call(values)

    parameters = [
        inspect.Parameter(each, inspect.Parameter.KEYWORD_ONLY, annotation=Any)
        for each in dict.fromkeys(names)
    ]
    vars(handler).update(__signature__=inspect.Signature(parameters, return_annotation=returns))
    handler.__name__ = name
    return handler
