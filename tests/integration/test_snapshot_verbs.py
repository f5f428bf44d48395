"""Snapshots, claims from them and forks, over NATS and through the clients, the command and kubectl."""

import asyncio
import json
import signal
import time

import pytest

from sandfleet.client import AsyncClient, Client, SandfleetError
from sandfleet.envd.caller import connect
from sandfleet.resources.names import CHECKPOINTS, SANDBOX_CLAIMS
from sandfleet.runtime.sandboxes.snapshots import RESTORE
from tests.support.agent_pools import agent_spec, claim, container_of, pod_home
from tests.support.fleet_pools import FleetPool
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import code, condition, name_of

system = pytest.mark.system


async def prepared(world, text="prepared", **options):
    await world.apply_pool(0, **agent_spec())
    sandbox = await claim(world, **options)
    await sandbox.files.write("note", text)
    return sandbox


async def note_in(sandbox):
    return (await sandbox.run("cat note")).stdout


async def refusal(call):
    with pytest.raises(SandfleetError) as raised:
        await call
    return raised.value


async def test_without_a_keeper_the_verbs_say_so_and_claims_go_on(world):
    assert "snapshot-keeper" not in world.stack.running()
    await world.full_pool(1, agent={})
    sandbox = await claim(world, skip_init_runtime=True)
    assert "has no initialised agent" in (await refusal(sandbox.take_snapshot())).message
    for verb, body in (
        ("snapshots", {}),
        ("delete-snapshot", {"snapshot": "x"}),
        ("claim", {"id": "a", "snapshot": "x"}),
    ):
        error = (await world.ask(verb, body))["error"]
        assert (error["code"], "no snapshot-keeper" in error["message"]) == ("unavailable", True), error
    assert await world.is_ready("claimer")


@system
async def test_a_snapshot_is_its_owners_alone_and_outlives_its_source(live_world):
    world, client = live_world, live_world.client
    source = await prepared(world, "first", env_vars={"KEY": "s3cret"})
    first = await source.take_snapshot(id="once", name="ready", retention_seconds=3600)
    assert (first.name, first.state, first.sandbox, first.pool) == ("ready", "ready", source.id, "pool")
    assert (first.kept.files, first.kept.processes) == (True, False)
    assert 3000 < first.expires_at.timestamp() - time.time() <= 3601
    assert (await refusal(source.take_snapshot(id="once", name="other"))).code == "conflict"
    assert (
        await refusal(source.take_snapshot(id="once", name="ready", keep_forever=True))
    ).code == "conflict"
    assert "neither memory nor processes" in (await refusal(source.take_snapshot(memory=True))).message

    await source.files.write("note", "second")
    shown = await world.run("sandfleet", "snapshot", source.id, "--name", "ready", "--keep-forever")
    second = (await client.snapshots(sandbox=source.id))[0]
    assert second.id in shown and "files, but no processes" in shown
    await world.apply_owner(maxSnapshots=2)

    async def is_over_quota():
        reply = await world.ask("snapshot", {"id": "third", "sandbox": source.id, "name": "ready"})
        assert code(reply) == "quota_exceeded", reply
        return True

    await eventually(is_over_quota)
    await source.release()
    assert (await source.take_snapshot(id="once", name="ready", retention_seconds=3600)).id == first.id
    listed = [(each.id, each.name, bool(each.expires_at)) for each in await client.snapshots()]
    assert listed == [(second.id, "ready", False), (first.id, None, True)]

    async with AsyncClient(world.stack.nats_url, owner=f"{world.owner}-other") as other:
        assert await other.snapshots() == []
        for call in (
            other.claim(snapshot=first.id),
            other.claim(snapshot="ready"),
            other.delete_snapshot(first.id),
        ):
            assert (await refusal(call)).code == "not_found"

    by_name, by_id = await asyncio.gather(
        client.claim(snapshot="ready", id="job"), client.claim(snapshot=first.id)
    )
    assert (await by_name.run('echo "$(cat note) ${KEY-unset}"')).stdout == "second unset\n"
    assert (await note_in(by_id), by_id.snapshot, by_id.kept.processes) == ("first", first.id, False)

    assert await world.run("sandfleet", "delete-snapshot", "ready") == f"deleted {second.id}\n"
    assert (await client.claim(snapshot="ready", id="job")).id == by_name.id
    assert (await refusal(client.claim(snapshot="ready"))).code == "not_found"
    assert first.id in (table := await world.run("sandfleet", "snapshots")) and second.id not in table
    await client.delete_snapshot(first.id)
    await eventually_equal(lambda: world.objects(CHECKPOINTS), [])


