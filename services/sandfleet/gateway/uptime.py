"""Lets claimers tell a sandbox that nobody wants from one that nobody could reach."""

import asyncio
import contextlib
import time
from typing import NoReturn

from nats.aio.msg import Msg
from pydantic import ValidationError

from sandfleet.bus import Bus
from sandfleet.messages import subjects
from sandfleet.messages.internal import UptimeQuestion

TICK_SECONDS = 1
# A longer time between two ticks is an outage, as when the process was frozen.
LONGEST_GAP_SECONDS = 4


async def answer_for_uptime(bus: Bus) -> NoReturn:
    """Only a gateway that has served for as long as was asked answers, so any one of them will do."""
    since = ticked_at = time.monotonic()

    async def receive(message: Msg) -> None:
        now = time.monotonic()
        with contextlib.suppress(ValidationError):
            wanted = UptimeQuestion.model_validate_json(message.data).seconds
            if now - ticked_at <= LONGEST_GAP_SECONDS and now - since >= wanted:
                await bus.publish_best_effort(message.reply, b"")

    async with bus.subscription(subjects.GATEWAY_UPTIME, receive):
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if time.monotonic() - ticked_at > LONGEST_GAP_SECONDS:
                since = time.monotonic()
            ticked_at = time.monotonic()
