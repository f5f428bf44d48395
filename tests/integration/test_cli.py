"""The commands, as a person or a script runs them."""

import asyncio
import json
import re
import signal
import sys

import pytest

from sandfleet.kube.resource import CRDS, LEASES
from tests.support.waiting import eventually


async def test_claim_get_list_pools_and_release(world):
    await world.full_pool(2)
    claim = ("sandfleet", "claim", "pool", "-n", world.namespace)

    shown = dict(
        line.split(maxsplit=1)
        for line in (await world.run(*claim, "-l", "run=42,a=b", "--lifetime", "1h30m")).splitlines()
    )
    result = json.loads(await world.run(*claim, "--id", "job", "-o", "json"))

    assert (shown["state"], shown["labels"], shown["expires"]) == ("running", "a=b,run=42", "in 90m")
    assert result == await world.claim("job")
    got, listed, pools = await asyncio.gather(
        world.run("sandfleet", "get", "--claim", "job", "-o", "json"),
        world.run("sandfleet", "list", "-l", "run=42"),
        world.run("sandfleet", "pools", "-n", world.namespace),
    )
    assert json.loads(got) == {"sandbox": result["sandbox"]}
    assert [line.split()[0] for line in listed.splitlines()] == ["ID", shown["id"]]
    pool = dict(zip(*map(str.split, pools.splitlines()), strict=False))
    assert (pool["POOL"], pool["DESIRED"], pool["CLAIMED"], pool["WAITING"]) == ("pool", "2", "2", "0")
    assert await world.run("sandfleet", "release", shown["id"]) == f"released {shown['id']}\n"
    await world.client.release(claim="job")
    assert "is ended (released); use a new id" in await world.run(*claim, "--id", "job", expect=1)


async def test_failures_name_their_cause_and_exit_non_zero(world):
    unknown, as_json, neither, no_keys = await asyncio.gather(
        world.run("sandfleet", "claim", "nope", expect=1),
        world.run("sandfleet", "get", "nope", "-o", "json", expect=1),
        world.run("sandfleet", "release", expect=1),
        world.run("sandfleet", "run", "gateway", "--signing-keys", "k1:hunter2", expect=2),
    )
    assert unknown.endswith("error: unknown_pool: namespace default has no pool nope\n")
    assert '"code": "not_found"' in as_json
    assert "give exactly one of: sandbox, claim, selector" in neither
    assert no_keys.startswith("--signing-keys (SANDFLEET_SIGNING_KEYS): must be id:secret pairs")
    assert "hunter2" not in no_keys


async def test_an_interrupted_claim_is_cancelled(world):
    await world.full_pool(0)
    claim = await world.spawn("sandfleet", "claim", "pool", "-n", world.namespace, "--id", "job")
    await world.wait_until_waiting(1)

    claim.send_signal(signal.SIGTERM)

    assert await claim.wait() == 130
    assert (await world.claim("job"))["error"]["code"] == "cancelled"


async def test_status_shows_every_service_and_watch(world):
    await world.wait_until_healthy()

    def names_every_service(shown):
        return [service["service"] for service in json.loads(shown)["services"]] == world.stack.services

    await world.run_until(names_every_service, "sandfleet", "status", "-o", "json")

    await world.stop("gateway")

    lines = (r"^gateway .* not answering$", r"^hub +pods +\d+ +\ds ago .* fresh$")
    await world.run_until(
        lambda shown: all(re.search(line, shown, re.MULTILINE) for line in lines),
        "sandfleet",
        "status",
        expect=1,
    )


