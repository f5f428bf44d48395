"""Frames of a Connect stream in JSON: a flag byte, a length of four bytes, then one object."""

import struct
from collections.abc import Mapping
from typing import Any

import orjson

STREAM_CONTENT_TYPE = "application/connect+json"
HEADER = struct.Struct(">BI")
END_FLAG = 2


def frame(message: Mapping[str, Any], flags: int = 0) -> bytes:
    body = orjson.dumps(message)
    return HEADER.pack(flags, len(body)) + body


def end_frame(code: str | None = None, message: str = "") -> bytes:
    """A stream's HTTP status is always 200, so its last frame holds the error, if there is one."""
    return frame({"error": {"code": code, "message": message}} if code else {}, END_FLAG)