@system
async def test_a_fork_inherits_survives_a_repeat_and_reports_each_failure(live_world):
    world = live_world
    options = {"labels": {"run": "7"}, "previews": "private", "https_ports": [8443]}
    source = await prepared(world, env_vars={"KEY": "value"}, **options)
    await world.apply_owner(maxSandboxes=3)

    made = await source.fork(3, id="split", lifetime_seconds=500)
    assert [child.claim for child in made.children] == ["split-0", "split-1", "split-2"]
    assert [child.error.code for child in made.children if child.error] == ["quota_exceeded"]
    assert len({(each.id, each.token, each.preview_token) for each in (source, *made.sandboxes)}) == 3
    for child in made.sandboxes:
        assert (await child.run('echo "$(cat note) $KEY"')).stdout == "prepared value\n"
        assert {name: getattr(child, name) for name in options} == options
        assert (child.forked_from, child.snapshot, child.kept.processes) == (source.id, None, False)
    assert await world.client.snapshots() == []
    await eventually_equal(lambda: world.objects(CHECKPOINTS), [])

    await source.release()
    with Client(world.stack.nats_url, owner=world.owner) as blocking:
        again = await asyncio.to_thread(blocking.fork, source.id, count=3, id="split", lifetime_seconds=500)
    assert [each.id for each in again.sandboxes] == [each.id for each in made.sandboxes]
    command = ("sandfleet", "fork", source.id, "--count", "3", "--id", "split", "--lifetime", "500s")
    shown = await world.run(*command, expect=1)
    assert made.sandboxes[0].id in shown and "Forked 2 of 3. Kept: files, but no processes." in shown
    assert (await refusal(source.fork(2, id="split"))).code == "conflict"
    assert (await refusal(source.fork())).code == "wrong_state"
    assert len((await world.client.release(batch="split")).released) == 2


@system
async def test_g12_a_fork_outlasts_its_claimer_and_then_its_source(live_world):
    world = live_world
    source = await prepared(world, env_vars={"KEY": "value"})
    body = {"id": "split", "sandbox": source.id, "count": 2, "createOnNoStock": False, "waitSeconds": 0.2}

    async def is_under_way():
        reply = await world.ask("fork", body)
        assert reply.get("done") is False, reply

    await is_under_way()
    await world.wait_for_step("split-1", "waiting_for_stock")
    await world.kill("claimer")
    await world.start("claimer")
    await is_under_way()
    await world.wait_until_waiting(2)

    await source.release()
    await world.start("claimer-2")
    for _ in range(8):  # Some reach the claimer that never saw the source.
        await is_under_way()
    await world.scale(2)
    made = await world.client.fork(source.id, id="split", count=2, create_on_no_stock=False)
    shown = [(await each.run('echo "$(cat note) $KEY"')).stdout for each in made.sandboxes]
    assert shown == ["prepared value\n"] * 2
    await eventually_equal(lambda: world.objects(CHECKPOINTS), [])


@system
async def test_a_sandbox_claim_names_a_snapshot(live_world):
    world = live_world
    await world.apply_pool(0, **agent_spec())
    async with AsyncClient(world.stack.nats_url, owner=f"ns-{world.namespace}") as client:
        source = await client.claim("pool", namespace=world.namespace)
        await source.files.write("note", "declared")
        spec = {"sandboxName": source.name, "snapshotName": "ready"}
        await world.apply(CHECKPOINTS, "Checkpoint", "mine", spec=spec)

        async def names():
            return [each.name for each in await client.snapshots()]

        async def reason():
            job = await world.kube.get(SANDBOX_CLAIMS, world.namespace, "job")
            return job.get("status", {}).get("claimedReplicas"), condition(job, "Completed").get("status")

        await eventually_equal(names, ["ready"])
        await world.apply(SANDBOX_CLAIMS, "SandboxClaim", "job", spec={"snapshot": "ready"})
        await eventually_equal(reason, (1, "True"))
        assert [await note_in(each) for each in await client.list() if each.snapshot] == ["declared"]
        await client.delete_snapshot("ready")


@system
async def test_g12_neither_another_image_nor_damage_uses_up_a_pool(live_world):
    world, spec = live_world, agent_spec()
    snapshot = await (await prepared(world)).take_snapshot()
    container_of(spec)["image"] = "sandfleet:next"
    await world.full_pool(1, "next", **spec)
    warm = await world.warm_names("next")

    error = await refusal(claim(world, "next", snapshot=snapshot.id))
    assert (error.code, "needs the image sandfleet@sha256:" in error.message) == ("wrong_state", True), error
    assert await world.warm_names("next") == warm
    await world.apply_pool(1, "next", allowedImages=["sandfleet"], **spec)

    async def allowed():
        return (await world.claim("swap", pool="next", snapshot=snapshot.id)).get("sandbox")

    swapped = await world.client.get((await eventually(allowed))["id"])
    assert (await note_in(swapped), swapped.image.startswith("sandfleet@sha256:")) == ("prepared", True)

    # As if the tag had been pushed again. A sandbox that is made on demand shows its digest only later.
    (taken,) = await world.objects(CHECKPOINTS)

    async def set_image_id(image_id):
        patch = {"status": {"imageID": image_id}}
        await world.kube.patch(CHECKPOINTS, world.namespace, name_of(taken), patch, subresource="status")

    await set_image_id(earlier := f"sandfleet@sha256:{'a' * 64}")
    pinned = await claim(world, snapshot=snapshot.id)
    assert (await note_in(pinned), pinned.image) == ("prepared", earlier)
    await set_image_id(taken["status"]["imageID"])

    (part,) = (world.stack.directory / "snapshots").glob(f"{world.owner}.*/00000000")
    part.write_bytes(part.read_bytes()[::-1])
    for claim_id in "one", "one", "two", "three":
        assert code(await world.claim(claim_id, snapshot=snapshot.id)) == "data_loss"

    async def failed_for_damage():
        return [each for each in await world.events("claim_failed") if each["reason"] == "data_loss"]

    await eventually(failed_for_damage)
    await eventually_equal(lambda: _count(world, "sandbox_setup_failed"), 2)  # One was of the moved tag.
    assert [each.state for each in await world.client.snapshots()] == ["damaged"]
    assert not {"one", "two", "three"} & {each.claim for each in await world.client.list()}
    await world.client.delete_snapshot(snapshot.id)


