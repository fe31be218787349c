"""A user's function, and what its signature says."""

import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from contextlib import AsyncContextDecorator, ContextDecorator
from functools import partial
from pathlib import Path
from traceback import walk_tb
from types import FrameType, SimpleNamespace, UnionType
from typing import Any, Literal, Never, NoReturn, Union, get_args, get_origin, get_type_hints

from sagas.core.errors import DefinitionError
from sagas.definition.celery_tasks import ExistingTask, is_task
from sagas.definition.frames import package_of
from sagas.definition.outcomes import NOT_RESULTS, Done

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_PLUMBING = ("sagas", "celery", "asyncio", "anyio", "asgiref", "concurrent")
# What a call returns when its work is still to be done, by whoever iterates or enters it.
LAZY = (Generator, AsyncGenerator, map, ContextDecorator, AsyncContextDecorator)
# The user's own code, even where it is installed like a library.
HANDLER_PACKAGES: set[str] = set()


class Handler:
    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise DefinitionError(f"{function!r} is not a function; options are given by keyword")
        self.task = ExistingTask(function) if is_task(function) else None
        function = self.task.function if self.task else function
        self.function, layers = function, list(_layers(function))
        self.body = layers[-1]  # the function that the user wrote
        self.is_async = any(map(inspect.iscoroutinefunction, (function, self.body)))
        HANDLER_PACKAGES.add(str(getattr(self.body, "__module__", "")).partition(".")[0])
        named = next(each for each in layers if type(each) is not partial or vars(each))
        self.name: str = getattr(named, "__name__", type(named).__name__)
        if is_generator(function):
            raise DefinitionError(f"{self.name} is a generator, so calling it would do nothing")
        if self.task and self.name == "run":  # of a class
            self.name = self.task.name.rpartition(".")[2]
        self._signature = self.task.signature() if self.task else inspect.signature(function)
        self._locals = _locals_around(self.body)
        self._is_decorated = any(hasattr(each, "__wrapped__") for each in layers)
        if self.task:
            self._is_decorated = self.task.may_convert_arguments
        fixed = {name for each in layers if isinstance(each, partial) for name in each.keywords}
        self.parameters = tuple(name for name in self._signature.parameters if name not in fixed)
        for parameter in self._signature.parameters.values():
            if parameter.kind not in _BY_NAME:
                raise DefinitionError(
                    f"{self.name} takes {parameter} ({parameter.kind.description}); a handler "
                    "names each thing that it needs"
                )

    def place(self, error: BaseException) -> str:
        """The line of this handler from which the error came, as the end of a sentence."""
        frames = [
            (frame.f_code, line)
            for frame, line in walk_tb(error.__traceback__)
            if package_of(frame) not in _PLUMBING
        ]
        own = [each for each in frames if each[0] is getattr(self.body, "__code__", None)]
        for code, line in own or frames:
            return f" at {Path(code.co_filename).name}:{line}"
        return ""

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

    def declared_type(self, parameter: str) -> Any:
        """What the function is certain to expect, which is Any where that cannot be known."""
        if self._is_decorated:  # a decorator may convert the arguments, as `validate_call` does
            return Any
        try:
            kind = self.annotation(parameter)
            return kind | None if self._signature.parameters[parameter].default is None else kind
        except Exception:  # a postponed annotation is any expression
            return Any

    def has_default(self, parameter: str) -> bool:
        return self._signature.parameters[parameter].default is not inspect.Parameter.empty

    def is_optional(self, parameter: str) -> bool:
        """A task has other callers, and keeps its default for what the saga does not have."""
        return self.task is not None and self.has_default(parameter)

    def result_type(self) -> Any:
        """The return annotation without the outcomes, which are not results."""
        results = [result for kind in self._returned() for result in _results_in(kind)]
        return Union[tuple(results)] if results else Any  # noqa: UP007

    def may_return(self, outcome: type) -> bool:
        """Whether its annotation says so."""
        return any(_is_a(kind, outcome) for kind in self._returned())

    def succeeds_only_with(self, outcome: type) -> bool:
        results = [kind for kind in self._returned() if _results_in(kind)]
        return bool(results) and all(_is_a(kind, outcome) for kind in results)

    def _returned(self) -> tuple[Any, ...]:
        if self._signature.return_annotation is inspect.Signature.empty:
            return ()
        return alternatives(self._resolve(self._signature.return_annotation, extras=True))

    def _resolve(self, annotation: object, extras: bool) -> Any:
        # One at a time: annotations that the engine does not read need not exist at run time.
        holder = SimpleNamespace(__annotations__={"hint": annotation})
        namespace = getattr(self.body, "__globals__", {})
        try:
            return get_type_hints(holder, namespace, self._locals, include_extras=extras)["hint"]
        except NameError as error:
            if self.task:  # which Celery runs without ever reading them
                return Any
            raise DefinitionError(
                f"an annotation of {self.name} cannot be read ({error}); define or import that "
                "type before the handler"
            ) from None


def alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def is_generator(function: object) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def _is_a(kind: Any, classes: type | tuple[type, ...]) -> bool:
    origin = get_origin(kind) or kind
    return isinstance(origin, type) and issubclass(origin, classes)


def _results_in(kind: Any) -> list[Any]:
    if kind in (NoReturn, Never) or _is_a(kind, NOT_RESULTS):
        return []
    if not _is_a(kind, Done):
        return [kind]
    origin = get_origin(kind) or kind
    bases = [kind, *getattr(origin, "__orig_bases__", ())]
    return [next((get_args(each)[0] for each in bases if get_args(each)), Any)]


def _layers(function: Any) -> Iterator[Any]:
    """Through decorators, partials and callable objects, from the outside in."""
    yield function
    if hasattr(function, "__wrapped__"):
        yield from _layers(function.__wrapped__)
    elif isinstance(function, partial):
        yield from _layers(function.func)
    elif not inspect.isroutine(function):
        yield from _layers(type(function).__call__)


def _locals_around(function: Any) -> dict[str, Any]:
    """A postponed annotation may name a type of the function in which the handler is defined."""
    found: dict[str, Any] = {}
    name = getattr(function, "__qualname__", "")
    frame: FrameType | None = sys._getframe() if "<locals>" in name else None
    while frame:
        if name.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            found = dict(frame.f_locals) | found
        frame = frame.f_back
    return found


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
