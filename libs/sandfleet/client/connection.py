"""Reaching NATS as a person or a program does: soon, or with an error that says why not."""

import asyncio
import os

from sandfleet.bus import Bus, BusError, Denied, NatsSecurity
from sandfleet.bus.connection import DEFAULT_URL
from sandfleet.messages.errors import Code, SandfleetError

CONNECT_SECONDS = 3
DEFAULT_OWNER = "default"


def default_owner() -> str:
    return os.environ.get("SANDFLEET_OWNER") or DEFAULT_OWNER


def as_sandfleet_error(error: BusError) -> SandfleetError:
    return SandfleetError(Code.FORBIDDEN if isinstance(error, Denied) else Code.UNAVAILABLE, str(error))


async def connect(nats_url: str | None, security: NatsSecurity | None = None) -> Bus:
    bus = Bus(nats_url, security=security)
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            return await bus.connect("sandfleet-client", gives_up_if_refused=True)
    except (BusError, TimeoutError) as error:
        cause, was_refused = str(bus.last_error or error) or "no answer", bus.refused_us
        await bus.close()  # It forgets the last error.
        if was_refused:
            raise SandfleetError(
                Code.FORBIDDEN, f"NATS at {bus.address} refused the user or password, or other credentials"
            ) from None
        hint = ". Is NATS_URL set?" if bus.address == DEFAULT_URL else ""
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            hint = ". `sandfleet owners add` and `sandfleet nats-env` print the bundled server's certificate"
        message = f"cannot reach NATS at {bus.address} ({cause}){hint}"
        raise SandfleetError(Code.UNAVAILABLE, message) from None
