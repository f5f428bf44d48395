"""Pauses of memory and of files, over NATS and kubectl, and what each survives (G12)."""

import asyncio
import json
import resource
import signal
import time

import pytest

from sandfleet.envd.caller import connect
from sandfleet.kube.resource import PODS
from sandfleet.messages.base import parse_time
from sandfleet.resources.names import CHECKPOINTS, LOCK_ANNOTATION, SANDBOXES, SAVED_STATE_ANNOTATION
from tests.support.agent_pools import agent_spec, claim, container_of, pod_home
from tests.support.checkpoints import KEEPER, status_in, stored
from tests.support.fleet_pools import FleetPool
from tests.support.pauses import (
    NOTE,
    done,
    error_of,
    kept_by,
    once,
    patch_spec,
    refused,
    signal_agent,
    working,
)
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import name_of

system = pytest.mark.system


def is_kept(sandbox):
    return sandbox.pause and sandbox.pause.step == "kept"


async def delete_pod(world, sandbox):
    await world.delete(PODS, name_of(await world.pod_of(sandbox.name)))


async def test_a_pause_that_cannot_keep_its_mode_is_refused_by_name(world):
    probed = agent_spec()
    container_of(probed)["livenessProbe"] = {"httpGet": {"port": 8000}}
    await asyncio.gather(world.full_pool(1), world.apply_pool(0, "probed", **probed))
    for pool, mode, cause in ("pool", "files", "needs an agent"), ("probed", "memory", "livenessProbe"):
        error = (await world.claim(pool, pool=pool, pauseMode=mode))["error"]
        assert (error["code"], cause in error["message"]) == ("invalid", True), error

    sandbox = await claim(world)
    refusal, message = await refused(world, "pause", sandbox, mode="memory")
    assert (refusal, "cannot keep its memory" in message, sandbox.pause_mode) == ("invalid", True, "volumes")
    await patch_spec(world, sandbox, paused=True, persistentContents=["filesystem"])
    await once(world, sandbox, lambda each: "cannot keep its files" in each.message)
    assert (await done(world, "get", sandbox))["state"] == "running"


@system
async def test_a_default_pause_keeps_processes_and_stops_their_time(live_world):
    world = live_world
    await world.apply_pool(0, **agent_spec())
    sandbox = await working(world, lifetime_seconds=600)
    pod, ticks = await world.pod_of(sandbox.name), await pod_home(world, sandbox.name) / "home/user/ticks"
    await sandbox.run_code("answer=42", language="bash")
    await sandbox.start("while :; do echo >> ~/ticks; read -t 0.05 <> <(:); done")
    shell = await sandbox.start(["bash"], terminal=(80, 24))
    await shell.write("word=kept\n")
    limited = await sandbox.start(
        "echo before; read; echo after", id="job", timeout_seconds=4, open_input=True
    )
    overdue_at = time.monotonic() + 4.5

    paused = await done(world, "pause", sandbox)

    assert (paused["state"], paused["pauseMode"]) == ("paused", "memory")
    assert parse_time(paused["savedAt"]) >= parse_time(paused["pausedAt"])
    size = ticks.stat().st_size
    await once(world, sandbox, lambda each: each.reason == "Frozen")
    status = (await world.sandbox(sandbox.name))["status"]
    assert (status["phase"], status["pauseMode"], "savedAt" in status) == ("Paused", "memory", True)
    assert (await refused(world, "snapshot", sandbox, id="a"))[0] == "wrong_state"
    assert (await refused(world, "fork", sandbox, id="a"))[0] == "wrong_state"
    assert await world.client.snapshots() == []
    retained = await done(world, "retain", sandbox, pausedRetentionSeconds=7200)
    assert parse_time(retained["expiresAt"]) - parse_time(paused["pausedAt"]) == pytest.approx(7200, abs=2)
    await eventually(lambda: time.monotonic() > overdue_at)
    assert ticks.stat().st_size == size

    resumed = await done(world, "resume", sandbox)

    assert (resumed["state"], resumed.get("lost"), resumed.get("pausedAt")) == ("running", None, None)
    assert parse_time(resumed["expiresAt"]) == sandbox.expires_at.timestamp()
    await limited.write("\n")
    assert (await (await sandbox.connect("job")).wait()).stdout == "before\nafter\n"
    assert await kept_by(sandbox) == ("work", "S")
    assert (await sandbox.run_code("echo $answer", language="bash")).stdout == "42\n"
    await shell.write("echo $word$word; exit\n")
    assert "keptkept" in (await shell.wait()).stdout
    assert (await world.pod_of(sandbox.name))["metadata"]["uid"] == pod["metadata"]["uid"]

    await patch_spec(world, sandbox, paused=True)
    await once(world, sandbox, is_kept)
    await patch_spec(world, sandbox, paused=False)
    await once(world, sandbox, lambda each: each.ready and not each.pause)
    assert await kept_by(sandbox) == ("work", "S")
    await done(world, "pause", sandbox)
    await done(world, "resume", sandbox, dropMemory=True)
    assert await kept_by(sandbox) == ("work", None)
    await eventually_equal(lambda: len(stored(world)), 1)
    await sandbox.release()
    await eventually_equal(lambda: stored(world), [])


