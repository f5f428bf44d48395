"""JSON from an API server, which allows far deeper nesting than Python's parsers do."""

import re
from typing import Any

import orjson

MAX_DEPTH = 300
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[\[\]{}]')


def decode(body: bytes) -> Any:
    """One absurdly nested object must not make a whole list unreadable, so its depths become null."""
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError:
        return orjson.loads(_without_depths(body))


def _without_depths(body: bytes) -> bytes:
    kept, resume_at, depth = [], 0, 0
    for found in _STRING_OR_BRACKET.finditer(body):
        if found[0] in (b"[", b"{"):
            depth += 1
            if depth == MAX_DEPTH:
                kept += [body[resume_at : found.start()], b"null"]
        elif found[0] in (b"]", b"}"):
            if depth == MAX_DEPTH:
                resume_at = found.end()
            depth -= 1
    return b"".join([*kept, body[resume_at:]])
