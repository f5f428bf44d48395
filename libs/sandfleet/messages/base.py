"""What all JSON bodies share."""

import math
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

# With its offset, a valid time can lie outside the years that `datetime` holds.
_YEAR_9999 = 253_370_764_800


class Model(BaseModel):
    """camelCase on the wire, snake_case in Python. Unknown fields are ignored, so releases can mix."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )

    def encode(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_none=True)

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


def format_time(seconds: float) -> str:
    """RFC 3339 in whole seconds, as Kubernetes writes it."""
    return _format_whole(math.floor(round(seconds, 6)))


@lru_cache(maxsize=64)
def _format_whole(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def format_precise_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def moment(seconds: float | None) -> datetime | None:
    """Returns the time in UTC for seconds since the epoch."""
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def parse_time(text: str | None) -> float | None:
    """Seconds since the epoch, or None for anything that is not an RFC 3339 time."""
    if not text:
        return None
    try:
        seconds = datetime.fromisoformat(text.upper()).timestamp()
    except ValueError:
        return None
    return seconds if 1 <= seconds <= _YEAR_9999 else min(max(seconds, 1), _YEAR_9999)
