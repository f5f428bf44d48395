"""Drops the claim of an e2b-api that has died, since the SDK repeats that create on another replica."""

import asyncio
import contextlib
import re

from sandfleet.bus import BusError, NoResponders
from sandfleet.claimer.model.request import SubmittedClaim
from sandfleet.claimer.parts import Parts
from sandfleet.messages import subjects
from sandfleet.messages.errors import Code, SandfleetError

# A claim that is quicker, as a warm one is, is spared the round trip.
QUICK_SECONDS = 1
# One that lives may be reconnecting to NATS.
ASKS = 4
ASK_SECONDS = 1


async def check_caller(parts: Parts, order: SubmittedClaim) -> None:
    named = re.match(rf"{subjects.E2B_REPLICA_CLAIM_PREFIX}([0-9a-f]+)-", order.key.id)
    if not named or parts.nats_clock.now() - order.submitted_at < QUICK_SECONDS:
        return
    with contextlib.suppress(BusError):  # Silence is no proof that it has gone.
        for _ in range(ASKS):
            with contextlib.suppress(NoResponders):
                await parts.runtime.bus.request(f"{subjects.E2B_REPLICAS}.{named[1]}", timeout=ASK_SECONDS)
                return
            await asyncio.sleep(ASK_SECONDS)
        raise SandfleetError(Code.CANCELLED, "the e2b-api that made this claim has gone")
