"""One pool across the hub and two members."""

import asyncio
import contextlib
import json
import signal

import e2b
import pytest
from nats.errors import NoRespondersError

from sandfleet.bus.streams import delete_stream, last_message, stream_info
from sandfleet.kube.resource import CONFIG_MAPS, CRDS, NAMESPACES, SECRETS
from sandfleet.resources.installation.crds import definitions
from sandfleet.resources.installation.install import install_crds
from sandfleet.resources.names import (
    OFFLOADINGS,
    PEDIA_CLUSTERS,
    SANDBOX_SETS,
    SANDBOX_TEMPLATES,
    SANDBOXES,
    SYSTEM_NAMESPACE,
)
from tests.support.agent_pools import agent_spec, misleading_variables, sdk_variables
from tests.support.clusters import b64
from tests.support.fleet_pools import FleetPool
from tests.support.internet import PUBLIC, Internet, reached
from tests.support.mirrors import until
from tests.support.traffic_policies import apply_policy, programmed
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import SERVING, UNSCHEDULABLE, code, condition, pod_template


@pytest.fixture
async def pool(fleet):
    async with FleetPool(fleet) as handle:
        yield handle


def where(reply):
    assert reply["status"] == "claimed", reply
    return reply["sandbox"]["cluster"]


async def test_claims_prefer_the_hub_then_priority_and_can_be_narrowed_or_cordoned(fleet, pool):
    await pool.annotate_member("member-2", "sandfleet.io/priority", "5")
    await pool.apply(1, "member-1=3, member2=9, *=2")
    await pool.wait_for_stock(1, 3, 2)
    await pool.wait_for_event("pool", "FailedReflection", "no member member2; did you mean member-2?")
    table = await fleet.run("sandfleet", "pools", "-n", fleet.namespace)
    assert [line.split()[1:4] for line in table.splitlines()] == [
        ["POOL", "CLUSTER", "DESIRED"],
        *(["pool", cluster, size] for cluster, size in (("hub", "1"), ("member-1", "3"), ("member-2", "2"))),
    ]
    await fleet.stop("pool-scaler")
    assert [where(await fleet.claim(f"job-{number}")) for number in range(2)] == ["hub", "member-2"]
    assert where(await fleet.claim("named", clusters=["hub", "member-1"])) == "member-1"
    assert (
        where(await fleet.claim("labelled", clusterSelector="sandfleet.io/registration=member-1"))
        == "member-1"
    )
    assert "there is no member-9" in (await fleet.claim("wrong", clusters=["member-9"]))["error"]["message"]

    await fleet.run("sandfleet", "clusters", "cordon", "member-2")
    pool.undo_annotation("member-2", "sandfleet.io/cordoned")
    await pool.wait_for_problem("member-2", "Cordoned")
    assert where(await fleet.claim("last")) == "member-1"
    refused = await fleet.claim("none", wait=False)
    assert (code(refused), "member-2: Cordoned" in refused["error"]["message"]) == ("no_stock", True)
    assert (await fleet.ask("get", {"claim": "job-1"}))["sandbox"]["state"] == "running"

    waiting = asyncio.create_task(fleet.claim("waits"))
    await fleet.wait_for_step("waits", "waiting_for_stock")
    await fleet.run("sandfleet", "clusters", "uncordon", "member-2")
    assert where(await waiting) == "member-2"
    assert where(await fleet.claim("cold", clusters=["member-1"], createOnNoStock=True)) == "member-1"

    await fleet.apply_owner(maxSandboxes=7)
    assert code(await fleet.claim("over", createOnNoStock=True)) == "quota_exceeded"


