"""Keeps news of a sandbox to the claimers that have its namespace."""

import asyncio
import contextlib

from sandfleet.bus import Bus
from sandfleet.claimer.sharding.model.coverage import address_of, buckets_of, home_bucket
from sandfleet.claimer.state.peers import ClaimReleased, PeerMessage, Peers, SandboxDeleted, SandboxWritten
from sandfleet.kube import HUB
from sandfleet.messages import subjects
from sandfleet.resources.names import HOME_ANNOTATION


class ShardPeers(Peers):
    """A write goes to its bucket, so that a shard which is taking the namespace over hears of it too."""

    def __init__(self, bus: Bus, shard: str) -> None:
        super().__init__(bus)
        self._shard = shard

    def _subject_for(self, message: PeerMessage) -> str:
        if isinstance(message, SandboxWritten):
            meta = message.obj["metadata"]
            home = None if message.cluster == HUB else meta.get("annotations", {}).get(HOME_ANNOTATION)
            return f"{self._own_subject}.{home_bucket(home or meta['namespace'])}"
        if isinstance(message, SandboxDeleted | ClaimReleased):
            return f"{self._own_subject}.{address_of(self._shard)}"
        return self._own_subject

    async def listen(self) -> None:
        audiences = ("", f".{address_of(self._shard)}", *(f".{bucket}" for bucket in buckets_of(self._shard)))
        async with contextlib.AsyncExitStack() as subscriptions:
            for audience in audiences:
                subscription = self._bus.listening(f"{subjects.PEERS}.*{audience}", self.receive)
                await subscriptions.enter_async_context(subscription)
            await asyncio.Future()
