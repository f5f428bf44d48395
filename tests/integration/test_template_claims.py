"""Claims that name a built template, and pools that have an owner."""

import json
import signal

import pytest

from sandfleet.kube import Rejected
from sandfleet.resources import names
from tests.support.agent_pools import claim
from tests.support.builds import built_pool, start_build, step, stored_build
from tests.support.pauses import error_of
from tests.support.waiting import eventually, eventually_equal


async def test_only_its_owner_reaches_a_template_and_its_pool_at_each_door(world):
    theirs = f"ns-{world.namespace}"
    for name, owner in (("tpl-mine", world.owner), ("tpl-idle", world.owner), ("tpl-theirs", theirs)):
        await built_pool(world, name, owner)
    await world.apply_pool(0, "base", claimDefaults={"createOnNoStock": True})
    build = await stored_build(world, world.owner, "tpl-mine", "default", "v1")
    await stored_build(world, world.owner, None, "next")
    their_build = await stored_build(world, theirs, "tpl-theirs", "default")

    for reference in ("app", "app:v1", f"app:{build}"):
        sandbox = await claim(world, None, template=reference)
        assert (sandbox.template, sandbox.build, sandbox.pool) == ("app", build, "tpl-mine")
    shown = await world.run("sandfleet", "claim", "--template", "base", "-n", world.namespace, "-o", "json")
    assert {name: json.loads(shown)["sandbox"].get(name) for name in ("pool", "template")} == {
        "pool": "base",
        "template": None,
    }

    for pool, template, code, words in (
        (None, "app:next", "not_found", "is not ready"),
        (None, f"app:{their_build}", "not_found", "does not exist: it has no such build"),
        (None, "bse", "not_found", "does not exist; did you mean base?"),
        (None, "tpl-theirs", "not_found", "does not exist"),
        (None, "App!", "invalid", "template: the name"),
        ("base", "app", "invalid", "template rules out pool"),
        ("tpl-theirs", None, "unknown_pool", "has no pool tpl-theirs"),
    ):
        got, message = await error_of(claim(world, pool, template=template))
        assert got == code and words in message, message

    async def outcome(name, **spec):
        await world.apply(names.SANDBOX_CLAIMS, "SandboxClaim", name, spec=spec)

        async def completed():
            status = (await world.kube.get(names.SANDBOX_CLAIMS, world.namespace, name)).get("status", {})
            return status.get("phase") == "Completed" and status

        return await eventually(completed)

    assert "has no pool tpl-mine" in (await outcome("by-pool", templateName="tpl-mine"))["message"]
    assert (await outcome("by-template", template="app"))["claimedReplicas"] == 1
    [taken] = await world.objects(names.SANDBOXES, f"{names.OWNER_LABEL}={theirs}")
    assert taken["metadata"]["annotations"][names.BUILT_FROM_ANNOTATION] == f"app:{their_build}"

    async def listed():
        return {pool.name: pool.owner for pool in await world.client.pools(world.namespace)}

    await eventually_equal(listed, {"base": None, "tpl-mine": world.owner})
    for name in ("base", "tpl-idle"):
        await world.wait_until_full(0, name)
    async with world.http.get(f"{world.stack.health_url('pool-scaler')}/metrics") as response:
        lines = [line for line in (await response.text()).splitlines() if world.namespace in line]
    assert any('"base"' in line for line in lines) and not any("tpl-idle" in line for line in lines)

    with pytest.raises(Rejected, match="owner cannot be changed"):
        await world.kube.patch(names.SANDBOX_SETS, world.namespace, "tpl-mine", {"spec": {"owner": None}})


@pytest.mark.system
async def test_a_claim_gets_the_build_of_the_last_reply_although_the_watcher_lags(live_world):
    world = live_world
    old = await start_build(world, "app", step("ENV", "AGE", "old"))
    await old.ended()
    new = await start_build(world, "app:next", step("ENV", "AGE", "new"))
    await new.ended()
    first = await claim(world, None, template="app")
    assert (first.build, (await first.run("echo $AGE")).stdout) == (old.id, "old\n")
    [child] = (await first.fork()).sandboxes
    assert (child.template, child.build) == ("app", old.id)

    world.signal("watcher", signal.SIGSTOP)
    try:
        await new.ask("assign-tags", template="app:next", tags=["default"])
        fields = {"pool": None, "template": "app", "createOnNoStock": False, "wait": False}
        refusal = (await world.claim("moved", **fields))["error"]
    finally:
        world.signal("watcher", signal.SIGCONT)
    assert f"pool {(await new.status())['pool']} is empty" in refusal["message"]
