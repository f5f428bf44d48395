"""A ResourceQuota that changes while it is being charged makes the API server answer a create with 409."""

import asyncio
import contextlib
import itertools

import pytest

from sandfleet.kube import Conflict, Unavailable
from sandfleet.kube.resource import CONFIG_MAPS
from tests.support.world import QUOTAS


async def test_only_a_name_that_is_taken_makes_a_create_conflict(world):
    kube, namespace, numbers = world.kube, world.namespace, itertools.count()
    await world.apply_quota("busy", {"configmaps": "1000"})

    async def keep_changing_the_quota():
        while True:
            await kube.patch(QUOTAS, namespace, "busy", {"metadata": {"labels": {"n": str(next(numbers))}}})

    def create(name):
        return kube.create(CONFIG_MAPS, {"metadata": {"namespace": namespace, "name": name}})

    await create("taken")
    async with asyncio.TaskGroup() as tasks:
        changing = [tasks.create_task(keep_changing_the_quota()) for _ in range(2)]
        for number in range(5):
            with contextlib.suppress(Unavailable):
                await create(f"new-{number}")
        for task in changing:
            task.cancel()

    with pytest.raises(Conflict):
        await create("taken")
