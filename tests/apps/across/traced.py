"""Writes spans to TEST_SPANS. As a program, it is a web request that starts a run."""

import os

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

if __name__ == "__main__":
    from tests.apps.across.main import defined

    with trace.get_tracer("web").start_as_current_span("POST /orders"):
        defined["remote"].start({"order_id": "o-1"})
else:
    file = open(os.environ["TEST_SPANS"], "a")  # noqa: SIM115
    exporter = ConsoleSpanExporter(out=file, formatter=lambda span: span.to_json(None) + "\n")
    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(SimpleSpanProcessor(exporter))
