import asyncio
import math
import os
import time
import uuid

import pytest

from sandfleet.kube import HUB
from sandfleet.messages.base import format_time
from sandfleet.resources.sandboxes.checkpoint import Checkpoint, hold_annotation
from sandfleet.runtime.turns import Turns
from sandfleet.snapshot_keeper import contents, sweeper
from sandfleet.snapshot_keeper.contents import PART_BYTES, Contents, group_of, in_parts
from sandfleet.snapshot_keeper.layers import beyond_budget
from sandfleet.snapshot_keeper.retention import removal_time
from sandfleet.snapshot_keeper.store import open_store

OURS, THEIRS = contents.hub_mark("ours"), contents.hub_mark("theirs")


def checkpoint(meta=(), spec=(), hub=OURS, **status):
    common = {"namespace": "n", "name": "c", "resourceVersion": "1", "creationTimestamp": format_time(1)}
    meta = common | {"uid": str(uuid.uuid4()), "generation": 1, **dict(meta)}
    status = {"owner": "o", "attempt": contents.new_attempt(hub), "observedGeneration": 1} | status
    return Checkpoint.read(HUB, {"metadata": meta, "spec": dict(spec), "status": status})


async def pieces(*items):
    for item in items:
        yield item


@pytest.mark.parametrize("size", [1, PART_BYTES, PART_BYTES + 1])
async def test_what_is_written_is_read_back(tmp_path, size):
    data, stored = os.urandom(size), Contents.of(open_store(str(tmp_path)), checkpoint())
    written = await stored.write(in_parts(pieces(*(data[i : i + 10**6] for i in range(0, size, 10**6))), 60))
    assert await stored.manifest() == written
    assert b"".join([part async for part in stored.read(written)]) == data


async def test_g12_the_sweep_removes_only_this_hubs_old_incomplete_and_unnamed_snapshots(tmp_path):
    store = open_store(str(tmp_path))
    named, complete, foreign = checkpoint(), checkpoint(), checkpoint(hub=THEIRS)
    recent, garbage = checkpoint(), checkpoint()
    await Contents.of(store, complete).write(pieces(b"x"))
    for folder in (*map(group_of, (named, foreign, recent, garbage)), "lost+found"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "00000000#1").touch()
    for folder in tmp_path.iterdir():
        if folder.name != group_of(recent):
            os.utime(folder, (0, 0))
    before = {each.name for each in tmp_path.iterdir()}

    await sweeper.sweep(store, OURS, lambda: [named], time.time())

    assert before - {each.name for each in tmp_path.iterdir()} == {group_of(garbage)}


@pytest.mark.parametrize("status", [{"owner": "../o"}, {"attempt": "x/../.."}, {"owner": None}])
def test_no_status_leads_out_of_its_own_folder(status):
    assert group_of(checkpoint(**status)) is None


def test_g15_nothing_is_removed_before_its_expiry_or_while_it_is_held():
    done = {"phase": "Succeeded", "expiresAt": format_time(100)}
    held, deleted = {"annotations": hold_annotation("claim", 500)}, {"deletionTimestamp": format_time(2)}
    assert 100 <= removal_time(checkpoint(**done)) < 110
    assert removal_time(checkpoint(phase="Succeeded")) == math.inf
    assert removal_time(checkpoint({"generation": 2}, **done)) == math.inf
    for meta, spec in (({}, {}), (deleted, {}), ({}, {"private": True})):
        assert 500 <= removal_time(checkpoint(held | meta, spec, **done)) < 510
    assert removal_time(checkpoint(deleted, **done)) == removal_time(checkpoint(spec={"private": True})) == 0


async def test_a_busy_owner_leaves_room_and_a_free_place_goes_to_the_owner_with_the_fewest():
    turns, running = Turns("saves", 4), []

    async def work(name):
        async with turns.turn(name[0]):
            running.append(name)
            await asyncio.Future()

    async def settle():
        for _ in range(10):
            await asyncio.sleep(0)

    tasks = {name: asyncio.create_task(work(name)) for name in ("a1", "a2", "a3", "a4", "a5", "b1", "c1")}
    await settle()
    assert running == ["a1", "a2", "a3", "b1"]
    for name in ("a4", "a1", "a2"):
        tasks[name].cancel()
        await settle()
    assert (running[4:], turns.waiting()) == (["c1", "a5"], 0)
    for task in tasks.values():
        task.cancel()


def test_g12_the_least_recently_used_layers_go_first_and_a_referenced_one_never():
    def layer(name, used_at):
        meta = {"name": name, "annotations": {"hold.sandfleet.io/x": format_time(used_at)}}
        return checkpoint(meta, {"layer": "0" * 64}, phase="Succeeded", sizeBytes=10)

    layers = [layer("new", 40), layer("referenced", 10), layer("old", 20), layer("middle", 30)]
    evicted = [
        sorted(key.name for key in beyond_budget(layers, lambda each: each.key.name == "referenced", most))
        for most in (40, 39, 20, 0)
    ]
    assert evicted == [[], ["old"], ["middle", "old"], ["middle", "new", "old"]]