async def test_a_sandbox_in_a_member_is_reached_paused_and_released_like_any_other(fleet, pool):
    await fleet.restart(
        "reflector", configmap_reflection_type="AllowList", secret_reflection_type="AllowList"
    )
    await pool.put(CONFIG_MAPS, "ConfigMap", "used", data={"A": "1"})
    await pool.put(SECRETS, "Secret", "used", data={"B": b64("2")})
    await pool.put(SECRETS, "Secret", "unused")
    sources = [{"configMapRef": {"name": "used"}}, {"secretRef": {"name": "used"}}]
    template = pod_template(**SERVING["spec"]["containers"][0], envFrom=sources)
    await pool.put(SANDBOX_TEMPLATES, "SandboxTemplate", "shared", spec={"template": template})
    await pool.apply(0, "member-1=1", templateRef={"name": "shared"})
    await pool.wait_for_stock(0, 1, 0)
    assert await pool.copy(SECRETS, "unused") is None

    sandbox = await fleet.client.claim("pool", namespace=fleet.namespace)
    assert (sandbox.cluster, sandbox.namespace, sandbox.remote_namespace) == (
        "member-1",
        fleet.namespace,
        pool.remote,
    )
    assert await fleet.fetch(sandbox) == (200, sandbox.ip)
    assert [each.id for each in await fleet.client.list()] == [sandbox.id]
    assert (await fleet.ask("pause", {"sandbox": sandbox.id, "acceptDataLoss": True}))["sandbox"][
        "state"
    ] == "paused"
    await pool.put(SANDBOX_TEMPLATES, "SandboxTemplate", "shared", spec={"template": SERVING})
    await pool.wait_for_copy(SANDBOX_TEMPLATES, "shared", lambda copy: "envFrom" not in str(copy["spec"]))
    await pool.wait_for_stock(0, 1, 0)
    await pool.settle()
    assert [bool(await pool.copy(resource, "used")) for resource in (CONFIG_MAPS, SECRETS)] == [True, True]
    resumed = (await fleet.ask("resume", {"sandbox": sandbox.id}))["sandbox"]
    assert await fleet.fetch(sandbox) == (200, resumed["ip"])
    assert (await fleet.ask("release", {"sandbox": sandbox.id}))["released"] == [sandbox.id]
    await fleet.wait_for_state(sandbox.id, "ended", "released")
    await eventually_equal(lambda: pool.copy(SANDBOXES, sandbox.name), None)
    assert [event["cluster"] for event in await fleet.some_events("claimed")] == ["member-1"]
    for resource in (CONFIG_MAPS, SECRETS):
        await pool.wait_for_no_copy(resource, "used")


async def test_the_e2b_sdk_works_in_a_member(fleet, pool, monkeypatch):
    for name in misleading_variables():
        monkeypatch.delenv(name)
    for name, value in (await sdk_variables(fleet)).items():
        monkeypatch.setenv(name, value)
    await pool.apply(0, "member-2=1", **agent_spec())
    await pool.wait_for_stock(0, 0, 1)

    sandbox = await e2b.AsyncSandbox.create("pool", envs={"PLACE": "far away"})
    await sandbox.files.write("note", "kept")
    await sandbox.pause()
    await sandbox.connect()
    assert (await sandbox.commands.run('echo "$(cat note) $PLACE"')).stdout == "kept far away\n"
    assert [each.sandbox_id for each in await e2b.AsyncSandbox.list().next_items()] == [sandbox.sandbox_id]
    assert (await fleet.client.get(sandbox.sandbox_id)).cluster == "member-2"
    assert await sandbox.kill()


async def test_g10_trouble_in_the_hub_is_not_blamed_on_a_member_and_costs_one_sandbox(fleet, pool):
    await pool.apply(0, "member-2=2", **agent_spec())
    await pool.wait_for_stock(0, 0, 2)
    keys = (SECRETS, SYSTEM_NAMESPACE, "sandfleet-agent-keys")
    good = (await fleet.kube.get(*keys))["data"]
    await fleet.kube.patch(*keys, {"data": {"keys": b64("mistyped")}})
    try:
        await fleet.restart("claimer")
        await pool.wait_for_stock(0, 0, 2)
        error = (await fleet.claim("job", timeoutSeconds=5))["error"]
    finally:
        await fleet.kube.patch(*keys, {"data": good})

    assert (error["code"], "sandfleet-agent-keys" in error["message"]) == ("timeout", True), error
    assert not await fleet.events("claim_moved")
    assert where(await fleet.claim("later")) == "member-2"