async def test_tail_shows_the_past_filtered_and_safe_for_a_terminal(world):
    await world.full_pool(2)
    for claim_id in ("one", "two"):
        await world.claim(claim_id)
    await world.ask("claim", {"id": "evil", "pool": "pool", "\x1b[2J\n": 1})
    await world.client.release(claim="one")
    await eventually(lambda: world.events("released"))
    tail = ("sandfleet", "tail", "--since", "10m")

    by_claim, by_owner, by_service, objects = await asyncio.gather(
        world.run(*tail, "--owner", world.owner, "--claim", "one", "-o", "json"),
        world.run(*tail, "--owner", world.owner),
        world.run(*tail, "-n", world.namespace, "--pool", "pool", "--service", "pool-scaler"),
        world.run_until(
            lambda shown: f"{world.owner}/two" in shown, *tail, "--objects", "--owner", world.owner
        ),
    )

    events = [json.loads(line) for line in by_claim.splitlines()]
    assert [(event["specversion"], event["type"]) for event in events] == [
        ("1.0", "io.sandfleet.claimed"),
        ("1.0", "io.sandfleet.released"),
    ]
    assert [line.split()[2] for line in by_owner.splitlines()] == [
        "claimed",
        "claimed",
        "claim_rejected",
        "released",
    ]
    assert "\x1b" not in by_owner
    assert {tuple(line.split()[1:3]) for line in by_service.splitlines()} == {("pool-scaler", "scaled_up")}
    assert re.search(rf"put +Sandbox .* Running, ready, claimed by {world.owner}/two$", objects, re.MULTILINE)


@pytest.mark.system
async def test_a_live_tail_goes_on_after_nats_has_lost_its_disk(world):
    await world.full_pool(0)
    await world.claim("before", wait=False)
    await eventually(lambda: world.events("claim_failed"))
    tail = await world.spawn("sandfleet", "tail", "--owner", world.owner, "-o", "json")
    seen = []

    async def read():
        async for line in tail.stdout:
            seen.append(json.loads(line)["data"]["claim"])

    async def shows(claim_id):
        await world.claim(claim_id, wait=False)
        return claim_id in seen

    reading = asyncio.create_task(read())
    await eventually(lambda: shows("live"))
    await world.wipe_nats()
    await world.wait_until_healthy()
    await eventually(lambda: shows("after"))

    reading.cancel()
    assert "before" not in seen


async def test_install_changes_nothing_if_another_system_owns_a_crd(world):
    name, label = "sandboxsets.agents.kruise.io", "app.kubernetes.io/managed-by"
    assert f"installed {name}" in await world.run("sandfleet", "install")
    await world.kube.patch(CRDS, "", name, {"metadata": {"labels": {label: "Helm"}}})
    try:
        assert f"{name} belongs to another system" in await world.run("sandfleet", "install", expect=1)
        assert (await world.kube.get(CRDS, "", name))["metadata"]["labels"] == {label: "Helm"}
    finally:
        await world.kube.patch(CRDS, "", name, {"metadata": {"labels": {label: "sandfleet"}}})


@pytest.mark.system
async def test_an_idle_stack_writes_nothing_to_kubernetes_but_leases(live_world):
    world = live_world
    await world.full_pool(2)
    await world.claim("job")
    await world.wait_until_full(2)

    async def is_quiet_over_several_renewals():
        before, renewals = await world.api_writes(), set()

        async def renewed_enough():
            renewals.add(
                (await world.kube.get(LEASES, "sandfleet-system", "sandfleet-watcher"))["spec"]["renewTime"]
            )
            return len(renewals) > 6

        await eventually(renewed_enough)
        assert set(await world.api_writes() - before) == {"leases"}
        return True

    await eventually(is_quiet_over_several_renewals)


@pytest.mark.system
async def test_the_demo_runs_outside_the_checkout(tmp_path):
    pipe = asyncio.subprocess.PIPE
    demo = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "sandfleet.cli", "demo", cwd=tmp_path, stdout=pipe
    )

    shown = (await demo.communicate())[0].decode()

    assert demo.returncode == 0
    name = re.search(r"Got (base-\w+)", shown)[1]
    assert f"| tee index.html\nHello from {name} at 127." in shown
    assert f"200 Hello from {name} at 127." in shown
    assert f"alice/job-17: released {name}" in shown
    assert list(tmp_path.iterdir()) == []


@pytest.mark.system
async def test_the_fleet_demo_loses_a_member_and_no_claim(tmp_path):
    demo = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "sandfleet.cli", "demo", "--fleet", cwd=tmp_path, stdout=asyncio.subprocess.PIPE
    )

    shown = (await demo.communicate())[0].decode()

    assert demo.returncode == 0
    assert re.search(r"\d+ in hub, \d+ in member-1", shown)
    assert "All 60 were served, with 60 different sandboxes" in shown
    assert re.search(r"sandfleet list: \d+ running, \d+ unreachable", shown)
    assert "80 in all, which are the 80 that were claimed" in shown
