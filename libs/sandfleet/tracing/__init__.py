"""OpenTelemetry traces. While tracing is off, OpenTelemetry is not even imported."""

from sandfleet.tracing.spans import (
    HEADER,
    Span,
    child,
    headers,
    parent_in,
    span,
    start_for_client,
    start_for_service,
    traceparent,
)

__all__ = [
    "HEADER",
    "Span",
    "child",
    "headers",
    "parent_in",
    "span",
    "start_for_client",
    "start_for_service",
    "traceparent",
]
