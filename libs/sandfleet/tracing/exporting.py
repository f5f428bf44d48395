"""OpenTelemetry's SDK, which takes its endpoint, sampler and limits from the variables by itself."""

import logging
from collections.abc import Sequence
from importlib.metadata import entry_points, version

from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from sandfleet.tracing.tracer import Tracer

log = logging.getLogger("sandfleet.tracing")


def exporting_tracer(service: str, exporters: Sequence[str]) -> Tracer:
    """It leaves the global provider alone, which is the program's to set."""
    defaults = Resource.create({SERVICE_NAME: service, SERVICE_VERSION: version("sandfleet")})
    provider = TracerProvider(resource=defaults.merge(OTELResourceDetector().detect()))
    installed = entry_points(group="opentelemetry_traces_exporter")
    for name in exporters:
        if name in installed.names:
            provider.add_span_processor(BatchSpanProcessor(installed[name].load()()))
        else:
            # Not fatal: a platform may set these variables for every program.
            log.error(
                "no traces go to the exporter %r, which is not installed. "
                "Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, or install its package",
                name,
            )
    return Tracer(provider)
