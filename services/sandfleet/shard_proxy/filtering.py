"""Drops other shards' objects from a JSON answer as it streams by, holding one object at a time. Pure."""

import re
from typing import Any

import orjson
from prometheus_client import Counter

from sandfleet.kube import Json
from sandfleet.kube.decoding import decode
from sandfleet.shard_proxy.narrowing import Keeps

MAX_OBJECT_BYTES = 32 << 20

OBJECTS = Counter("sandfleet_shard_proxy_objects", "Objects judged by their namespace.", ["result"])
_JUDGED = {True: OBJECTS.labels("kept"), False: OBJECTS.labels("dropped")}

# Stops at a bracket, or at a string whose end has not arrived.
_UP_TO_A_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL)
_LAST_KEY = re.compile(rb'"(items|rows|metadata)"\s*:\s*\Z')


class Unreadable(Exception):
    """The answer cannot be judged, so the rest of it must not be passed on."""


class ListFilter:
    """For a list or a Table. What it keeps, it keeps byte for byte."""

    def __init__(self, keeps: Keeps) -> None:
        self._keeps = keeps
        self._buffer = bytearray()
        self._scanned = 0
        self._depth = 0
        self._field = b""
        """The list's field that is being read, if it is one that needs work."""
        self._separator = b""
        self._is_complete = False

    def feed(self, chunk: bytes) -> list[bytes]:
        buffer, passed = self._buffer, []
        buffer += chunk
        start, position = 0, self._scanned
        while True:
            skipped = _UP_TO_A_BRACKET.match(buffer, position)
            assert skipped
            position = skipped.end()
            if position == len(buffer) or buffer[position] == ord('"'):
                break
            opens = buffer[position] in b"[{"
            outside = self._depth if opens else self._depth - 1
            self._depth += 1 if opens else -1
            position += 1
            if outside < 2 or (outside == 2 and self._field in (b"items", b"rows")):
                passed.append(self._take(bytes(buffer[start:position]), outside, opens=opens))
                start = position
        del buffer[:start]
        self._scanned = position - start
        _check_size(buffer)
        return passed

    def finish(self) -> list[bytes]:
        if not self._is_complete or self._buffer.strip():
            raise Unreadable("the list is not one whole JSON object")
        return [b"\n"]

    def _take(self, text: bytes, depth: int, *, opens: bool) -> bytes:
        """`text` ends with a bracket, outside of which the nesting is `depth`."""
        if depth < 1:
            self._is_complete = depth == 0 and not opens
            return text
        if depth == 2:
            return b"" if opens else self._element(b"{" + text)
        if opens:
            key = _LAST_KEY.search(text[:-1])
            self._field, self._separator = key[1] if key else b"", b""
        elif self._field == b"metadata":
            metadata = _parse(b"{" + text)
            metadata.pop("remainingItemCount", None)  # It counts other shards' objects too.
            return orjson.dumps(metadata)[1:]
        return text

    def _element(self, text: bytes) -> bytes:
        element = _parse(text)
        if not _judge(self._keeps, element.get("object") if self._field == b"rows" else element):
            return b""
        separator, self._separator = self._separator, b","
        return separator + text


class WatchFilter:
    """Gives whole events, each on a line. Bookmarks and errors always pass."""

    def __init__(self, keeps: Keeps) -> None:
        self._keeps = keeps
        self._unfinished = bytearray()
        self._unsent_columns: list[Json] | None = None

    def feed(self, chunk: bytes) -> list[bytes]:
        finished, newline, rest = chunk.rpartition(b"\n")
        lines = []
        if newline:
            lines = (bytes(self._unfinished) + finished).split(b"\n")
            self._unfinished.clear()
        self._unfinished += rest
        _check_size(self._unfinished)
        return [event + b"\n" for line in lines if line.strip() and (event := self._event(line))]

    def finish(self) -> list[bytes]:
        return self.feed(b"\n")

    def _event(self, line: bytes) -> bytes | None:
        event = _parse(line)
        if event.get("type") in ("BOOKMARK", "ERROR"):
            return line
        obj = event.get("object")
        if isinstance(obj, dict) and obj.get("kind") == "Table" and _is_meta(obj):
            return self._table_event(event, obj)
        return line if _judge(self._keeps, obj) else None

    def _table_event(self, event: Json, table: Json) -> bytes | None:
        # Only the first event names the columns, and it may be another shard's.
        columns = table.get("columnDefinitions") or self._unsent_columns
        rows = [row for row in table.get("rows") or () if _judge(self._keeps, row.get("object"))]
        self._unsent_columns = None if rows else columns
        table |= {"columnDefinitions": columns, "rows": rows}
        return orjson.dumps(event) if rows else None


def _is_meta(obj: Json) -> bool:
    """A custom resource may be called Table too."""
    return str(obj.get("apiVersion")).startswith("meta.k8s.io/")


def _parse(text: bytes) -> Json:
    try:
        parsed = decode(text)
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise Unreadable("part of the answer is not a JSON object")
    return parsed


def _judge(keeps: Keeps, obj: Any) -> bool:
    if not isinstance(obj, dict) or not isinstance(obj.get("metadata"), dict):
        raise Unreadable("an object in the answer has no metadata")
    is_kept = keeps(obj["metadata"])
    _JUDGED[is_kept].inc()
    return is_kept


def _check_size(held: bytearray) -> None:
    if len(held) > MAX_OBJECT_BYTES:
        raise Unreadable(f"an object in the answer exceeds {MAX_OBJECT_BYTES >> 20} MiB")
