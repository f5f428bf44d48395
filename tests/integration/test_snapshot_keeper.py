"""Checkpoints, their retention and the store, and G12 under faults."""

import asyncio
import contextlib
import os
import resource
import signal
import time
from pathlib import Path

import pytest

from sandfleet.client import SandfleetError
from sandfleet.kube import HUB, Rejected
from sandfleet.kube.resource import CRDS
from sandfleet.messages.base import parse_time
from sandfleet.messages.uploads import PART_BYTES
from sandfleet.resources import names
from sandfleet.resources.names import CHECKPOINTS, SANDBOXES
from sandfleet.resources.sandboxes.checkpoint import Checkpoint
from sandfleet.runtime.sandboxes import snapshots
from sandfleet.runtime.sandboxes.uploads import read_upload
from tests.support.agent_pools import agent_spec, claim, container_of
from tests.support.builds import copy_step
from tests.support.checkpoints import KEEPER, create, outcome, status_in, stored
from tests.support.fleet_pools import FleetPool
from tests.support.minio import running_minio
from tests.support.waiting import eventually, eventually_equal

HOSTILE_AGENT = Path(__file__).parents[1] / "support" / "hostile_agent.py"
SUM = "sha256sum < ~/data"


async def prepared(world, megabytes, replicas=2):
    """A sandbox with a file that does not compress and a running process, and the file's digest."""
    await world.full_pool(replicas, **agent_spec())
    sandbox = await claim(world)
    await sandbox.run(f"head -c {megabytes}M /dev/urandom > ~/data")
    await sandbox.run("(while :; do echo >> ~/ticks; sleep 0.1; done) > /dev/null 2>&1 &")
    return sandbox, (await sandbox.run(SUM)).stdout


async def assert_runs_on(sandbox, digest):
    async def ticks():
        return (await sandbox.run("wc -l < ~/ticks")).stdout

    async def has_ticked():
        return await ticks() != before

    assert (await sandbox.run(SUM)).stdout == digest
    before = await ticks()
    await eventually(has_ticked)


async def error_of(call):
    with pytest.raises(SandfleetError) as raised:
        await call
    return raised.value.code, raised.value.message


async def kill_agent(world, name):
    mark = f"SANDFLEET_AGENT_POD_UID={(await world.pod(name))['metadata']['uid']}".encode()
    killed = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_agent = b"sandfleet.agent" in (process / "cmdline").read_bytes()
            if is_agent and mark in (process / "environ").read_bytes():
                os.kill(int(process.name), signal.SIGKILL)
                killed += 1
    assert killed


@pytest.fixture
async def minio(live_world, tmp_path):
    """The keeper uses it."""
    async with running_minio(tmp_path) as server:

        async def start_keeper():
            await asyncio.to_thread(live_world.stack.start, KEEPER, server.variables)

        await live_world.stop(KEEPER)
        live_world.restart_afterwards(KEEPER)
        await start_keeper()
        server.start_keeper = start_keeper
        yield server


async def test_g12_a_damaged_or_missing_snapshot_is_never_handed_out(live_world):
    source, digest = await prepared(live_world, 5)

    def flip_a_bit(part):
        data = bytearray(part.read_bytes())
        data[-9] ^= 1
        part.write_bytes(data)

    for damage, cause in ((flip_a_bit, "digest"), (Path.unlink, "is missing")):
        snapshot = await source.take_snapshot()
        [folder] = stored(live_world)
        damage(folder / "00000000")

        code, message = await error_of(claim(live_world, snapshot=snapshot.id))

        assert (code, cause in message) == ("data_loss", True), message
        await eventually_equal(lambda: _ids(live_world), [source.id])
        await live_world.client.delete_snapshot(snapshot.id)
        await eventually_equal(lambda: stored(live_world), [])
    await assert_runs_on(source, digest)


async def _ids(world):
    return [each.id for each in await world.client.list()]


