"""Waiting on conditions."""

import asyncio
import inspect
import time

# A probe costs CPU, so the longer a wait has lasted, the less often it looks.
MIN_POLL_SECONDS = 0.025
MAX_POLL_SECONDS = 0.25


async def eventually(probe, seconds=60):
    """The first true value of `probe`, which may be async. An AssertionError from it counts as false."""
    start = time.monotonic()
    while True:
        try:
            value = probe()
            value = await value if inspect.isawaitable(value) else value
            assert value, f"still {value!r} after {seconds} s"
            return value
        except AssertionError:
            if time.monotonic() > start + seconds:
                raise
        await asyncio.sleep(min(MIN_POLL_SECONDS + (time.monotonic() - start) / 8, MAX_POLL_SECONDS))


async def eventually_equal(probe, expected, seconds=60):
    async def equal():
        value = probe()
        value = await value if inspect.isawaitable(value) else value
        assert value == expected, f"{value!r} is not {expected!r}"
        return True

    await eventually(equal, seconds)


async def until_nats_has_read(connection):
    """All that was sent so far. One flush is too few: nats-py writes its ping ahead of what is queued."""
    await connection.flush()
    await connection.flush()
