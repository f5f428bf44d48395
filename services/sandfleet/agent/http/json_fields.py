"""Checked access to the fields of a JSON request. An error names the field and never quotes its value."""

import base64
from typing import Any, Self, TypeVar

import orjson

from sandfleet.agent.http.errors import invalid

Json = dict[str, Any]
T = TypeVar("T")


class Fields:
    """As in protobuf's JSON, a field that is absent or null has its type's empty value."""

    def __init__(self, values: Json, prefix: str = "") -> None:
        self._values = values
        self._prefix = prefix

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        try:
            values = orjson.loads(body or b"{}")
        except orjson.JSONDecodeError:
            values = None
        if not isinstance(values, dict):
            raise invalid("the request must be one JSON object in UTF-8")
        return cls(values)

    def has(self, name: str) -> bool:
        return self._values.get(name) is not None

    def part(self, name: str) -> "Fields":
        return Fields(self._typed(name, {}, "an object"), f"{self._prefix}{name}.")

    def flag(self, name: str, *, default: bool = False) -> bool:
        return self._typed(name, default, "true or false")

    def number(self, name: str, maximum: int = 2**32 - 1) -> int:
        value = self._typed(name, 0, "a whole number")
        if not 0 <= value <= maximum:
            raise invalid(f"{self._prefix}{name} must be from 0 to {maximum}")
        return value

    def text(self, name: str, *, required: bool = False) -> str:
        value = self._typed(name, "", "a string")
        if required and not value:
            raise invalid(f"{self._prefix}{name} is required")
        self._check_strings(name, value)
        return value

    def texts(self, name: str) -> list[str]:
        values: list[str] = self._typed(name, [], "an array")
        self._check_strings(name, *values)
        return values

    def mapping(self, name: str) -> dict[str, str]:
        values: dict[str, str] = self._typed(name, {}, "an object")
        self._check_strings(name, *values, *values.values())
        return values

    def variables(self, name: str) -> dict[str, str]:
        values = self.mapping(name)
        if any(not key or "=" in key for key in values):
            raise invalid(f"a name in {self._prefix}{name} is empty or holds '='")
        return values

    def binary(self, name: str) -> bytes:
        text = self._typed(name, "", "a string")
        try:
            return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
        except ValueError:
            raise invalid(f"{self._prefix}{name} must be base64") from None

    def _typed(self, name: str, default: T, description: str) -> T:
        value: T = self._values[name] if self.has(name) else default
        if type(value) is not type(default):
            raise invalid(f"{self._prefix}{name} must be {description}")
        return value

    def _check_strings(self, name: str, *values: object) -> None:
        if not all(isinstance(value, str) and "\0" not in value for value in values):
            raise invalid(f"{self._prefix}{name} must hold only text with no NUL character")