async def _count(world, kind):
    return len(await world.events(kind, world.owner))


async def stalled_restore(world, snapshot, **options):
    """A claim, and its sandbox, whose claimer has asked a frozen keeper for the restore."""
    spec = agent_spec()
    container = container_of(spec)
    container["command"][-1] = (
        "(until rm ~/die 2>/dev/null; do sleep 0.05; done; kill -KILL $$$$) &\n"  # Kubernetes halves $$.
        f"until [ -e ~/go ]; do sleep 0.05; done\n{container['command'][-1]}"
    )
    del container["readinessProbe"]
    await world.full_pool(1, "gated", **spec)
    asked = await world.listen(RESTORE)
    claiming = asyncio.create_task(claim(world, "gated", id="job", snapshot=snapshot.id, **options))
    sandbox = (await world.wait_for_step("job", "waiting_ready"))["sandbox"]
    world.signal("snapshot-keeper", signal.SIGSTOP)
    try:
        (await pod_home(world, sandbox["name"]) / "go").touch()
        await eventually(lambda: asked)
        assert (await world.client.get(sandbox["id"])).token is None
    except BaseException:
        world.signal("snapshot-keeper", signal.SIGCONT)
        raise
    return claiming, sandbox


@system
async def test_g12_the_claimer_dies_during_a_restore_and_the_snapshot_is_deleted(live_world):
    world = live_world
    snapshot = await (await prepared(world)).take_snapshot()
    claiming, locked = await stalled_restore(world, snapshot)
    await world.kill("claimer")
    world.signal("snapshot-keeper", signal.SIGCONT)
    await world.kube.call("DELETE", CHECKPOINTS.path(world.namespace))
    await world.start("claimer")

    sandbox = await claiming
    assert (sandbox.id, await note_in(sandbox)) == (locked["id"], "prepared")
    assert list((await world.locks()).values()).count("job") == 1


@system
async def test_g12_a_restart_before_the_hand_over_leads_to_another_restore(live_world):
    world = live_world
    proxy = await world.start_behind_proxy("claimer")
    snapshot = await (await prepared(world)).take_snapshot()
    claiming, locked = await stalled_restore(world, snapshot, env_vars={"KEY": "value"})
    pod = await world.pod(locked["name"])

    async def boot():
        async with connect(pod["status"]["podIP"], pod["metadata"]["uid"]) as agent:
            return agent.identity.boot

    async def is_restored():
        (record,) = await world.stored(
            "SANDFLEET_RECORDS", f"sandfleet.internal.records.*.claim.{world.owner}.job"
        )
        return json.loads(record.body).get("restoredBoot")

    async def has_restarted():
        (now,) = await asyncio.gather(boot(), return_exceptions=True)
        return isinstance(now, str) and now != first

    proxy.requests_flow.clear()  # The claimer gets as far as the Secret for its variables.
    world.signal("snapshot-keeper", signal.SIGCONT)
    first = await eventually(is_restored)
    home = await pod_home(world, locked["name"])
    for name in "go", "die":  # The gate stays open whatever the restore has removed.
        (home / name).touch()
    await eventually(has_restarted)
    proxy.requests_flow.set()

    assert await note_in(await claiming) == "prepared"
    await eventually_equal(lambda: _count(world, "snapshot_restored"), 2)
    await world.client.delete_snapshot(snapshot.id)


async def test_a_snapshot_from_the_hub_is_restored_in_a_member(fleet):
    async with FleetPool(fleet) as pool:
        await pool.apply(1, "member-2=1,*=0", **agent_spec())
        await pool.wait_for_stock(1, 0, 1)
        source = await claim(fleet, clusters=["hub"])
        await source.files.write("note", "from the hub")
        snapshot = await source.take_snapshot()

        copy = await fleet.client.claim(snapshot=snapshot.id, clusters=["member-2"])
        assert (copy.cluster, await note_in(copy)) == ("member-2", "from the hub")
        (child,) = (await copy.fork(clusters=["hub"])).sandboxes
        assert (child.cluster, await note_in(child)) == ("hub", "from the hub")
        await fleet.client.delete_snapshot(snapshot.id)
        await copy.release()
