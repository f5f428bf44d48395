"""Uploads over NATS: from a tenant into the store, and out to a service."""

import os

import pytest

from sandfleet.client import AsyncClient, SandfleetError
from sandfleet.client.uploads import has_upload, send_upload
from sandfleet.messages.uploads import PART_BYTES
from sandfleet.runtime.sandboxes.uploads import read_upload, upload_size
from tests.integration.test_revocation import add_tenant

HASH = "5" * 64


async def in_chunks(data):
    for start in range(0, len(data), 100_000):
        yield data[start : start + 100_000]


async def test_a_tenants_upload_is_its_own_and_is_present_only_when_whole(live_world):
    world = live_world
    data = os.urandom(6 * PART_BYTES)
    async with AsyncClient(await add_tenant(world), owner=world.owner) as tenant:
        for size, cause in (
            (len(data) + 1, "ended after"),
            (5 * PART_BYTES, "has more than"),
            (2**30 + 1, "the most that one may have is 1073741824"),
        ):
            with pytest.raises(SandfleetError, match=cause):
                await send_upload(tenant._link, HASH, size, in_chunks(data))
            assert not await has_upload(tenant._link, HASH)
        await send_upload(tenant._link, HASH, len(data), in_chunks(data))
        assert await has_upload(tenant._link, HASH)

        reading = read_upload(world.bus, world.owner, HASH)
        first = await anext(reading)
        await send_upload(tenant._link, HASH, 5, in_chunks(b"newer"))
        assert first + b"".join([part async for part in reading]) == data

    assert [part async for part in read_upload(world.bus, world.owner, HASH)] == [b"newer"]
    assert await upload_size(world.bus, f"not-{world.owner}", HASH) is None