@pytest.mark.system
async def test_g12_a_killed_keeper_or_agent_fails_a_save_and_spoils_no_restore(live_world, minio):
    world = live_world
    source, digest = await prepared(world, 40)

    with minio.frozen():
        await create(world, "interrupted", sandboxId=source.id)
        await eventually(lambda: _bytes_shown(world, "interrupted"))
        await world.kill(KEEPER)
    await minio.start_keeper()
    failed = await status_in(world, "interrupted", "Failed", "Succeeded")
    assert (failed["reason"], "interrupted" in failed["message"]) == ("unavailable", True)
    await eventually_equal(minio.paths, [])
    await assert_runs_on(source, digest)

    snapshot = await source.take_snapshot()
    assert len(await minio.paths()) > 10
    for victim in ("keeper", "agent"):
        with minio.frozen():
            claiming = asyncio.create_task(claim(world, id=victim, snapshot=snapshot.id))
            await world.wait_for_step(victim, "waiting_ready")
            await eventually(lambda: _has_asked_the_store(minio))
            if victim == "keeper":
                await world.kill(KEEPER)
            else:
                await kill_agent(world, next(n for n, c in (await world.locks()).items() if c == victim))
                await world.client.delete_snapshot(snapshot.id)  # Which must wait for this claim.
        if victim == "keeper":
            await minio.start_keeper()
        assert (await (await claiming).run(SUM)).stdout == digest
    await eventually_equal(minio.paths, [])

    with minio.frozen():
        await create(world, "orphaned", sandboxId=source.id)
        await eventually(lambda: _bytes_shown(world, "orphaned"))
        await kill_agent(world, source.name)
    failed = await status_in(world, "orphaned", "Failed", "Succeeded")
    assert (failed["reason"], "before the snapshot was whole" in failed["message"]) == ("unavailable", True)
    await eventually_equal(minio.paths, [])

    # An upload in the bucket, and its reader, outlast a keeper too.
    data = os.urandom(4 * PART_BYTES)
    reading = read_upload(world.bus, world.owner, (await copy_step(world, data))["filesHash"])
    first = await anext(reading)
    await world.kill(KEEPER)
    await minio.start_keeper()
    assert first + b"".join([part async for part in reading]) == data


async def _bytes_shown(world, name):
    return (await status_in(world, name, "Creating"))["sizeBytes"]


def _has_asked_the_store(minio):
    """Whether a request lies unread at the frozen server."""
    port = int(minio.variables["AWS_ENDPOINT"].rpartition(":")[2])
    rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    return any(row[1].endswith(f":{port:04X}") and row[3] == "01" and int(row[4][9:], 16) for row in rows)


@pytest.mark.system
async def test_g12_a_full_store_or_quota_fails_the_save_and_leaves_nothing(live_world):
    world = live_world
    source, digest = await prepared(world, 9, replicas=1)
    keeper = world.stack.pid(KEEPER)
    before = resource.prlimit(keeper, resource.RLIMIT_FSIZE)
    resource.prlimit(keeper, resource.RLIMIT_FSIZE, (3 * 2**20, before[1]))
    try:
        assert await error_of(source.take_snapshot()) == ("unavailable", "the snapshot store is full")
    finally:
        resource.prlimit(keeper, resource.RLIMIT_FSIZE, before)
    await eventually_equal(lambda: stored(world), [])
    failures = await eventually(lambda: world.events("snapshot_failed", world.owner))
    assert len(failures) == 1  # The client did not save again.
    await assert_runs_on(source, digest)

    await source.take_snapshot()
    for number, (field, most) in enumerate({"maxSnapshotBytes": 15 * 2**20, "maxSnapshots": 1}.items()):
        await world.apply_owner(**{field: most})
        failed = await outcome(world, f"over-{number}", sandboxName=source.name)
        assert (failed["reason"], f"({field})" in failed["message"]) == ("quota_exceeded", True)
    await eventually_equal(lambda: len(stored(world)), 1)
    await assert_runs_on(source, digest)


@pytest.mark.system
async def test_g12_an_endless_or_hostile_stream_gets_a_clear_error_and_leaves_nothing(live_world):
    expected = {
        "endless": ("quota_exceeded", "is over 20000000 bytes"),
        "trickle": ("timeout", "sent less than 4 MiB"),
        "garbage": ("setup_failed", "is not a snapshot"),
        "cut": ("unavailable", "before the snapshot was whole"),
        "empty": ("setup_failed", "it is empty"),
    }
    spec = agent_spec()
    container_of(spec)["command"] = ["python3", "-c", HOSTILE_AGENT.read_text()]
    await asyncio.gather(
        live_world.restart(KEEPER, largest_snapshot_bytes=20_000_000, stall_seconds=5),
        live_world.full_pool(len(expected), **spec),
    )

    async def save(mode):
        sandbox = await claim(live_world, env_vars={"MODE": mode})
        code, message = await error_of(sandbox.take_snapshot())
        assert (code, expected[mode][1] in message) == (expected[mode][0], True), message

    await asyncio.gather(*map(save, expected))
    await eventually_equal(lambda: stored(live_world), [])
    assert await live_world.client.snapshots() == []


