"""What the standard `OTEL_*` variables ask for."""

from collections.abc import Mapping

_OTLP_BY_PROTOCOL = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def wanted_exporters(variables: Mapping[str, str]) -> list[str]:
    """By their entry points' names. Unlike the SDK, we export nothing until a variable says where to."""

    def otlp(setting: str) -> str:
        prefix = "OTEL_EXPORTER_OTLP"
        return (
            variables.get(f"{prefix}_TRACES_{setting}") or variables.get(f"{prefix}_{setting}", "")
        ).strip()

    if variables.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    listed = variables.get("OTEL_TRACES_EXPORTER", "").strip().lower() or ("otlp" if otlp("ENDPOINT") else "")
    protocol = otlp("PROTOCOL").lower() or "http/protobuf"
    names = [name for part in listed.split(",") if (name := part.strip()) not in ("", "none")]
    return [
        _OTLP_BY_PROTOCOL.get(protocol, f"otlp over {protocol}") if name == "otlp" else name for name in names
    ]