async def test_g2_g10_a_member_freezes_in_a_burst(fleet, pool):
    await pool.apply(2, "member-1=12,member-2=4")
    await pool.wait_for_stock(2, 12, 4)
    early = (await fleet.claim("early", clusters=["member-1"], batch="all"))["sandbox"]
    paused = (await fleet.claim("paused", clusters=["member-1"]))["sandbox"]
    await fleet.ask("pause", {"sandbox": paused["id"], "acceptDataLoss": True})
    in_member = {"early": "unreachable", "paused": "paused"}

    fleet.signal("member-1", signal.SIGSTOP)
    replies = await asyncio.gather(*(fleet.claim(f"job-{number}", batch="all") for number in range(16)))
    assert set(map(where, replies)) <= {"hub", "member-2"}
    assert await eventually(lambda: fleet.events("claim_moved"))
    await pool.wait_for_problem("member-1", "Unreachable")

    async def states():
        return {each.claim: each.state for each in await fleet.client.list() if each.cluster == "member-1"}

    assert await states() == in_member
    for service in ("watcher", "claimer"):
        await fleet.restart(service)
    await eventually_equal(states, in_member)
    assert (await fleet.ask("get", {"sandbox": early["id"]}))["sandbox"]["state"] == "unreachable"
    await pool.wait_for_problem("member-1", "Unreachable")

    fleet.signal("member-1", signal.SIGCONT)
    handed = {reply["id"]: [(where(reply), reply["sandbox"]["name"])] for reply in replies}
    await pool.wait_for_problem("member-1", "")
    await fleet.wait_for_state(early["id"], "running")
    await fleet.client.release(paused["id"])
    await eventually_equal(pool.locks, handed | {"early": [("member-1", early["name"])]})

    async def searched():
        selector = f"sandfleet.io/owner={fleet.owner}"
        found = await fleet.run(
            "kubectl", "--context", "search", "get", "sandboxes", "-A", "-l", selector, "-o", "json"
        )
        return sorted(each["metadata"]["name"] for each in json.loads(found)["items"])

    await eventually_equal(
        searched, sorted([early["name"], *(reply["sandbox"]["name"] for reply in replies)])
    )

    fleet.signal("member-1", signal.SIGSTOP)
    await pool.wait_for_problem("member-1", "Unreachable")
    error = (await fleet.ask("release", {"batch": "all"}))["error"]
    assert (error["code"], "released 16, but not the 1 in member-1" in error["message"]) == (
        "unavailable",
        True,
    )
    fleet.signal("member-1", signal.SIGCONT)


async def test_g2_a_lock_that_landed_unanswered_is_removed_when_its_member_returns(fleet, pool, tmp_path):
    async with pool.behind_a_relay("member-1", tmp_path) as relay:
        await pool.apply(0, "*=1")
        await pool.wait_for_stock(0, 1, 1)
        # A connection that is open already, so that the lock is sent although no reply comes.
        await asyncio.gather(*(fleet.claim(f"warm-{number}", clusters=["member-1"]) for number in range(2)))
        await fleet.ask("release", {"selector": "!nothing"})
        await pool.wait_for_stock(0, 1, 1)
        relay.replies_flow.clear()
        reply = await fleet.claim("job")
        assert where(reply) == "member-2"
        assert [cluster for cluster, _ in (await pool.locks())["job"]] == ["member-1", "member-2"]
        relay.replies_flow.set()
        await eventually_equal(pool.locks, {"job": [("member-2", reply["sandbox"]["name"])]})
        assert (await fleet.claim("job"))["sandbox"]["id"] == reply["sandbox"]["id"]


async def test_g2_a_lock_that_is_left_in_a_frozen_member_is_not_listed_as_a_second_sandbox(fleet, pool):
    await pool.apply(0, template=UNSCHEDULABLE)
    await pool.wait_for_stock(0, 0, 0)
    where_to = {"clusters": ["member-1", "member-2"], "createOnNoStock": True}
    claiming = asyncio.create_task(fleet.claim("job", batch="all", **where_to))
    await fleet.wait_for_step("job", "waiting_ready")

    async def listed():
        return [sandbox.cluster for sandbox in await fleet.client.list()]

    assert await listed() == ["member-1"]
    fleet.signal("member-1", signal.SIGSTOP)
    await eventually_equal(listed, ["member-2"])
    assert code(await fleet.ask("release", {"batch": "all"})) is None
    assert code(await claiming) == "cancelled"
    fleet.signal("member-1", signal.SIGCONT)
    await eventually_equal(pool.locks, {})


async def test_g10_a_sandbox_that_was_missed_in_a_silent_member_is_unavailable_and_no_other_id_is(
    fleet, pool
):
    await pool.apply(0, "*=1")
    await pool.wait_for_stock(0, 1, 1)
    held = (await fleet.claim("job", clusters=["member-1"]))["sandbox"]["id"]
    placed = (
        (await stream_info(fleet.bus, "SANDFLEET_RECORDS")).subjects[0].replace(">", f"placed.{fleet.owner}")
    )
    note = await last_message(fleet.bus, "SANDFLEET_RECORDS", f"{placed}.{held}")
    # As another claimer leaves NATS, when this one hears nothing of the sandbox.
    await fleet.bus.publish_acked(f"{placed}.missed", note.body)
    fleet.signal("member-1", signal.SIGSTOP)
    await pool.wait_for_problem("member-1", "Unreachable")

    for verb in ("get", "release"):
        assert code(await fleet.ask(verb, {"sandbox": "missed"})) == "unavailable"
        assert code(await fleet.ask(verb, {"sandbox": "never"})) == "not_found"
    assert code(await fleet.ask("get", {"sandbox": "missed"}, f"{fleet.owner}-other")) == "not_found"
    fleet.signal("member-1", signal.SIGCONT)


