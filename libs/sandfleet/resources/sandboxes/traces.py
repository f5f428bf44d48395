"""How a request's trace reaches the services that carry the request out: by a note on the Sandbox."""

import contextlib

from sandfleet import tracing
from sandfleet.kube import Json
from sandfleet.resources.names import TRACE_ANNOTATION
from sandfleet.resources.sandboxes.sandbox import Sandbox

# Later work on the sandbox has other causes.
TRACED_SECONDS = 300


def with_trace(patch: Json, sandbox: Sandbox, now: float) -> Json:
    """The same patch while nothing is traced."""
    if not (current := tracing.traceparent()):
        return patch
    note = f"{current} {sandbox.generation + ('spec' in patch)} {now + TRACED_SECONDS:.0f}"
    metadata = patch.get("metadata", {})
    annotations = metadata.get("annotations", {}) | {TRACE_ANNOTATION: note}
    return patch | {"metadata": metadata | {"annotations": annotations}}


def trace_of(sandbox: Sandbox | None, now: float) -> str | None:
    """The `traceparent` of the request that last changed it, unless its spec has changed since."""
    if sandbox and sandbox.trace:
        with contextlib.suppress(ValueError):
            parent, generation, until = sandbox.trace.split()
            if sandbox.generation <= int(generation) and now <= int(until):
                return parent
    return None
