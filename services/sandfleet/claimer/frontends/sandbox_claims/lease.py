"""Which claimer works on a SandboxClaim. It only saves work: two at once are safe, by G2."""

import asyncio
import contextlib

from sandfleet.bus import SequenceConflict
from sandfleet.claimer.state.record_store import RecordStore
from sandfleet.messages.base import Model
from sandfleet.runtime.election.lease_observer import LeaseObserver

CHECKS_PER_TERM = 4


class LeaseHolder(Model):
    instance: str


class Lease:
    """A lease among the records, which expires by this replica's own clock."""

    def __init__(self, records: RecordStore, name: str, instance: str, seconds: float) -> None:
        self._records = records
        self._name = name
        self._holder = LeaseHolder(instance=instance)
        self._seconds = seconds
        self._observer = LeaseObserver()
        self.check_seconds = seconds / CHECKS_PER_TERM

    async def take(self) -> bool:
        entry = await self._records.read(LeaseHolder, "lease", self._name)
        has_expired = self._observer.has_expired((entry.subject, entry.sequence), self._seconds)
        if has_expired or entry.record in (None, self._holder):
            with contextlib.suppress(SequenceConflict):
                await self._records.write(entry, self._holder)
                return True
        return False

    async def keep(self) -> None:
        """Returns when it is lost."""
        await asyncio.sleep(self.check_seconds)
        while await self.take():
            await asyncio.sleep(self.check_seconds)