@pytest.mark.system
async def test_a_checkpoint_of_kubectls_is_its_sandboxs_owners_and_nobody_elses(live_world):
    world = live_world
    source, _ = await prepared(world, 1, replicas=1)
    for spec, named in (
        ({"sandboxName": "a", "keepRunning": False}, "keepRunning"),
        ({"sandboxName": "a", "persistentContents": ["memory"]}, "neither memory"),
        ({"sandboxName": "a", "ttlAfterFinished": "soon"}, "ttlAfterFinished"),
        ({"keepRunning": True}, "name the source"),
    ):
        with pytest.raises(Rejected, match=named):
            await create(world, "refused", **spec)

    await world.wait_until_full(1)
    [warm] = await world.warm_names()
    forged = {"labels": {names.OWNER_LABEL: "victim", names.CLAIM_LABEL: "job"}}
    await world.kube.patch(SANDBOXES, world.namespace, warm, {"metadata": forged})
    mine, *others = await asyncio.gather(
        outcome(world, "mine", podName=source.name, snapshotName="mine"),
        outcome(world, "labelled", {"labels": {names.OWNER_LABEL: "thief"}}, sandboxName=source.name),
        outcome(world, "far", namespace=await world.new_namespace(), sandboxId=source.id),
        outcome(world, "unsigned", sandboxName=warm),
    )
    assert [(each["reason"], each.get("owner")) for each in others] == [
        *[("not_found", None)] * 2,
        ("wrong_state", None),
    ]
    assert abs(parse_time(mine["expiresAt"]) - time.time() - 30 * 86400) < 600
    [listed] = await eventually(world.client.snapshots)
    assert (listed.id, listed.name, mine["owner"]) == (mine["checkpointId"], "mine", world.owner)

    # A copy of the status gives no way to the data, nor does the copy's deletion remove it.
    await world.kube.patch(CHECKPOINTS, world.namespace, "labelled", {"status": mine}, subresource="status")
    await eventually(lambda: _has_snapshots(world, 2))
    copy = next(each for each in await world.client.snapshots() if each.id != listed.id)
    assert (await error_of(claim(world, snapshot=copy.id)))[0] == "data_loss"
    await world.delete(CHECKPOINTS, "labelled")
    await world.wait_until_gone(CHECKPOINTS, "labelled")
    assert len(stored(world)) == 1

    item = Checkpoint.read(HUB, await world.kube.get(CHECKPOINTS, world.namespace, "mine"))
    await snapshots.hold(world.kube, item, "test", time.time() + 600)
    await world.kube.patch(CHECKPOINTS, world.namespace, "mine", {"spec": {"ttlAfterFinished": "0s"}})

    async def is_overdue():
        return parse_time((await status_in(world, "mine", "Succeeded"))["expiresAt"]) < time.time() - 3

    await eventually(is_overdue)
    await snapshots.release(world.kube, item, "test")
    await world.wait_until_gone(CHECKPOINTS, "mine")
    assert stored(world) == []
    await create(world, "mine", sandboxName="another")
    assert (await error_of(snapshots.hold(world.kube, item, "test", time.time())))[0] == "not_found"


async def _has_snapshots(world, count):
    return len(await world.client.snapshots()) == count


async def test_a_members_sandbox_is_saved_by_its_name_and_restored_in_the_hub(fleet):
    async with FleetPool(fleet) as pool:
        await pool.apply(1, "member-1=1, *=0", **agent_spec())
        await pool.wait_for_stock(1, 1, 0)
        source = await claim(fleet, clusters=["member-1"])
        await source.run("echo far > ~/note")
        saved = await outcome(fleet, "far", sandboxName=source.name)
        assert (saved["phase"], saved["cluster"]) == ("Succeeded", "member-1")
        for cluster in ("hub", "member-1"):
            copy = await claim(fleet, snapshot=saved["checkpointId"], clusters=[cluster])
            assert (copy.cluster, (await copy.run("cat ~/note")).stdout) == (cluster, "far\n")


@pytest.mark.system
async def test_a_hub_without_the_crd_or_the_keeper_serves_ordinary_claims(world):
    assert KEEPER not in world.stack.running()
    try:
        await world.kube.call("DELETE", CRDS.path("", str(CHECKPOINTS)))
        await eventually_equal(lambda: world.kube.get(CRDS, "", str(CHECKPOINTS)), None)
        await world.restart("watcher")
        await world.restart("claimer")
        await eventually(lambda: world.is_ready("claimer"))
        await world.full_pool(1, agent={})
        sandbox = await claim(world, skip_init_runtime=True)
        code, message = await error_of(sandbox.take_snapshot())
        assert (code, "snapshot-keeper" in message) == ("unavailable", True), message
    finally:
        await world.run("sandfleet", "install")
