"""The claims whose sandbox was released lately, which every claimer keeps in memory."""

import math

from sandfleet.claimer.model.record import ClaimKey
from sandfleet.claimer.model.request import SubmittedClaim
from sandfleet.claimer.state.nats_clock import NatsClock
from sandfleet.claimer.state.peers import ClaimReleased, Peers

MAX_RELEASES = 10_000


class RecentReleases:
    """A slow copy of a claim can outlast both its sandbox and NATS's data. It must not then take another."""

    def __init__(self, peers: Peers, nats_clock: NatsClock) -> None:
        self._peers = peers
        self._nats_clock = nats_clock
        self._times: dict[ClaimKey, float] = {}

    async def add(self, key: ClaimKey) -> None:
        now = self._nats_clock.now()
        await self._peers.tell_all(ClaimReleased(owner=key.owner, claim=key.id, released_at=now))

    def remember(self, news: ClaimReleased) -> None:
        self._times[ClaimKey(news.owner, news.claim)] = news.released_at
        if len(self._times) > MAX_RELEASES:
            del self._times[next(iter(self._times))]

    def covers(self, claim: SubmittedClaim) -> bool:
        """Whether this copy was sent before the release."""
        return claim.submitted_at <= self._times.get(claim.key, -math.inf)
