"""From the options of `sandfleet search` to the search API's parameters."""

import re
import time
from collections.abc import Iterable
from datetime import UTC, datetime

import typer

from sandfleet.messages.durations import parse_duration
from sandfleet.resources.names import FUZZY_NAME_LABEL

SORT_KEYS = ("cluster", "namespace", "name", "created", "age", "resource_version")
_NAME_PART = re.compile(r"[A-Za-z0-9._:-]+")


def split(values: Iterable[str] | None, option: str) -> list[str]:
    """Returns the values of a flag that can be repeated, or given a list with commas."""
    parts = [part.strip() for value in values or () for part in value.split(",")]
    if "" in parts:  # An unset shell variable must not widen a search.
        raise typer.BadParameter("has an empty value", param_hint=option)
    return parts


def timestamp(text: str) -> str:
    """Parses a date, which is local unless it says otherwise, or a duration ago."""
    try:
        if re.match(r"\d{4}-", text):
            moment = datetime.fromisoformat(text).astimezone(UTC)
        else:
            moment = datetime.fromtimestamp(max(time.time() - parse_duration(text), 0), UTC)
    except (ValueError, OverflowError):
        raise typer.BadParameter(
            f"{text[:80]!r} is neither a duration (90m) nor a date (2026-01-31, 2026-01-31T12:00Z)"
        ) from None
    return moment.isoformat(timespec="seconds").replace("+00:00", "Z")


def order(keys: Iterable[str]) -> str:
    terms = []
    for written in keys:
        key, descending = written.removeprefix("-"), written.startswith("-")
        if key not in (*SORT_KEYS, "created_at"):
            raise typer.BadParameter(f"{key!r} is not one of {', '.join(SORT_KEYS)}", param_hint="--sort-by")
        if key in ("created", "age"):
            key, descending = "created_at", descending != (key == "age")
        terms.append(f"{key} desc" if descending else key)
    return ",".join(terms)


def label_selector(selector: str | None, name_parts: list[str]) -> str:
    for part in name_parts:
        if not _NAME_PART.fullmatch(part):
            problem = f"{part!r} may hold only letters, digits and . _ : -"
            raise typer.BadParameter(problem, param_hint="--contains")
    fuzzy = f"{FUZZY_NAME_LABEL} in ({','.join(name_parts)})" if name_parts else None
    return ",".join(filter(None, (selector, fuzzy)))


def kind_and_name(owner: str) -> tuple[str, str]:
    kind, _, name = owner.partition("/")
    if not (kind and name):
        raise typer.BadParameter("must be KIND/NAME, such as deployment/web", param_hint="--owned-by")
    return kind, name
