"""Spans that OpenTelemetry records."""

import contextlib
import functools
from collections.abc import Iterator

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from sandfleet.tracing.spans import CURRENT, HEADER, Kind, Span

MAX_ATTRIBUTE_CHARS = 256

_W3C = TraceContextTextMapPropagator()


class _RecordedSpan(Span):
    def __init__(self, recorded: trace.Span) -> None:
        self._recorded = recorded
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, trace.set_span_in_context(recorded))
        self._traceparent = carrier.get(HEADER)

    def describe(self, **about: str | int | None) -> None:
        for name, value in about.items():
            if value is not None:
                self._set(f"sandfleet.{name}", value)

    def describe_http(self, method: str, path: str, status: int) -> None:
        self._set("http.request.method", method)
        self._set("url.path", path.partition("?")[0])
        self._set("http.response.status_code", status)

    def fail(self, code: str) -> None:
        self._set("error.type", code)
        self._recorded.set_status(trace.StatusCode.ERROR)

    def traceparent(self) -> str | None:
        return self._traceparent

    def end(self) -> None:
        self._traceparent = None
        self._recorded.end()

    def _set(self, name: str, value: str | int) -> None:
        if self._recorded.is_recording():
            self._recorded.set_attribute(
                name, value if isinstance(value, int) else value[:MAX_ATTRIBUTE_CHARS]
            )


class Tracer:
    def __init__(self, provider: trace.TracerProvider) -> None:
        self._tracer = provider.get_tracer("sandfleet")

    @contextlib.contextmanager
    def span(self, name: str, parent: str | None, kind: Kind) -> Iterator[Span]:
        """Without a `parent`, it is under the program's own current span, if there is one."""
        context = _W3C.extract({HEADER: parent}, Context()) if parent else None
        span = _RecordedSpan(self._tracer.start_span(name, context, trace.SpanKind[kind.upper()]))
        # Not by a token: an async generator may be closed in another context than it began in.
        outer = CURRENT.get()
        CURRENT.set(span)
        try:
            yield span
        except Exception as error:
            code = getattr(error, "code", None)
            span.fail(str(code) if isinstance(code, str) else type(error).__name__)
            raise
        finally:
            CURRENT.set(outer)
            span.end()


def programs_own_tracer() -> Tracer | None:
    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider) else _tracer_of(provider)


_tracer_of = functools.cache(Tracer)
