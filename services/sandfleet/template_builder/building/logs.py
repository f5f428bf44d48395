"""Builds' logs. Each page is the latest message of a subject, so a read by offset is one request."""

import asyncio
import contextlib
import re
from collections import deque
from datetime import UTC, datetime
from typing import NoReturn, get_args

from sandfleet.bus import Bus, BusError, StreamSpec
from sandfleet.bus.permissions import owning
from sandfleet.bus.streams import last_message
from sandfleet.messages.base import Model
from sandfleet.messages.subjects import INTERNAL, token
from sandfleet.messages.templates import LogEntry, LogLevel
from sandfleet.resources.templates.objects import Build

STREAM = "SANDFLEET_BUILD_LOGS"
SUBJECTS = f"{INTERNAL}.build-logs"
PUBLISHES = (f"{SUBJECTS}.>", *owning(STREAM))

PAGE_ENTRIES = 100
MAX_LINE_CHARS = 1000
# Of commands' output. The builder's own entries are few, and go on.
MAX_OUTPUT_ENTRIES = 10_000
MAX_OUTPUT_CHARS = 1 << 20
TAIL_LINES = 20
GATHER_SECONDS = 0.1
RETRY_SECONDS = 0.5
LAST_FLUSH_SECONDS = 10

_LEVELS = get_args(LogLevel)
# A terminal's escape sequences, and other control characters but the tab.
_UNPRINTABLE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Page(Model):
    number: int
    entries: list[LogEntry]


def stream_spec(replicas: int) -> StreamSpec:
    return StreamSpec(
        name=STREAM,
        subjects=(f"{SUBJECTS}.>",),
        replicas=replicas,
        latest_only=True,
        max_age_seconds=7 * 86400,
        max_bytes=256 << 20,
        first_bytes=32 << 20,
    )


async def read_log(bus: Bus, build: Build, offset: int, limit: int, level: str = "debug") -> list[LogEntry]:
    """`offset` counts the entries of `level` and above. Raises `BusError`."""
    wanted = _LEVELS[_LEVELS.index(level) :]
    # No entry is below info, so only a higher level has to count from the start.
    number, to_skip = divmod(offset, PAGE_ENTRIES) if "info" in wanted else (0, offset)
    found: list[LogEntry] = []
    while build.log and len(found) < to_skip + limit:
        page = await _read_page(bus, f"{_subject(build.owner, build.log)}.{number}")
        entries = page.entries if page else []
        found += [entry for entry in entries if entry.level in wanted]
        if len(entries) < PAGE_ENTRIES:
            break
        number += 1
    return found[to_skip : to_skip + limit]


class BuildLog:
    """Writing never waits for NATS. `step` goes on each new entry."""

    def __init__(self, bus: Bus, owner: str, log_id: str) -> None:
        self.id = log_id
        self.step: str | None = None
        self._bus = bus
        self._subject = _subject(owner, log_id)
        self._page = 0
        self._entries: list[LogEntry] = []
        """From the start of that page, which is the first that NATS lacks a part of."""
        self._stored = 0
        self._output_chars = 0
        self._is_full = False
        self._changed = asyncio.Event()

    async def resume(self) -> None:
        """Goes on after what a former builder wrote."""
        if page := await _read_page(self._bus, f"{self._subject}.*"):
            self._page, self._stored = page.number, len(page.entries)
            self._entries[:0] = page.entries

    def add(self, message: str, level: LogLevel = "info") -> None:
        text = _UNPRINTABLE.sub("", message)
        text = text if len(text) <= MAX_LINE_CHARS else f"{text[:MAX_LINE_CHARS]}..."
        self._entries.append(LogEntry(timestamp=datetime.now(UTC), level=level, message=text, step=self.step))
        self._changed.set()

    def add_output(self, line: str) -> None:
        if self._is_full:
            return
        self._output_chars += len(line)
        count = self._page * PAGE_ENTRIES + len(self._entries)
        self._is_full = count >= MAX_OUTPUT_ENTRIES or self._output_chars > MAX_OUTPUT_CHARS
        if self._is_full:
            self.add("The log is full. Further output is left out, but for the last of a failed step", "warn")
        else:
            self.add(line)

    async def keep_flushing(self) -> NoReturn:
        while True:
            await self._changed.wait()
            self._changed.clear()
            await self._flush()
            await asyncio.sleep(GATHER_SECONDS)

    async def finish(self) -> None:
        """A build does not fail for its log."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._flush(), LAST_FLUSH_SECONDS)

    async def _flush(self) -> None:
        while self._stored < len(self._entries):
            if self._stored == PAGE_ENTRIES:
                self._page, self._entries, self._stored = self._page + 1, self._entries[PAGE_ENTRIES:], 0
            page = _Page(number=self._page, entries=self._entries[:PAGE_ENTRIES])
            try:
                await self._bus.publish_acked(f"{self._subject}.{page.number}", page.encode())
            except BusError:
                await asyncio.sleep(RETRY_SECONDS)
            else:
                self._stored = len(page.entries)


class CommandOutput:
    """Turns one command's output into entries, and remembers its end."""

    def __init__(self, log: BuildLog) -> None:
        self._log = log
        self._unfinished: dict[str, bytes] = {}
        self._tail: deque[str] = deque(maxlen=TAIL_LINES)

    def write(self, stream: str, data: bytes) -> None:
        *lines, rest = (self._unfinished.get(stream, b"") + data).split(b"\n")
        # A progress bar draws over its line, so only its latest state counts.
        self._unfinished[stream] = rest[rest.rfind(b"\r", 0, -1) + 1 :][: 4 * MAX_LINE_CHARS + 4]
        for line in lines:
            self._add(line)

    def close(self) -> str:
        """Returns the last lines."""
        for rest in self._unfinished.values():
            self._add(rest)
        self._unfinished.clear()
        return _UNPRINTABLE.sub("", "\n".join(self._tail))

    def _add(self, line: bytes) -> None:
        if text := line.rstrip().rpartition(b"\r")[2].decode(errors="replace")[: MAX_LINE_CHARS + 1]:
            self._tail.append(text)
            self._log.add_output(text)


def _subject(owner: str, log_id: str) -> str:
    return f"{SUBJECTS}.{owner}.{token(log_id)}"


async def _read_page(bus: Bus, subject: str) -> _Page | None:
    stored = await last_message(bus, STREAM, subject)
    return _Page.model_validate_json(stored.body) if stored else None
