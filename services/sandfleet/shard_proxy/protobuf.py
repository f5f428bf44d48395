"""Reads and replaces one field of a protobuf message by its numbers, which needs no schema. Pure."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10


class _Field(NamedTuple):
    number: int
    content: bytes | None
    """None unless it is a string, bytes or a message."""
    encoded: bytes


def values_at(message: bytes, path: Sequence[int]) -> list[bytes]:
    """Of a field that is not repeated, the last counts. Raises ValueError for a malformed message."""
    if not path:
        return [message]
    inner = [content for number, content, _ in _fields(message) if number == path[0] and content is not None]
    return [value for content in inner for value in values_at(content, path[1:])]


def replaced_at(message: bytes, path: Sequence[int], value: bytes) -> bytes:
    if not path:
        return value
    parts = []
    for number, content, encoded in _fields(message):
        if number == path[0] and content is not None:
            content = replaced_at(content, path[1:], value)
            encoded = _varint(number << 3 | _DELIMITED) + _varint(len(content)) + content
        parts.append(encoded)
    return b"".join(parts)


def _fields(message: bytes) -> Iterator[_Field]:
    start = 0
    while start < len(message):
        tag, end = _read_varint(message, start)
        kind, content = tag & 7, None
        if kind == _VARINT:
            _, end = _read_varint(message, end)
        elif kind == _DELIMITED:
            length, end = _read_varint(message, end)
            content, end = message[end : end + length], end + length
        elif kind in _FIXED_BYTES:
            end += _FIXED_BYTES[kind]
        else:
            raise ValueError(f"protobuf has no wire type {kind}")
        if end > len(message):
            raise ValueError("a protobuf field is cut short")
        yield _Field(tag >> 3, content, message[start:end])
        start = end


def _read_varint(message: bytes, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[start : start + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("a protobuf number does not end")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
