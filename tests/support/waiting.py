"""Waiting on conditions."""

import asyncio
import inspect
import time

POLL_SECONDS = 0.05


async def eventually(probe, seconds=60):
    """The first true value of `probe`, which may be async. An AssertionError from it counts as false."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            value = probe()
            value = await value if inspect.isawaitable(value) else value
            assert value, f"still {value!r} after {seconds} s"
            return value
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(POLL_SECONDS)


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
