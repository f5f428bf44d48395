"""The wording and the measuring that the benchmarks share."""

import re
import time
from pathlib import Path


def verdict(met):
    return "met" if met else "MISSED"


async def timed(work):
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


def resident_megabytes(pid, *, peak=False):
    return _megabytes(pid, "VmHWM" if peak else "VmRSS")


def heap_megabytes(pid):
    """Without the pages of files, which the kernel may take back and so hide a leak."""
    return _megabytes(pid, "RssAnon")


def _megabytes(pid, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
