"""Warning headers: why a result may be old or incomplete."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from sandfleet.inventory.model import ClusterRecord, Source

STALE_SECONDS = 60
MAX_WARNINGS = 20
MAX_WARNING_CHARS = 300


def freshness_warnings(clusters: Iterable[ClusterRecord], sources: Iterable[Source], now: float) -> list[str]:
    """The same words on every page, so that kubectl prints each once."""
    found, troubled = [], set()
    for cluster in clusters:
        if cluster.problem:
            troubled.add(cluster.name)
            found.append(f"cluster {cluster.name} may be out of date: {cluster.problem}")
        if now - cluster.checked_at > STALE_SECONDS:
            when = f"{datetime.fromtimestamp(cluster.checked_at, UTC):%Y-%m-%dT%H:%M:%SZ}"
            found.append(
                f"cluster {cluster.name} may be out of date: cluster-synchro last checked it at {when}"
            )
    for source in sources:
        if not source.complete or (source.problem and source.cluster not in troubled):
            state = "may be out of date" if source.complete else "are not all stored yet"
            cause = f": {source.problem}" if source.problem else ""
            found.append(f"cluster {source.cluster}: {source.type.resource} {state}{cause}")
    return found


def warning_headers(texts: Sequence[str]) -> list[tuple[str, str]]:
    if len(texts) > MAX_WARNINGS:
        left_out = len(texts) - MAX_WARNINGS + 1
        texts = [*texts[: MAX_WARNINGS - 1], f"{left_out} more warnings; see `sandfleet clusters list`"]
    return [("Warning", f'299 - "{_header_safe(text)}"') for text in texts]


def _header_safe(text: str) -> str:
    printable = re.sub(r"[^ -~]", "?", " ".join(text.split()))[:MAX_WARNING_CHARS]
    return re.sub(r'["\\]', r"\\\g<0>", printable)
