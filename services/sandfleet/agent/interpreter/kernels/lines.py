"""The lines that answer /execute, made from Jupyter's messages."""

import json
import re
import time
from typing import Any

DATA_MIME_TYPE = "application/vnd.sandfleet.data+json"
CHART_MIME_TYPE = "application/vnd.sandfleet.chart+json"
QUEUED_MESSAGES = 16  # At each end of a kernel's output.
_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    DATA_MIME_TYPE: "data",
    CHART_MIME_TYPE: "chart",
}
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def line(kind: str, **fields: object) -> bytes:
    """In ASCII, because the Python SDK also splits lines at Unicode's separators."""
    return json.dumps({"type": kind, **fields}, separators=(",", ":")).encode() + b"\n"


END = line("end_of_execution")
KEEPALIVE = line("keepalive")


def error_line(name: str, value: str, traceback: str = "") -> bytes:
    return line("error", name=name, value=value, traceback=traceback)


def line_for(kind: str, content: dict[str, Any]) -> bytes:
    """Empty for a message that the SDKs have no use for."""
    match kind:
        case "execute_input":
            return line("number_of_executions", execution_count=content.get("execution_count"))
        case "stream":
            return line(content["name"], text=content["text"], timestamp=time.time_ns())
        case "error":
            traceback = _COLOUR.sub("", "\n".join(content.get("traceback") or ()))
            return error_line(content.get("ename", "Error"), content.get("evalue", ""), traceback)
        case "execute_result" | "display_data" | "update_display_data" if content.get("data"):
            return line("result", is_main_result=kind == "execute_result", **_formats(content["data"]))
    return b""


def _formats(data: dict[str, Any]) -> dict[str, Any]:
    known = {_FORMATS[mime_type]: value for mime_type, value in data.items() if mime_type in _FORMATS}
    extra = {mime_type: value for mime_type, value in data.items() if mime_type not in _FORMATS}
    return known | {"extra": extra} if extra else known