async def test_g2_a_claimer_that_starts_with_nothing_learns_of_members_before_it_answers(fleet, pool):
    await pool.apply(1, "member-1=1")
    await pool.wait_for_stock(1, 1, 1)
    sandbox = (await fleet.claim("job", clusters=["member-1"]))["sandbox"]

    async def first_list():
        while True:
            with contextlib.suppress(NoRespondersError):
                if "error" not in (reply := await fleet.ask("list", {})):
                    return [each["id"] for each in reply["sandboxes"]]

    async def has_waited_for_the_watcher():
        problems = {cache.problem for each in await fleet.status("claimer") for cache in each.caches}
        return problems and "not loaded yet" not in problems

    await fleet.stop("claimer")
    await delete_stream(fleet.bus, "SANDFLEET_RECORDS")
    fleet.signal("watcher", signal.SIGSTOP)
    await fleet.start("claimer", wait=False)
    await eventually(has_waited_for_the_watcher)
    listed = asyncio.create_task(first_list())
    repeated = asyncio.create_task(fleet.claim("job", clusters=["member-1"]))
    fleet.signal("watcher", signal.SIGCONT)
    assert await listed == [sandbox["id"]]
    assert (await repeated)["sandbox"]["id"] == sandbox["id"]


async def test_g4_withdrawing_a_pool_or_a_namespace_waits_for_its_claimed_sandboxes(fleet, pool):
    await pool.apply(0, "*=1")
    await pool.wait_for_stock(0, 1, 1)
    sandbox = (await fleet.claim("job", clusters=["member-1"]))["sandbox"]

    await pool.apply(0, "*=1", annotations={})
    await pool.wait_for_stock(0, 0)
    await pool.wait_for_problem("member-1", "Withdrawn")
    assert (
        code(await fleet.claim("late", clusters=["member-1"], createOnNoStock=True, wait=False)) == "no_stock"
    )
    await pool.apply(0, "*=1")
    await pool.wait_for_stock(0, 1, 1)
    await pool.wait_for_problem("member-1", "")

    await fleet.delete(OFFLOADINGS, "offloading")

    def is_waiting(found):
        ready = found["status"]["remoteNamespacesConditions"]["member-1"][-1]
        return "its sandboxes in the member to end: 1 left" in ready["message"]

    await until(pool.offloading, is_waiting)
    await eventually_equal(lambda: fleet.members["member-2"].get(NAMESPACES, "", pool.remote), None)
    await fleet.wait_for_state(sandbox["id"], "running")
    assert (await pool.copy(SANDBOX_SETS, "pool"))["spec"]["replicas"] == 0
    await fleet.ask("release", {"claim": "job"})
    await fleet.wait_until_gone(OFFLOADINGS, "offloading")


async def test_stock_holds_up_no_withdrawal_without_its_template_or_in_a_member_that_was_dropped(fleet, pool):
    await pool.put(SANDBOX_TEMPLATES, "SandboxTemplate", "shared", spec={"template": pod_template()})
    await pool.apply(0, "*=1", templateRef={"name": "shared"})
    await pool.wait_for_stock(0, 1, 1)
    async with pool.labelled("member-2", None):
        await pool.wait_for_stock(0, 1)
        await fleet.delete(SANDBOX_TEMPLATES, "shared")
        await pool.wait_for_problem("member-1", "TemplateNotFound")
        await fleet.delete(SANDBOX_SETS, "pool")
        await pool.wait_for_no_copy(SANDBOX_SETS, "pool")
        await fleet.delete(OFFLOADINGS, "offloading")
        await fleet.wait_until_gone(OFFLOADINGS, "offloading")


async def test_g14_a_member_that_would_drop_or_refuses_the_firewall_says_what_to_do(fleet, pool):
    member = fleet.members["member-2"]
    [older] = [crd for crd in definitions() if crd["spec"]["names"]["kind"] == "SandboxSet"]
    del older["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"][
        "firewall"
    ]

    async def keeps_it():
        trial = {"apiVersion": SANDBOX_SETS.api_version, "kind": "SandboxSet", "metadata": {"name": "trial"}}
        trial["spec"] = {"replicas": 0, "firewall": {}}
        stored = await member.call("POST", SANDBOX_SETS.path("default"), trial, query={"dryRun": "All"})
        return "firewall" in stored["spec"]

    await pool.apply(0, "*=1")
    await pool.wait_for_stock(0, 1, 1)
    try:
        await member.apply(CRDS, older)
        await eventually_equal(keeps_it, False)
        await pool.apply(0, "*=1", firewall={"defaults": {"allowInternetAccess": False}})

        await pool.wait_for_problem("member-1", "FirewallUnavailable")
        remedy = "PediaCluster member-1 sandfleet.io/pod-security=privileged"
        assert remedy in (await pool.rows())["member-1"].problem
        await pool.wait_for_problem("member-2", "Outdated: it lacks the hub's spec.firewall")
        await pool.wait_until_told("SandboxSet/pool", "reflection_refused", "without spec.firewall")
        assert code(await fleet.claim("open", wait=False)) == "no_stock"
    finally:
        await install_crds(member, [SANDBOX_SETS])
        await eventually_equal(keeps_it, True)


