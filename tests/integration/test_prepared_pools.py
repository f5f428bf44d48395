"""Pools with an owner and a preparation, on the process node."""

import asyncio
import signal

from sandfleet.resources.names import CHECKPOINTS
from tests.support.agent_pools import claim
from tests.support.fleet_pools import FleetPool
from tests.support.pauses import error_of, once, signal_agent
from tests.support.waiting import eventually
from tests.support.world import pod_template

INJECTED = {
    "template": {"spec": pod_template()["spec"] | {"terminationGracePeriodSeconds": 0}},
    "runtimes": [{"name": "agent-runtime"}],
    "claimDefaults": {"createOnNoStock": True},
}
# Each start notes the files and the variables that it saw. The ready command waits for that.
PREPARATION = {
    "user": "root",
    "workdir": "/var/lib/app",
    "env": {"COLOUR": "$(blue)", "SHAPE": "round"},
    "startCommand": "sleep .1; echo $(cat *.txt) $COLOUR $SHAPE >> starts; exec tail -f /dev/null",
    "readyCommand": "grep -qx tail /proc/*/comm",
}
FIRST_START, LATER_START = "built spare $(blue) round", "built mine $(blue) round"


async def snapshot_with_files(world):
    await world.apply_pool(0, "plain", preparation={}, **INJECTED)
    async with claim(world, "plain") as source:
        writing = "mkdir -p /var/lib/app; cd /var/lib/app; echo built > a.txt; echo spare > b.txt"
        assert (await source.run(writing, user="root")).exit_code == 0
        assert (await source.run("whoami; sudo whoami")).stdout.split() == ["user", "root"]
        return await source.take_snapshot()


async def starts_seen_by(sandbox):
    """It also checks the defaults, and that one start command runs."""
    shown = await sandbox.run("echo $(whoami) $PWD $COLOUR $SHAPE $(grep -lx tail /proc/*/comm | wc -l)")
    assert shown.stdout == "root /var/lib/app $(blue) square 1\n", shown
    return (await sandbox.files.read("/var/lib/app/starts")).decode().splitlines()


async def stop_after_failure(world, pool, cause):
    await world.wait_for_reason("MembersFailing", pool, saying=cause)
    await world.scale(0, pool)


async def test_a_prepared_sandbox_keeps_its_files_and_defaults_whatever_becomes_of_it(live_world):
    world = live_world
    built = await snapshot_with_files(world)
    await world.full_pool(1, owner=world.owner, preparation=PREPARATION | {"snapshot": built.id}, **INJECTED)
    [warm] = await world.warm_names()

    await world.apply_pool(1, "thief", owner="another", preparation={"snapshot": built.id}, **INJECTED)
    await stop_after_failure(world, "thief", "snapshot was not restored")

    sandbox = await claim(world, env_vars={"SHAPE": "square"})
    assert sandbox.name == warm
    assert await starts_seen_by(sandbox) == [FIRST_START]
    assert (
        await sandbox.run("echo $(whoami) $PWD $COLOUR", user="user")
    ).stdout == "user /var/lib/app $(blue)\n"
    cell = await sandbox.run_code("echo $(whoami) $PWD $COLOUR $SHAPE", language="bash")
    assert cell.stdout == "root /var/lib/app $(blue) square\n"

    # A pause that keeps no file comes back as new, in a warm Pod.
    await sandbox.run("rm b.txt")
    await world.wait_until_full(1)
    [donor] = await world.warm_names()
    await sandbox.pause(mode="volumes", accept_data_loss=True)
    await sandbox.resume()
    assert (await world.pod_of(sandbox.name))["metadata"]["name"] == donor
    assert await starts_seen_by(sandbox) == [FIRST_START]

    await sandbox.run("rm b.txt; echo mine > c.txt")
    await sandbox.pause(mode="memory")
    await sandbox.resume()
    assert await starts_seen_by(sandbox) == [FIRST_START]

    # On this node a container's files outlast it, and so must not be restored again.
    await signal_agent(world, sandbox.name, signal.SIGKILL)
    await once(world, sandbox, lambda stored: stored.restarts == 1 and stored.ready)
    assert await starts_seen_by(sandbox) == [FIRST_START, LATER_START]

    # From here on the pool's snapshot is unusable, and the stock has the file that the sandbox has deleted.
    await world.wait_until_full(1)
    [stored] = [each for each in await world.objects(CHECKPOINTS) if each["status"].get("pool") == "plain"]
    await world.kube.patch(
        CHECKPOINTS,
        world.namespace,
        stored["metadata"]["name"],
        {"status": {"digest": "0"}},
        subresource="status",
    )
    await sandbox.pause(mode="files")
    await sandbox.resume()
    assert await starts_seen_by(sandbox) == [FIRST_START, LATER_START, LATER_START]

    [child] = (await sandbox.fork()).sandboxes
    assert await starts_seen_by(child) == [FIRST_START, *[LATER_START] * 3]

    # A start command that fails on the owner's files must not keep the owner from them.
    await child.run("echo 'exit 7' > ~/.bash_profile")
    saved = await child.take_snapshot()
    await child.pause(mode="files")
    restored, _ = await asyncio.gather(claim(world, None, snapshot=saved.id), child.resume())
    for each in (child, restored):
        assert "exited with code 7" in (await world.wait_for_state(each.id, "running"))["message"]
        shown = await each.run("echo $PWD $COLOUR $(cat *.txt)", user="user")
        assert shown.stdout == "/var/lib/app $(blue) built mine\n"


