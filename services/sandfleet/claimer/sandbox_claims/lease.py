"""Which claimer works on a SandboxClaim. It only saves work: two at once are safe, by G2."""

import asyncio
import contextlib
import time

from sandfleet.bus import Mismatch
from sandfleet.claimer.records import Entry, Records
from sandfleet.messages.base import Model

CHECKS_PER_TERM = 4


class Holder(Model):
    instance: str


class Lease:
    def __init__(self, records: Records, name: str, instance: str, seconds: float) -> None:
        self._records = records
        self._name = name
        self._holder = Holder(instance=instance)
        self._seconds = seconds
        self._entry: Entry[Holder] = Entry("")
        self._changed_at = 0.0
        """By this process's clock, so that no two clocks need agree."""
        self.check_seconds = seconds / CHECKS_PER_TERM

    async def take(self) -> bool:
        entry = await self._records.read(Holder, "lease", self._name)
        if (entry.subject, entry.sequence) != (self._entry.subject, self._entry.sequence):
            self._entry, self._changed_at = entry, time.monotonic()
        if entry.record in (None, self._holder) or time.monotonic() - self._changed_at > self._seconds:
            with contextlib.suppress(Mismatch):
                self._entry = await self._records.write(entry, self._holder)
                return True
        return False

    async def keep(self) -> None:
        """Returns when it is lost."""
        await asyncio.sleep(self.check_seconds)
        while await self.take():
            await asyncio.sleep(self.check_seconds)
