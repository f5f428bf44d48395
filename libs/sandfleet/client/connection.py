"""Reaching NATS as a person or a program does: soon, or with an error that says why not."""

import asyncio
import os

from sandfleet.bus import Bus, BusError
from sandfleet.bus.connection import DEFAULT_URL
from sandfleet.messages.errors import Code, SandfleetError

CONNECT_SECONDS = 3
DEFAULT_OWNER = "default"


def default_owner() -> str:
    return os.environ.get("SANDFLEET_OWNER") or DEFAULT_OWNER


async def connect(nats_url: str | None) -> Bus:
    bus = Bus(nats_url)
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            return await bus.connect("sandfleet-client")
    except (BusError, TimeoutError) as error:
        cause = str(bus.last_error or error) or "no answer"
        await bus.close()
        if bus.refused_us:
            raise SandfleetError(
                Code.FORBIDDEN, f"NATS at {bus.address} refused the user or password"
            ) from None
        hint = ". Is NATS_URL set?" if bus.address == DEFAULT_URL else ""
        message = f"cannot reach NATS at {bus.address} ({cause}){hint}"
        raise SandfleetError(Code.UNAVAILABLE, message) from None