async def test_stock_that_has_only_defaults_takes_saved_files(live_world):
    world = live_world
    await world.full_pool(1, preparation={"workdir": "app", "env": {"COLOUR": "blue"}}, **INJECTED)
    sandbox = await claim(world)
    await sandbox.files.write("note", "mine")  # As in E2B, that is in the home.
    await sandbox.pause(mode="files")
    await world.wait_until_full(1)
    [donor] = await world.warm_names()
    await sandbox.resume()
    assert (await world.pod_of(sandbox.name))["metadata"]["name"] == donor
    assert (await sandbox.run("echo $PWD $COLOUR $(cat ~/note)")).stdout == "/home/user/app blue mine\n"


async def test_a_failed_preparation_shows_its_cause_in_the_pool_and_in_the_claim(live_world):
    world = live_world
    cases = {
        "start": (
            {"startCommand": "echo no port >&2; exit 3", "readyCommand": "false"},
            "code 3; its last output: no port",
        ),
        "ready": (
            {"readyCommand": "echo not yet; false", "readyTimeoutSeconds": 3},
            "within 3 s: it exited with code 1; its last output: not yet",
        ),
        "user": ({"user": "nobody-here"}, "has no user 'nobody-here'"),
    }
    for name, (preparation, _) in cases.items():
        await world.apply_pool(int(name != "start"), name, preparation=preparation, **INJECTED)

    # At once, since a pool starts new Pods until it is stopped.
    (code, message), *_ = await asyncio.gather(
        error_of(claim(world, "start")),
        *(stop_after_failure(world, name, cases[name][1]) for name in ("ready", "user")),
    )
    assert code == "setup_failed" and cases["start"][1] in message, message

    async def failures():
        return await world.events("preparation_failed")

    await eventually(failures)


async def test_a_member_prepares_its_stock_from_the_hubs_snapshot(fleet):
    built = await snapshot_with_files(fleet)
    async with FleetPool(fleet) as pool:
        preparation = PREPARATION | {"snapshot": built.id}
        await pool.apply(0, "member-1=1", owner=fleet.owner, preparation=preparation, **INJECTED)
        await pool.wait_for_stock(0, 1, 0)
        sandbox = await claim(fleet, env_vars={"SHAPE": "square"})
        assert sandbox.cluster == "member-1"
        assert await starts_seen_by(sandbox) == [FIRST_START]
