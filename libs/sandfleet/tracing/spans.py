"""Spans, and the W3C `traceparent` that carries a trace to the next process.

A span holds ids, names and error codes. Never give it a body, a header, a query or an error's message,
any of which may hold a secret.
"""

import functools
import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal, Self

from sandfleet.tracing.variables import wanted_exporters

if TYPE_CHECKING:
    from sandfleet.tracing.tracer import Tracer

HEADER = "traceparent"

Kind = Literal["internal", "client", "server"]


class Span:
    """What the traced code may say of its work. This one drops it, for work that is not traced."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def describe(self, **about: str | int | None) -> None:
        """Sets the attribute `sandfleet.<name>` for each that is not None."""

    def describe_http(self, method: str, path: str, status: int) -> None:
        pass

    def fail(self, code: str) -> None:
        pass

    def traceparent(self) -> str | None:
        """None once it has ended, so that a task which outlives the span adds nothing to its trace."""
        return None


UNTRACED = Span()
CURRENT = ContextVar("span", default=UNTRACED)

_tracer: "Tracer | None" = None
_is_service = False


def start_for_service(name: str) -> None:
    global _tracer, _is_service
    _tracer, _is_service = _exporting(name), True


def start_for_client() -> None:
    """Joins the program's own tracing, even if that was set up late. Without any, the variables decide."""
    global _tracer
    if _is_service:
        return
    if "opentelemetry.trace" in sys.modules:
        from sandfleet.tracing.tracer import programs_own_tracer

        if own := programs_own_tracer():
            _tracer = own
            return
    _tracer = _exporting("client")


def span(name: str, parent: str | None = None, kind: Kind = "internal") -> AbstractContextManager[Span]:
    """A span under the `parent` that came with a message, or under the current span, or in a new trace."""
    return _tracer.span(name, parent or traceparent(), kind) if _tracer else UNTRACED


def child(name: str, parent: str | None = None, kind: Kind = "internal") -> AbstractContextManager[Span]:
    """The same, but it never begins a trace."""
    if _tracer and (parent := parent or traceparent()):
        return _tracer.span(name, parent, kind)
    return UNTRACED


def traceparent() -> str | None:
    return CURRENT.get().traceparent()


def headers() -> dict[str, str] | None:
    """For a message whose receiver is to carry the trace on."""
    current = traceparent()
    return {HEADER: current} if current else None


def parent_in(received: Mapping[str, str] | None) -> str | None:
    """NATS's headers are case-sensitive, and Go's clients capitalise this one."""
    return (received.get(HEADER) or received.get("Traceparent")) if received and _tracer else None


@functools.cache
def _exporting(name: str) -> "Tracer | None":
    if not (exporters := wanted_exporters(os.environ)):
        return None
    from sandfleet.tracing.exporting import exporting_tracer

    return exporting_tracer(f"sandfleet-{name}", exporters)
