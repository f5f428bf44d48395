"""The end of a failed container's log, which a kubelet reports as its termination message."""

import os
from pathlib import Path

from sandfleet.kube import Json

# A kubelet's limits.
MAX_LINES = 80
MAX_BYTES = 2048


def log_size(log: Path) -> int:
    return log.stat().st_size if log.exists() else 0


def termination_message(container: Json, exit_code: int, log: Path, run_offset: int) -> str:
    """All runs share one log, in which this one began at `run_offset`."""
    if not exit_code or container.get("terminationMessagePolicy") != "FallbackToLogsOnError":
        return ""
    try:
        with log.open("rb") as output:
            output.seek(max(output.seek(0, os.SEEK_END) - MAX_BYTES, run_offset))
            tail = output.read(MAX_BYTES)
    except OSError as error:
        return f"cannot read the container's log: {error}"
    return b"".join(tail.splitlines(keepends=True)[-MAX_LINES:]).decode(errors="replace")
