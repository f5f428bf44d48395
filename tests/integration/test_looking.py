"""Following a list of sandboxes, and looking into one without using it."""

import asyncio
import contextlib

import pytest

from sandfleet.client import AsyncClient, SandfleetError
from sandfleet.resources.names import SANDBOXES
from tests.support.agent_pools import agent_spec, claim
from tests.support.waiting import eventually, eventually_equal

pytestmark = pytest.mark.system


@contextlib.asynccontextmanager
async def following(watch):
    """Gives the list as the watch has it, and every id that the watch has named as changed."""
    sandboxes, named = {}, []

    async def follow():
        async for news in watch:
            named.extend(each.id for each in news.changed)
            sandboxes.update({each.id: each for each in news.changed})
            for gone in news.gone:
                del sandboxes[gone]

    task = asyncio.create_task(follow())
    yield sandboxes, named
    assert not task.done(), task.exception()
    task.cancel()
    await asyncio.wait([task])


async def test_a_watch_yields_the_list_and_then_only_what_changes(world):
    await world.full_pool(4)
    kept, relabelled = [await claim(world, labels={"run": "1"}) for _ in range(2)]
    async with (
        AsyncClient(world.stack.nats_url, owner=f"{world.owner}-b") as other,
        following(world.client.watch("run=1")) as (own, named),
        following(world.client.admin.watch()) as (everybodys, _),
    ):
        await eventually_equal(lambda: set(own), {kept.id, relabelled.id})
        foreign = await other.claim("pool", namespace=world.namespace, labels={"run": "1"})
        late = await claim(world, labels={"run": "1"})
        await eventually(lambda: late.id in own and {late.id, foreign.id} <= everybodys.keys())
        assert own[late.id].token and not everybodys[late.id].token
        assert (await world.ask("list", {"ids": [foreign.id]}))["sandboxes"] == []

        await late.release()
        # No event tells of this.
        patch = {"metadata": {"labels": {"run": "2"}}}
        await world.kube.patch(SANDBOXES, world.namespace, relabelled.name, patch)
        await eventually_equal(lambda: set(own), {kept.id})
        assert named.count(kept.id) == 1 and foreign.id not in named

    running, ended = await world.client.admin.get(foreign.id), await world.client.admin.get(late.id)
    assert (running.owner, running.token, running.url) == (other.owner, None, None)
    assert (ended.state, ended.reason, ended.token) == ("ended", "released", None)


async def test_a_passive_look_neither_uses_nor_wakes_a_sandbox(live_world):
    await live_world.apply_pool(0, **agent_spec())
    sandbox = await claim(live_world, create_on_no_stock=True, auto_resume=True)
    await sandbox.run("echo kept > note; echo said", id="first")
    passive = sandbox.passively()

    async def idle_seconds():
        return (await passive.agent.fetch("GET", "idle"))["seconds"]

    async def has_rested():
        return await idle_seconds() > 0.5

    await eventually(has_rested)
    before = await idle_seconds()
    assert "note" in [each.name for each in await passive.files.list()]
    assert (await passive.files.stat("note")).size == len(await passive.files.read("note"))
    assert [each.id for each in await passive.commands()] == ["first"]
    assert (await (await passive.connect("first")).wait()).stdout == "said\n"
    assert await idle_seconds() > before

    await sandbox.pause()
    with pytest.raises(SandfleetError, match="it is paused"):
        await passive.files.list()
    assert (await live_world.client.get(sandbox.id)).state == "paused"
    assert await sandbox.files.read("note") == b"kept\n"
