"""A pause or a resume loses nothing that its caller has not agreed to lose."""

import json
import time
from datetime import datetime

import pytest

from sandfleet.client import SandfleetError
from sandfleet.kube import Rejected, Resource
from sandfleet.kube.resource import PODS, VOLUME_CLAIMS
from sandfleet.messages.base import format_time
from sandfleet.resources.names import SANDBOXES
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import code, condition, name_of, pod_template

VOLUME = {"metadata": {"name": "data"}, "spec": {"resources": {"requests": {"storage": "1Gi"}}}}
POLICIES = Resource("admissionregistration.k8s.io", "v1", "validatingadmissionpolicies")
BINDINGS = Resource("admissionregistration.k8s.io", "v1", "validatingadmissionpolicybindings")
ACCEPT = "sandfleet.io/accept-data-loss"
DAY = 86400


async def with_volume(world, **options):
    await world.full_pool(1, volumeClaimTemplates=[VOLUME])
    return await world.client.claim("pool", namespace=world.namespace, **options)


async def patch(world, name, **fields):
    await world.kube.patch(SANDBOXES, world.namespace, name, fields)


async def days_left(world, name):
    end = datetime.fromisoformat((await world.sandbox(name))["spec"]["shutdownTime"])
    return round((end.timestamp() - time.time()) / DAY)


async def lose_volume(world, name):
    await world.delete(VOLUME_CLAIMS, f"data-{name}")
    await world.wait_until_gone(VOLUME_CLAIMS, f"data-{name}")


async def test_a_resume_without_its_volume_fails_by_name_until_that_loss_is_accepted(world):
    sandbox = await with_volume(world)
    await sandbox.pause()
    await lose_volume(world, sandbox.name)

    with pytest.raises(SandfleetError, match=f"data_loss: .*data-{sandbox.name}.*acceptDataLoss"):
        await sandbox.resume()
    await sandbox.refresh()
    assert sandbox.state == "paused"
    assert await world.kube.get(VOLUME_CLAIMS, world.namespace, f"data-{sandbox.name}") is None
    await world.run("sandfleet", "resume", sandbox.id, "--accept-data-loss")

    # That was for one loss, and kubectl is no way around it.
    await patch(world, sandbox.name, spec={"paused": True})
    await world.wait_until_gone(PODS, sandbox.name)
    await lose_volume(world, sandbox.name)
    await patch(world, sandbox.name, spec={"paused": False})

    async def refused():
        obj = await world.sandbox(sandbox.name)
        return obj["status"]["phase"], f"data-{sandbox.name}" in obj["status"].get("message", "")

    await eventually_equal(refused, ("Paused", True))


async def test_a_sandbox_that_was_created_paused_has_lost_no_volume(world):
    spec = {"template": pod_template(), "volumeClaimTemplates": [VOLUME], "paused": True}
    await world.apply(SANDBOXES, "Sandbox", "own", spec=spec)

    async def reason():
        return condition(await world.sandbox("own")).get("reason")

    await eventually_equal(reason, "Paused")
    await patch(world, "own", spec={"paused": False})

    await eventually_equal(reason, "PodReady")


async def test_a_resume_that_a_policy_refuses_stays_paused_and_says_why(world):
    sandbox = await with_volume(world)
    await sandbox.pause()
    volume = await world.kube.get(VOLUME_CLAIMS, world.namespace, f"data-{sandbox.name}")
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    here = {"matchLabels": {"kubernetes.io/metadata.name": world.namespace}}
    policy = {
        "matchConstraints": {"resourceRules": [rule], "namespaceSelector": here},
        "validations": [{"expression": "false", "message": "no pods today"}],
    }
    binding = {"policyName": world.namespace, "validationActions": ["Deny"]}
    for resource, spec in ((POLICIES, policy), (BINDINGS, binding)):
        await world.kube.create(resource, {"metadata": {"name": world.namespace}, "spec": spec})

    async def admits_pods():
        pod = pod_template() | {"metadata": {"name": "probe"}}
        try:
            return bool(
                await world.kube.call("POST", PODS.path(world.namespace), pod, query={"dryRun": "All"})
            )
        except Rejected:
            return False

    try:
        await eventually_equal(admits_pods, False)
        with pytest.raises(SandfleetError, match=r"forbidden: .*stays paused.*no pods today"):
            await sandbox.resume()
    finally:
        for resource in (BINDINGS, POLICIES):
            await world.kube.call("DELETE", resource.path("", world.namespace))
    await sandbox.refresh()
    assert (sandbox.state, "no pods today" in sandbox.message) == ("paused", True)
    await eventually_equal(lambda: days_left(world, sandbox.name), 30)
    await eventually(admits_pods)
    await sandbox.resume()

    kept = await world.kube.get(VOLUME_CLAIMS, world.namespace, name_of(volume))
    assert (sandbox.state, sandbox.message) == ("running", None)
    assert kept["metadata"]["uid"] == volume["metadata"]["uid"]


