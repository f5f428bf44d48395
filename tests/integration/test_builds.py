"""The template builder's steps, cache and limits, on the process node."""

import asyncio
import re
import shutil

import pytest

from sandfleet.kube.resource import PODS
from sandfleet.messages.errors import SandfleetError
from sandfleet.resources.names import CHECKPOINTS, SANDBOX_SETS, TEMPLATE_BUILDS
from tests.support import checkpoints
from tests.support.agent_pools import agent_spec, claim, container_of
from tests.support.builds import archive, copy_step, entry, start_build, step
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import BAD_IMAGE, name_of

BUILDER = "template-builder"
# Each run of it prints another number.
STAMP = step("RUN", "echo stamp $RANDOM$RANDOM | tee -a ~/stamps")
GATE = step("RUN", "echo at the gate; until [ -e /tmp/go ]; do sleep 0.05; done; rm /tmp/go")


def stamps(log):
    return [line for line in log if line.startswith("stamp ")]


async def running_sandboxes(world, count):
    async def found():
        running = [each for each in await world.client.list() if each.state == "running" and each.token]
        assert len(running) == count, running
        return running or True

    return await eventually(found)


async def test_every_step_reaches_the_sandbox_and_only_what_changed_runs_again(live_world):
    world = live_world
    await world.apply_owner(maxWarmSandboxes=0)  # Nothing here needs their Pods.
    upload = archive({"src/main.py": "print(1)"}, entry("src/tool", mode=0o755))
    steps = [
        STAMP,
        step("ENV", "APP", "/opt/app", "PATH", "/opt/app/bin:$PATH", "TEXT", "$(id) 'q'"),
        step("USER", "root"),
        step("WORKDIR", "$APP"),
        step("WORKDIR", "sub"),
        await copy_step(world, upload, "src", "../bin", "", ""),
        step("RUN", "echo $(whoami) $PWD $APP > seen; seq 250; tool", "user"),
    ]
    commands = {"startCommand": "pwd > /tmp/started; sleep 1000", "readyCommand": "test -s /tmp/started"}
    first = await start_build(world, "app", *steps, **commands)
    built, log = await first.ended(), await first.log()
    assert re.fullmatch(r"python:3@sha256:[0-9a-f]{64}", built["result"]["image"])
    assert [line for line in log if line.isdecimal()] == [str(number) for number in range(1, 251)]
    assert await first.log(level="warn") == [
        "The local stack has no images: this build runs on the stack's own root"
    ]

    claims = len(await world.some_events("claimed", 2))
    again = await start_build(world, "other-name", *steps, **commands)
    unchanged = await again.ended()
    assert (unchanged["pool"], unchanged["result"]) == (built["pool"], built["result"])
    assert sum(line.startswith("CACHED") for line in await again.log()) == len(steps)
    assert "unchanged" in [each["reason"] for each in await world.some_events("template_built", 2)]
    assert len(await world.events("claimed")) == claims

    changed = await start_build(world, "app", *steps[:-1], {**steps[-1], "force": True}, STAMP)
    await changed.ended()
    log = await changed.log()
    assert (len(stamps(log)), sum(line.startswith("CACHED") for line in log), "250" in log) == (1, 6, True)

    child = await start_build(world, "child", step("ENV", "APP", "$APP/2"), fromTemplate="other-name")
    await child.ended()
    async with claim(world, None, template="child") as sandbox:
        script = (
            'cat seen /tmp/started ../bin/main.py; echo; whoami; echo "$APP $TEXT"; cat /home/user/stamps'
        )
        assert (await sandbox.run(script)).stdout.splitlines() == [
            *("user /opt/app/sub /opt/app", "/opt/app/sub", "print(1)", "root", "/opt/app/2 $(id) 'q'"),
            *stamps(await first.log()),
        ]
    await running_sandboxes(world, 0)


@pytest.mark.system
async def test_building_again_repairs_a_template_whose_files_were_lost_or_damaged(live_world):
    world = live_world
    await world.apply_owner(maxWarmSandboxes=0)

    async def built():
        build = await start_build(world, "app", step("WORKDIR", "/opt/app"))
        snapshot = (await build.ended())["result"]["snapshot"]
        [layer] = [
            each for each in await world.objects(CHECKPOINTS) if each["status"]["checkpointId"] == snapshot
        ]
        [folder] = [each for each in checkpoints.stored(world) if layer["metadata"]["uid"] in each.name]
        return folder

    shutil.rmtree(await built())
    part = await built() / "00000000"
    data = part.read_bytes()
    part.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(SandfleetError, match="damaged in the store"):
        await claim(world, None, template="app", reserve_failed_sandbox=True)  # So it tries only once.
    assert await built() != part.parent
    async with claim(world, None, template="app") as sandbox:
        # A build that goes on from this layer does not make /code, so the layer must have it.
        assert (await sandbox.run("ls -d $PWD /code")).stdout.split() == ["/code", "/opt/app"]