async def test_g14_a_sandbox_in_a_member_gets_its_rules_the_hubs_policies_and_its_secrets(fleet, pool):
    targets = api, listed, rejected, _ = "https://api.test", *(f"http://{each}:8000" for each in PUBLIC[5:8])
    headers = {"api.test": [{"transform": {"headers": {"X-Key": "literal"}}}]}
    rules = {"allowInternetAccess": False, "allowOut": ["api.test", *PUBLIC[5:7]], "rules": headers}
    await pool.annotate_member("member-1", "sandfleet.io/pod-security", "privileged")
    async with Internet(fleet.stack) as internet:
        await pool.apply(0, "member-1=1", **agent_spec(firewall={}))
        await pool.wait_for_stock(0, 1, 0)
        sandbox = await fleet.client.claim("pool", namespace=fleet.namespace, network=rules)
        assert (sandbox.cluster, await reached(sandbox, *targets)) == ("member-1", {api, listed, rejected})
        assert "literal" in [each.headers.get("X-Key") for each in internet.requests]

        await apply_policy(fleet, "one", {"action": "reject", "to": [{"cidr": f"{PUBLIC[6]}/32"}]})
        await programmed(fleet, "one")
        assert await reached(sandbox, *targets) == {api, listed}
        assert (await fleet.some_events("egress_denied"))[0]["sandbox"] == sandbox.id
        await sandbox.release()


async def test_a_member_whose_addresses_overlap_is_reported_and_avoided(fleet, pool):
    await pool.apply(1)
    await pool.wait_for_stock(1, 1, 1)
    await fleet.stop("pod-keeper")
    [ours] = await fleet.warm_sandboxes()
    [theirs] = [each async for each in pool.member.items(SANDBOXES, pool.remote)]
    address = {"status": {"podInfo": {"podIP": ours["status"]["podInfo"]["podIP"]}}}
    await pool.member.patch(SANDBOXES, pool.remote, theirs["metadata"]["name"], address, subresource="status")
    await pool.wait_for_problem("member-1", "AddressOverlap: hub has a sandbox at")
    assert [where(await fleet.claim(name)) for name in ("first", "second")] == ["hub", "member-2"]
    await fleet.start("pod-keeper")
    await pool.wait_for_problem("member-1", "")


async def test_a_member_that_stops_hosting_keeps_its_claimed_sandboxes_until_they_are_given_up(fleet, pool):
    await pool.apply(0, "member-1=1", template=SERVING)
    await pool.wait_for_stock(0, 1, 0)
    sandbox = await fleet.client.claim("pool", namespace=fleet.namespace)
    async with pool.labelled("member-1", "false"):
        await pool.wait_for_stock(0, 0, 0)
        assert (await fleet.fetch(sandbox))[0] == 200
        await pool.label("member-1", None)
        await until(
            lambda: fleet.kube.get(PEDIA_CLUSTERS, "", "member-1"),
            lambda cluster: "1 claimed sandbox" in condition(cluster, "Draining").get("message", ""),
        )
        assert "1 claimed sandbox" in await fleet.run("sandfleet", "clusters", "remove", "member-1", expect=1)
        assert (await fleet.fetch(sandbox))[0] == 200
        await fleet.wait_for_state(sandbox.id, "running")
        await pool.annotate_member("member-1", "sandfleet.io/abandon-workloads", "true")
        await eventually_equal(lambda: fleet.fetch(sandbox), (502, None))
        assert await pool.copy(SANDBOXES, sandbox.name)
        await fleet.wait_for_state(sandbox.id, "ended", "cluster_removed")
        assert code(await fleet.ask("release", {"claim": sandbox.claim})) is None
    await eventually_equal(lambda: fleet.fetch(sandbox), (200, sandbox.ip))
    await fleet.wait_for_state(sandbox.id, "running")
    await fleet.ask("release", {"sandbox": sandbox.id})
    await fleet.wait_for_state(sandbox.id, "ended", "released")