async def test_a_resume_that_has_not_started_by_its_expiry_is_paused_again(world):
    sandbox = await with_volume(world)
    await sandbox.pause()
    await patch(world, sandbox.name, spec={"template": {"spec": {"nodeSelector": {"no-such": "node"}}}})

    reply = await world.ask("resume", {"sandbox": sandbox.id, "lifetimeSeconds": 0.5, "shorten": True})

    assert "stays paused" in reply["error"]["message"]
    await eventually_equal(lambda: days_left(world, sandbox.name), 30)


async def test_one_without_volumes_whose_new_pod_runs_but_is_not_ready_by_its_expiry_is_paused_again(world):
    await world.full_pool(1)
    sandbox = await world.client.claim("pool", namespace=world.namespace)
    await sandbox.pause(accept_data_loss=True)
    gates = [{"conditionType": "example.com/never"}]
    await patch(world, sandbox.name, spec={"template": {"spec": {"readinessGates": gates}}})
    await sandbox.resume(timeout_seconds=0)

    async def status():
        now = (await world.sandbox(sandbox.name))["status"]
        return now["phase"], "podInfo" in now

    await eventually_equal(status, ("Resuming", True))
    await sandbox.extend(0.1, shorten=True)

    await eventually_equal(status, ("Paused", False))


async def test_a_pause_that_would_keep_nothing_is_refused_however_it_is_asked_for(world):
    await world.full_pool(1)
    sandbox = await world.client.claim("pool", namespace=world.namespace)
    pod = (await world.pod(sandbox.name))["metadata"]["uid"]

    for body in ({}, {"afterSeconds": 500}):
        assert code(await world.ask("pause", {"sandbox": sandbox.id} | body)) == "data_loss"
    assert code(await world.claim("pausing", pauseOnExpiry=True)) == "data_loss"
    await patch(world, sandbox.name, spec={"pauseTime": format_time(time.time())})

    assert ACCEPT in (await eventually(lambda: world.events("pause_refused")))[0]["message"]
    assert ACCEPT in (await world.wait_for_state(sandbox.id, "running"))["message"]
    assert (await world.pod(sandbox.name))["metadata"]["uid"] == pod
    await patch(world, sandbox.name, metadata={"annotations": {ACCEPT: "pause"}})
    await world.wait_until_gone(PODS, sandbox.name)
    await sandbox.resume()
    assert code(await world.ask("pause", {"sandbox": sandbox.id})) == "data_loss"
    await sandbox.pause(accept_data_loss=True)
    assert sandbox.state == "paused"


async def test_each_pause_starts_a_retention_and_the_command_shows_its_date(world):
    sandbox = await with_volume(world, lifetime_seconds=2 * DAY)
    run_end = sandbox.expires_at

    await sandbox.pause()

    assert await days_left(world, sandbox.name) == 30
    date = f"{sandbox.expires_at.astimezone():%Y-%m-%d}"
    assert date in await world.run("sandfleet", "list")
    await sandbox.resume()
    assert sandbox.expires_at == run_end

    # With kubectl, and as the run ends.
    soon = format_time(time.time() + 1)
    await patch(world, sandbox.name, spec={"paused": True, "shutdownTime": soon})
    await eventually_equal(lambda: days_left(world, sandbox.name), 30)
    await patch(world, sandbox.name, spec={"paused": False})
    await eventually_equal(lambda: days_left(world, sandbox.name), 0)
    resumed = await world.wait_for_state(sandbox.id, "running")
    assert resumed["expiresAt"] > format_time(time.time() + 3000), json.dumps(resumed)


async def test_a_sandbox_that_pauses_on_expiry_outlives_its_thirtieth_day(world):
    sandbox = await with_volume(world, pause_on_expiry=True)
    now = format_time(time.time())

    await patch(world, sandbox.name, spec={"pauseTime": now, "shutdownTime": now})

    paused = await world.wait_for_state(sandbox.id, "paused")
    assert paused["expiresAt"] > format_time(time.time() + 29 * DAY)
    await eventually_equal(lambda: days_left(world, sandbox.name), 30)