@system
async def test_a_pause_of_files_frees_the_pod_and_resumes_on_the_exact_image(live_world):
    world = live_world
    await world.apply_pool(
        0,
        allowedImages=["other"],
        persistentContents=["filesystem"],
        **agent_spec(volumeClaimTemplates=[]) | _no_mounts(),
    )
    claimed = await world.claim(
        "job", envVars={"KEY": "value"}, pauseOnExpiry=True, pausedRetentionSeconds=5000
    )
    sandbox = await world.client.get(claimed["sandbox"]["id"])
    await sandbox.run(f"printf work > {NOTE}", id="once")

    await done(world, "extend", sandbox, lifetimeSeconds=1, shorten=True)
    await once(world, sandbox, lambda each: each.reason == "Paused")

    paused = await done(world, "get", sandbox)
    assert (paused["pauseMode"], await world.objects(PODS)) == ("files", [])
    assert parse_time(paused["expiresAt"]) - parse_time(paused["pausedAt"]) == pytest.approx(5000, abs=2)
    assert (await refused(world, "pause", sandbox, mode="memory"))[0] == "wrong_state"
    assert (await refused(world, "pause", sandbox, mode="volumes"))[0] == "data_loss"
    assert (await refused(world, "update", sandbox, image="other"))[0] == "wrong_state"

    # As if the tag had been pushed again since.
    digest, notes = "sha256:" + "a" * 64, (await world.sandbox(sandbox.name))["metadata"]["annotations"]
    saved = json.loads(notes[SAVED_STATE_ANNOTATION]) | {
        "digest": digest,
        "exactImage": f"sandfleet@{digest}",
    }
    earlier = {"status": {"imageID": saved["exactImage"]}}
    await world.kube.patch(CHECKPOINTS, world.namespace, saved["name"], earlier, subresource="status")
    noted = {"metadata": {"annotations": {SAVED_STATE_ANNOTATION: json.dumps(saved)}}}
    await world.kube.patch(SANDBOXES, world.namespace, sandbox.name, noted)
    await world.delete(CHECKPOINTS, saved["name"])  # It stays, since the sandbox refers to it.

    await done(world, "resume", sandbox)

    assert (await sandbox.run(f"echo $(cat {NOTE}) $KEY")).stdout == "work value\n"
    assert (await error_of(sandbox.run(f"printf work > {NOTE}", id="once")))[0] == "data_loss"
    assert (await world.pod_of(sandbox.name))["spec"]["containers"][0]["image"] == saved["exactImage"]

    await signal_agent(world, sandbox.name, signal.SIGKILL)

    async def is_told_of_the_restart():
        info = await done(world, "get", sandbox)
        return "restartedAt" in info and "its container restarted" in info.get("message", "")

    await eventually(is_told_of_the_restart)


