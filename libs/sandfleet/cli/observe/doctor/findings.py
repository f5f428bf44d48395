"""What a check reports."""

import re
from collections.abc import Sequence
from enum import StrEnum

from sandfleet.messages.base import Model

NAMED_AT_MOST = 6


class Verdict(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"
    UNCHECKED = "unchecked"


class Finding(Model):
    """One row of `sandfleet doctor`."""

    check: str
    verdict: Verdict
    found: str
    advice: str | None = None


def ok(check: str, found: str) -> Finding:
    return Finding(check=check, verdict=Verdict.OK, found=found)


def warning(check: str, found: str, advice: str) -> Finding:
    return Finding(check=check, verdict=Verdict.WARNING, found=found, advice=advice)


def failed(check: str, found: str, advice: str) -> Finding:
    return Finding(check=check, verdict=Verdict.FAILED, found=found, advice=advice)


def unchecked(check: str, found: str, advice: str | None = None) -> Finding:
    return Finding(check=check, verdict=Verdict.UNCHECKED, found=found, advice=advice)


def some(names: Sequence[str]) -> str:
    rest = len(names) - NAMED_AT_MOST
    return ", ".join(names[:NAMED_AT_MOST]) + (f" and {rest} more" if rest > 0 else "")


def version_numbers(version: str) -> tuple[int, ...]:
    """Returns the numbers in a version such as `v1.30.2-eks-1`, or none if it is no version."""
    match = re.match(r"v?(\d+(?:\.\d+)+)", version)
    return tuple(map(int, match[1].split("."))) if match else ()
