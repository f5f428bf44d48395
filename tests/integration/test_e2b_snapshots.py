"""Snapshots and forks through the unmodified E2B SDK."""

import asyncio
import os

import e2b
import pytest
from e2b.exceptions import SandboxNotFoundException

from tests.support.agent_pools import agent_spec, api_key

pytestmark = pytest.mark.system

KEPT = {"sandfleet.io/kept": "filesystem"}
SDK = e2b.AsyncSandbox


@pytest.fixture
async def world(e2b_world):
    await e2b_world.apply_pool(0, "base", **agent_spec())
    return e2b_world


async def pages(paginator):
    found = []
    while paginator.has_next:
        found.append([each.snapshot_id for each in await paginator.next_items()])
    return found


async def post(world, path, body, **headers):
    headers["X-API-KEY"] = os.environ["E2B_API_KEY"]
    async with world.http.post(os.environ["E2B_API_URL"] + path, json=body, headers=headers) as response:
        return response.status, await response.json()


async def test_snapshots_are_taken_listed_used_and_deleted(world):
    source = await SDK.create()
    await source.files.write("app/config.json", "{}")
    plain = await source.create_snapshot()
    named = await SDK.create_snapshot(source.sandbox_id, name="ready", mode="filesystem")
    assert plain.snapshot_id.endswith(":filesystem")
    assert (plain.names, named.names) == ([], [f"{world.owner}/ready:default"])

    assert await pages(SDK.list_snapshots(limit=1)) == [[named.snapshot_id], [plain.snapshot_id]]
    assert await pages(source.list_snapshots()) == [[named.snapshot_id, plain.snapshot_id]]
    assert await pages(SDK.list_snapshots(sandbox_id="another")) == [[]]
    for name in "ready", named.names[0], named.snapshot_id:
        assert await pages(SDK.list_snapshots(name=name)) == [[named.snapshot_id]]
    elsewhere = await api_key(world, namespace=await world.new_namespace())
    assert await pages(SDK.list_snapshots(api_key=elsewhere)) == [[]]
    assert not await SDK.delete_snapshot(plain.snapshot_id, api_key=elsewhere)

    await source.kill()
    one, two = await asyncio.gather(SDK.create(plain.snapshot_id), SDK.create("ready"))
    assert await one.files.read("app/config.json") == "{}"
    await one.files.write("app/config.json", "changed")
    assert (await two.files.read("app/config.json"), (await two.get_info()).metadata) == ("{}", KEPT)

    for template in plain.snapshot_id, named.names[0]:
        assert [await SDK.delete_snapshot(template) for _ in range(2)] == [True, False]
    assert (await post(world, "/v2/sandboxes", {"templateID": plain.snapshot_id}))[0] == 404
    with pytest.raises(SandboxNotFoundException):
        await source.create_snapshot()


async def test_a_fork_has_the_files_variables_and_metadata_of_its_source(world):
    source = await SDK.create(envs={"KEY": "value"}, metadata={"task": "7"})
    await source.files.write("state", "before")
    (child,) = await source.fork()
    assert (await child.commands.run('echo "$(cat state) $KEY"')).stdout == "before value\n"
    assert (await child.get_info()).metadata == {"task": "7"} | KEPT
    await child.files.write("state", "after")
    assert await source.files.read("state") == "before"

    await world.apply_owner(maxSandboxes=3)
    path, key = f"/sandboxes/{source.sandbox_id}/fork", {"Idempotency-Key": "once"}
    status, entries = await post(world, path, {"count": 2, "timeout": 60}, **key)
    assert (status, sorted(each.get("error", {}).get("code", 0) for each in entries)) == (201, [0, 429])
    assert await post(world, path, {"count": 2, "timeout": 60}, **key) == (status, entries)
    for body in {"count": 0}, {"count": 101}, {"memory": True}:
        assert (await post(world, path, body))[0] == 400

    await source.pause()
    assert (await post(world, path, {}))[0] == 409
    await source.kill()
    with pytest.raises(SandboxNotFoundException):
        await SDK.fork(source.sandbox_id)