def _no_mounts():
    spec = agent_spec()
    container_of(spec).update(volumeMounts=[], command=["python3", "-m", "sandfleet.agent"])
    return {"template": spec["template"]}


@system
async def test_g12_a_saved_sandbox_outlives_its_pod_and_is_told_what_it_lost(live_world):
    world = live_world
    await world.apply_pool(0, **agent_spec())

    async def frozen_until(note, end):
        sandbox = await working(world, note)
        await done(world, "pause", sandbox)
        await end(sandbox)

        async def told_of_the_loss():
            info = await done(world, "get", sandbox)
            return "lost" in info and info

        paused, resumed = await eventually(told_of_the_loss), await done(world, "resume", sandbox)
        assert (paused["state"], paused["pauseMode"], resumed["lost"]["what"]) == (
            "paused",
            "files",
            "memory",
        )
        assert await kept_by(sandbox) == (note, None)
        return resumed["lost"]["reason"]

    async def running():
        sandbox = await working(world, "older")
        paused = await done(world, "pause", sandbox)
        await done(world, "resume", sandbox)
        await sandbox.run(f"printf newer | tee {NOTE} ~/on-volume")
        await delete_pod(world, sandbox)
        await world.wait_for_state(sandbox.id, "paused")
        assert (await refused(world, "resume", sandbox, rollBack=False))[0] == "data_loss"
        resumed = await done(world, "resume", sandbox)
        assert (resumed["lost"]["what"], resumed["savedAt"]) == ("changes", paused["savedAt"])
        assert (await sandbox.run(f"cat {NOTE} ~/on-volume")).stdout == "oldernewer"
        return resumed["lost"]["reason"]

    assert await asyncio.gather(
        frozen_until("pod", lambda sandbox: delete_pod(world, sandbox)),
        frozen_until("agent", lambda sandbox: signal_agent(world, sandbox.name, signal.SIGKILL)),
        running(),
    ) == ["pod_lost", "restarted", "pod_lost"]


@system
async def test_g12_a_full_store_undoes_a_pause_and_damage_stops_a_resume(live_world):
    world = live_world
    await world.apply_pool(0, **agent_spec())
    sandbox = await working(world)
    await sandbox.run("head -c 4M /dev/urandom > /tmp/data")
    keeper = world.stack.pid(KEEPER)
    before = resource.prlimit(keeper, resource.RLIMIT_FSIZE)
    resource.prlimit(keeper, resource.RLIMIT_FSIZE, (3 * 2**20, before[1]))
    try:
        refusal, message = await error_of(sandbox.pause())
        assert (refusal, message.endswith("runs on: the snapshot store is full")) == ("unavailable", True)
        assert (await world.client.get(sandbox.id)).expires_at == sandbox.expires_at
        assert await kept_by(sandbox) == ("work", "S")

        await patch_spec(world, sandbox, paused=True, persistentContents=["filesystem"])
        await once(world, sandbox, lambda each: each.is_frozen and "store is full" in each.message)
        assert (await refused(world, "resume", sandbox, dropMemory=True))[0] == "wrong_state"
    finally:
        resource.prlimit(keeper, resource.RLIMIT_FSIZE, before)
    await once(world, sandbox, lambda each: each.reason == "Paused")

    await eventually_equal(lambda: len(stored(world)), 1)
    part = stored(world)[0] / "00000000"
    part.write_bytes(part.read_bytes()[:-9] + b"something")
    refusal, message = await refused(world, "resume", sandbox)
    assert (refusal, "stays paused" in message, "acceptDataLoss" in message) == ("data_loss", True, True)
    await once(world, sandbox, lambda each: each.paused and each.reason == "Paused" and each.saved)

    resumed = await done(world, "resume", sandbox, acceptDataLoss=True)
    assert (resumed["lost"]["what"], resumed.get("savedAt")) == ("files", None)
    assert (await sandbox.run(f"ls {NOTE} /tmp/data")).stdout == ""
    await eventually_equal(lambda: stored(world), [])


