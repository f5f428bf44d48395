"""Durations as Go and kubectl write them."""

import re

_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?)\s*([muµn]?s|[dhm])\s*")


def parse_duration(text: str) -> float:
    """Seconds from 90, 90s, 10m, 1h30m or 2d."""
    plain = text.strip().lower()
    plain += "s" if re.fullmatch(r"[0-9.]+", plain) else ""
    if not plain or _PART.sub("", plain):
        raise ValueError(f"{text[:80]!r} is not a duration such as 90s, 10m or 1h30m")
    return sum(float(count) * _UNIT_SECONDS[unit] for count, unit in _PART.findall(plain))
