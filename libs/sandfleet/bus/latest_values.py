"""The writing end of a stream that keeps the latest message of each subject."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Generic, NoReturn, TypeVar

from sandfleet.bus.connection import Bus
from sandfleet.bus.errors import BusError
from sandfleet.bus.pull import Delivery
from sandfleet.bus.slots import Slots
from sandfleet.bus.stream_reader import StreamReader
from sandfleet.bus.streams import (
    StreamInfo,
    StreamSpec,
    ensure_stream,
    last_message,
    remove_message,
    stream_info,
    stream_infos,
)
from sandfleet.bus.survey import Survey
from sandfleet.bus.ticks import until_tick

VERIFY_SECONDS = 2
SURVEY_SECONDS = 1
PURGES_PER_ROUND = 2000

T = TypeVar("T")
StreamSurvey = Survey[dict[str, StreamInfo]]


def stream_survey(bus: Bus) -> StreamSurvey:
    """Reads the state of every stream in one request, for many writers to share."""

    async def read() -> dict[str, StreamInfo] | None:
        try:
            # A cluster waits 4 s for a stream that has no leader.
            async with asyncio.timeout(SURVEY_SECONDS):
                return await stream_infos(bus)
        except (BusError, TimeoutError):
            return None

    return Survey(read, VERIFY_SECONDS)


def _state(info: StreamInfo | None) -> object:
    """Nothing can have been added or removed between two that are equal."""
    return info and (info.created, info.last_sequence, info.messages)


class LatestValueWriter(Generic[T]):
    """Every write expects the subject's last known sequence, so an ex-leader cannot overwrite its successor.

    After any `BusError` this picture of the stream is unreliable: load a new one.
    """

    def __init__(self, bus: Bus, spec: StreamSpec, subject_filter: str, tombstone_seconds: float) -> None:
        self._bus = bus
        self._spec = spec
        self._filter = subject_filter
        self._tombstone_seconds = tombstone_seconds
        self._sequences: dict[str, int] = {}
        self._tombstones: dict[str, float] = {}  # oldest first
        self._purging = asyncio.Lock()
        self.live: dict[str, T] = {}
        """A summary of each message that is not a tombstone."""
        self.stream_created = ""
        self.sequence = 0
        self._expected_last = self._others = 0
        """If nobody else has written since the load: the stream's last sequence, and its other messages."""

    async def load(
        self,
        summarize: Callable[[bytes], T | None],
        is_mine: Callable[[bytes], bool] | None = None,
        *,
        slots: Slots | None = None,
    ) -> None:
        """`summarize` returns None for a tombstone. `is_mine` is for a table that several write."""

        def receive(delivery: Delivery) -> None:
            if is_mine and not is_mine(delivery.body):
                return
            self._note(delivery.subject, delivery.sequence, summarize(delivery.body), delivery.stored_at)

        info = await ensure_stream(self._bus, self._spec)
        async with StreamReader(self._bus, self._spec.name, self._filter, receive, slots=slots) as feed:
            await feed.catch_up()
        self.stream_created = feed.stream_created
        self._expected_last, self._others = info.last_sequence, info.messages - len(self._sequences)

    async def is_exact(self) -> bool:
        """Whether all changes of the stream since the load were its own. A write under way gives False."""
        state = _state(await stream_info(self._bus, self._spec.name))
        return state == (self.stream_created, self._expected_last, self._others + len(self._sequences))

    def clear(self) -> None:
        """Frees its memory now. A cancelled task's traceback may hold it until a rare full collection."""
        for contents in (self._sequences, self._tombstones, self.live):
            contents.clear()

    async def write(self, subject: str, body: bytes, summary: T | None) -> None:
        """One write per subject at a time. With no summary, `body` is a tombstone."""
        await self.write_all({subject: (body, summary)})

    async def write_all(self, messages: Mapping[str, tuple[bytes, T | None]]) -> None:
        """`write` for each subject, sent at once."""
        if self._tombstones.keys().isdisjoint(messages):
            await self._store(messages)
        else:
            async with self._purging:
                await self._store(messages)

    async def maintain(self, survey: StreamSurvey | None = None) -> NoReturn:
        """Purge old tombstones, and raise `BusError` once the stream is found to have lost anything.

        With a `survey`, it makes its own requests only when that shows a change.
        """
        interrupted, checked = self._bus.interrupted, None

        def is_due(infos: dict[str, StreamInfo]) -> bool:
            return checked != (self.sequence, _state(infos.get(self._spec.name))) or bool(
                self._old_tombstone()
            )

        while True:
            due = asyncio.create_task(
                survey.until(is_due) if survey else asyncio.sleep(until_tick(VERIFY_SECONDS))
            )
            try:
                await asyncio.wait([interrupted, due], return_when=asyncio.FIRST_COMPLETED)
            finally:
                due.cancel()
            sequence, live = self.sequence, len(self.live)
            info = await stream_info(self._bus, self._spec.name)
            shrank = info.last_sequence < sequence or info.messages < live
            if (
                interrupted.done()
                or info.created != self.stream_created
                or shrank
                or await self._is_missing_one()
            ):
                raise BusError(f"{self._spec.name} may have lost messages")
            checked = sequence, _state(info)
            await self._purge_old_tombstones()

    async def _is_missing_one(self) -> bool:
        """After a purge, the stream's other writers may have refilled enough to hide it from the count."""
        subject = next(iter(self.live), None)
        if subject is None:
            return False
        return await last_message(self._bus, self._spec.name, subject) is None and subject in self.live

    async def _store(self, messages: Mapping[str, tuple[bytes, T | None]]) -> None:
        sequences = await self._bus.publish_all_acked(
            [(subject, body, self._sequences.get(subject, 0)) for subject, (body, _) in messages.items()]
        )
        self._expected_last += len(sequences)
        for (subject, (_, summary)), sequence in zip(messages.items(), sequences, strict=True):
            self._note(subject, sequence, summary, time.time())

    def _note(self, subject: str, sequence: int, summary: T | None, stored_at: float) -> None:
        self._sequences[subject] = sequence
        self.sequence = max(self.sequence, sequence)
        self._tombstones.pop(subject, None)
        if summary is None:
            self.live.pop(subject, None)
            self._tombstones[subject] = stored_at
        else:
            self.live[subject] = summary

    def _old_tombstone(self) -> str | None:
        subject = next(iter(self._tombstones), None)
        return (
            subject
            if subject and self._tombstones[subject] <= time.time() - self._tombstone_seconds
            else None
        )

    async def _purge_old_tombstones(self) -> None:
        for _ in range(PURGES_PER_ROUND):
            async with self._purging:
                if (subject := self._old_tombstone()) is None:
                    return
                await remove_message(self._bus, self._spec.name, subject, self._sequences[subject])
                del self._sequences[subject], self._tombstones[subject]