@system
async def test_g12_a_timed_pause_loses_nothing_while_the_signing_key_is_missing(live_world):
    world = live_world
    await world.apply_pool(0, **agent_spec())
    sandbox = await working(world)
    lock = (await world.sandbox(sandbox.name))["metadata"]["annotations"][LOCK_ANNOTATION]

    async def change(lock, paused):
        patch = {"metadata": {"annotations": {LOCK_ANNOTATION: lock}}, "spec": {"paused": paused}}
        await world.kube.patch(SANDBOXES, world.namespace, sandbox.name, patch)

    await change("of-another-key", paused=True)
    await once(world, sandbox, lambda each: each.is_frozen and "not saved" in each.message)
    assert await _is_stopped(world, sandbox)

    await change(lock, paused=False)
    await once(world, sandbox, lambda each: each.ready and not each.pause)
    await world.wait_for_state(sandbox.id, "running")
    assert await kept_by(sandbox) == ("work", "S")


@system
async def test_g12_a_pause_and_its_resume_outlast_each_party_at_each_step(live_world):
    world = live_world
    await world.apply_pool(0, **agent_spec())
    frozen, freed = await asyncio.gather(working(world, "frozen"), working(world, "freed"))
    await done(world, "pause", frozen)

    # The claimer dies after the freeze, and the keeper during the save.
    world.signal(KEEPER, signal.SIGSTOP)
    await done(world, "pause", freed, mode="files", timeoutSeconds=0)
    await eventually(lambda: _is_stopped(world, freed))
    await signal_agent(world, freed.name, signal.SIGSTOP)
    world.signal(KEEPER, signal.SIGCONT)
    name = (await once(world, freed, lambda each: each.pause)).pause.checkpoint_name
    await eventually(lambda: world.kube.get(CHECKPOINTS, world.namespace, name))
    await status_in(world, name, "Creating")
    await asyncio.gather(world.kill("claimer"), world.kill(KEEPER))
    await signal_agent(world, freed.name, signal.SIGCONT)
    await patch_spec(world, frozen, paused=False)
    await asyncio.gather(world.start("claimer"), world.start(KEEPER))
    await once(world, freed, lambda each: not each.pause and "interrupted" in each.pause_failure)
    await once(world, frozen, lambda each: not each.pause)
    assert [await kept_by(frozen), await kept_by(freed)] == [("frozen", "S"), ("freed", "S")]

    # The pod keeper misses both the pause and the resume, and then the claimer misses the new Pod.
    await world.kill("pod-keeper")
    await done(world, "pause", freed, mode="files", timeoutSeconds=0)
    await once(world, freed, is_kept)
    await done(world, "pause", frozen)
    await done(world, "resume", frozen)
    assert await kept_by(frozen) == ("frozen", "S")
    assert (await done(world, "resume", freed, timeoutSeconds=0))["state"] == "starting"
    await world.kill("claimer")
    await world.start("pod-keeper")
    await once(world, freed, lambda each: each.reason == "Restoring" and each.state(0) == "starting")

    # The new Pod's agent dies before the restore.
    await signal_agent(world, freed.name, signal.SIGKILL)
    await world.start("claimer")
    await world.wait_for_state(freed.id, "running")
    assert await kept_by(freed) == ("freed", None)
    await eventually_equal(lambda: len(stored(world)), 2)


async def _is_stopped(world, sandbox):
    stored = await once(world, sandbox, lambda each: each.ip)
    async with connect(stored.ip, stored.pod_uid) as agent:
        return agent.identity.paused


async def test_a_sandbox_in_a_member_pauses_with_its_memory_or_its_files(fleet):
    async with FleetPool(fleet) as pool:
        await pool.apply(0, "member-2=1,*=0", **agent_spec())
        await pool.wait_for_stock(0, 0, 1)
        sandbox = await working(fleet, clusters=["member-2"])
        for mode, process in ("memory", "S"), ("files", None):
            await done(fleet, "pause", sandbox, mode=mode)
            await done(fleet, "resume", sandbox)
            assert await kept_by(sandbox) == ("work", process)
        await sandbox.release()
        await eventually_equal(lambda: stored(fleet), [])
