"""Photographs the console's Overview, on a stack of its own under a made-up load."""

import asyncio
import contextlib
import math
import random
import tempfile
import time
from pathlib import Path

from playwright.async_api import expect

from tests.support.autoscalers import apply_autoscaler
from tests.support.backends import running_stack
from tests.support.consoles import Console, running_browser
from tests.support.world import UNSCHEDULABLE, World

LOAD_SECONDS = 110


@contextlib.asynccontextmanager
async def busy_console():
    with (
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryDirectory() as profile,
        running_stack(Path(scratch), node="simulated") as handles,
        running_browser(Path(profile)) as browser,
    ):
        world = World(*handles)
        world.owner = "research"
        await world.__aenter__()
        try:
            world.namespace = await world.new_namespace("agents")
            await _load(world)
            async with Console(world, browser) as console:
                yield world, console
        finally:
            await world.close()


async def _load(world):
    await world.full_pool(12, "python")
    await world.full_pool(8, "graders")
    await apply_autoscaler(world, "python", minReplicas=4, demandPolicy={})
    began, dice = time.monotonic(), random.Random(1)

    async def use(pool):
        async with world.client.claim(pool, namespace=world.namespace):
            await asyncio.sleep(dice.uniform(2, 6))

    async with asyncio.TaskGroup() as users:
        while (elapsed := time.monotonic() - began) < LOAD_SECONDS:
            claims = {
                "python": round(dice.uniform(0.6, 1.4) * (2 - 1.6 * math.cos(elapsed / 11))),
                "graders": 11 if int(elapsed) % 35 == 20 else dice.random() < 0.5,
            }
            for pool in [pool for pool, count in claims.items() for _ in range(count)]:
                users.create_task(use(pool))
            await asyncio.sleep(1 - (time.monotonic() - began) % 1)
        await world.apply_pool(2, "vision", template=UNSCHEDULABLE)
        await world.full_pool(6, "web")
        for number in range(3):
            await world.submit(world.claim_body(f"eval-{number}", pool="vision", timeoutSeconds=600))
        await asyncio.gather(*(world.client.claim("python", namespace=world.namespace) for _ in range(9)))


async def photograph(console, path):
    page = await console.open("/?window=5m", viewport={"width": 1280, "height": 745}, device_scale_factor=1.5)
    await expect(page.get_by_role("figure")).to_have_count(4)
    await expect(page.get_by_role("region", name="Claims that wait")).to_contain_text("WaitingForCapacity")
    await page.mouse.move(0, 0)
    await page.screenshot(path=path)


async def draw_console(path):
    async with busy_console() as (_, console):
        await photograph(console, path)