async def test_a_failed_build_names_its_step_and_leaves_the_last_good_one(live_world):
    world = live_world
    allowed = ["docker.io/**", BAD_IMAGE.partition(":")[0]]
    await world.apply_owner(templates={"allowedImages": allowed, "diskMB": 2048})
    await world.apply_pool(0, "base", **agent_spec())

    async def builder_knows_the_pool():
        return "error" not in await world.ask("template", {"namespace": world.namespace, "template": "base"})

    async def builder_knows_the_policy():
        return (await first.ask("build-status", build=first.id, limit=0))["build"]["diskMB"] == 2048

    await eventually(builder_knows_the_pool)
    first = await start_build(world, "app", fromTemplate="base")
    good = await first.ended()
    await eventually(builder_knows_the_policy)
    assert "snapshot" not in good["result"] and not await world.objects(CHECKPOINTS)
    hostile = await copy_step(world, archive({"../out": "x" * 2**20}), ".", "/opt")
    failures = [
        ([step("ENV", "A", "1"), step("RUN", "seq 10100; echo why >&2; exit 3")], {}, "2", "exit status 3"),
        ([hostile], {}, "1", "'../out' leads outside the upload"),
        ([], {"startCommand": "echo no port; exit 4", "readyCommand": "false"}, "finalize", "no port"),
        ([], {"fromImage": BAD_IMAGE}, "base", "failed to pull"),
    ]
    builds = [
        await start_build(world, "app" if number == 0 else f"app:{number}", *steps, **recipe)
        for number, (steps, recipe, _, _) in enumerate(failures)
    ]
    for build, (_, _, at, cause) in zip(builds, failures, strict=True):
        status = await build.ended("Error")
        assert (status["step"], cause in status["message"]) == (at, True), status
    message, end_of_log = (await builds[0].status())["message"], await builds[0].log(9950)
    assert message.startswith("step 2 (RUN seq 10100;") and "\n10100" in message
    assert (len(end_of_log), end_of_log[-2].startswith("The log is full")) == (52, True)
    standing = (await first.ask("template", template="app:default"))["template"]["build"]
    assert (standing["id"], standing["pool"]) == (first.id, good["pool"])
    await world.some_events("template_build_failed", len(failures))
    await eventually_equal(lambda: world.objects(PODS), [])


@pytest.mark.system
async def test_identical_builds_share_one_turn_and_run_which_outlives_its_builder_and_its_sandbox(live_world):
    world = live_world
    builds = [await start_build(world, name, STAMP, GATE, force=True) for name in ("a", "a", "b")]
    await builds[-1].wait_for_line("at the gate")
    before, [first] = await builds[0].log(), await running_sandboxes(world, 1)
    await world.delete(TEMPLATE_BUILDS, builds.pop(0).id)

    async def wait_at_gate(times):
        async def count():
            return (await builds[0].log()).count("at the gate")

        await eventually_equal(count, times)
        return (await running_sandboxes(world, 1))[0]

    await world.kill(BUILDER)
    await world.start(BUILDER, builds_at_once_per_owner=1)
    await world.wait_until_settled()
    await world.wait_for_state(first.id, "ended", "released")
    await (await wait_at_gate(2)).release()
    third = await wait_at_gate(3)
    later = await start_build(world, "c", GATE)
    await later.wait_for_line("Waiting for other builds to finish")
    assert await world.metric(BUILDER, "sandfleet_template_build_runs", state="waiting") == 1
    await third.files.write("/tmp/go", "")
    statuses, logs = [await each.ended() for each in builds], [await each.log() for each in builds]
    assert statuses[0]["pool"] == statuses[1]["pool"] and logs[0] == logs[1]
    assert logs[0][: len(before)] == before and len(stamps(logs[0])) == 1

    await later.wait_for_line("at the gate")
    [unwanted] = await running_sandboxes(world, 1)
    await world.delete(TEMPLATE_BUILDS, later.id)
    await world.wait_for_state(unwanted.id, "ended", "released")


@pytest.mark.system
async def test_g12_layers_are_evicted_within_their_budget_but_never_while_something_refers_to_them(
    live_world,
):
    world = live_world
    spec = agent_spec(volumeClaimTemplates=None)
    del container_of(spec)["volumeMounts"]
    await world.apply_pool(0, **spec)
    await world.apply_owner(maxSnapshots=0, maxSnapshotBytes=0)
    source = await claim(world, create_on_no_stock=True)

    async def layer(name):
        hold = {"annotations": {"hold.sandfleet.io/test": "2999-01-01T00:00:00Z"}}
        return await checkpoints.outcome(world, name, hold, sandboxId=source.id, layer="0" * 64)

    async def used_at(name, year):
        hold = {"hold.sandfleet.io/test": f"{year}-01-01T00:00:00Z"}
        await world.kube.patch(CHECKPOINTS, world.namespace, name, {"metadata": {"annotations": hold}})

    async def kept():
        return sorted(map(name_of, await world.objects(CHECKPOINTS)))

    saved = {name: await layer(name) for name in ("in-pool", "spare")}
    size = max(each["sizeBytes"] for each in saved.values())
    preparation = {"snapshot": saved["in-pool"]["checkpointId"]}
    await world.apply_pool(0, "built", **spec, owner=world.owner, preparation=preparation)
    await asyncio.gather(*(used_at(name, 2000) for name in saved))
    await world.apply_owner(templates={"maxBytes": size * 3 // 2})
    await eventually_equal(kept, ["in-pool"])
    refused = await layer("refused")
    assert "templates.maxBytes" in refused["message"]
    await used_at("refused", 2000)

    await world.delete(CHECKPOINTS, "in-pool")
    async with claim(world, "built", create_on_no_stock=True):
        await world.delete(SANDBOX_SETS, "built")
        await eventually_equal(kept, ["in-pool"])
        assert (await checkpoints.status_in(world, "in-pool", "Succeeded", "Terminating"))[
            "phase"
        ] == "Succeeded"
    await eventually_equal(kept, [])
    assert not checkpoints.stored(world)
