"""One OpenTelemetry trace for each run, in a process that has set up OpenTelemetry."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from hashlib import sha256
from importlib import import_module
from types import ModuleType

from sagas.core.events import Answer, Outcome

Finish = Callable[[Answer], None]
_UNTRACED = nullcontext(lambda answer: None)


def in_use() -> bool:
    if "opentelemetry.trace" not in sys.modules:
        return False
    return not isinstance(_api().get_tracer_provider(), _api().ProxyTracerProvider)


@cache
def _api() -> ModuleType:
    return import_module("opentelemetry.trace")  # waits, if another thread is still importing it


@contextmanager
def starting(saga: str) -> Iterator[str]:
    """Gives the traceparent that the new runs keep."""
    if not in_use():
        yield ""
        return
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    with trace.get_tracer("sagas").start_as_current_span(
        f"start {saga}",
        kind=trace.SpanKind.PRODUCER,
        record_exception=False,
        set_status_on_exception=False,
    ):
        TraceContextTextMapPropagator().inject(carrier := dict[str, str]())
        yield carrier.get("traceparent", "")


def attempt(
    name: str, parent: str, run_id: str, operation: str, number: int
) -> AbstractContextManager[Finish]:
    return _span(name, parent, run_id, operation, number) if in_use() else _UNTRACED


@contextmanager
def _span(name: str, parent: str, run_id: str, operation: str, number: int) -> Iterator[Finish]:
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    # A run that was started without a trace still gets just one.
    digest = sha256(run_id.encode()).hexdigest()
    carrier = {"traceparent": parent or f"00-{digest[:32]}-{digest[32:48]}-01"}
    attributes: dict[str, str | int] = {
        "saga.run_id": run_id,
        "saga.operation": operation,
        "saga.attempt": number,
    }
    # An exception's text may quote a payload.
    with trace.get_tracer("sagas").start_as_current_span(
        name,
        TraceContextTextMapPropagator().extract(carrier),
        trace.SpanKind.CONSUMER,
        attributes,
        record_exception=False,
        set_status_on_exception=False,
    ) as span:

        def finish(answer: Answer) -> None:
            span.set_attribute("saga.outcome", answer.outcome.value)
            if answer.outcome in (Outcome.UNKNOWN, Outcome.UNBOUND):
                span.set_status(trace.StatusCode.ERROR)

        yield finish
