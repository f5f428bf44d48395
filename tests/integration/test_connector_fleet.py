"""A member behind a connector, through the whole stack.

Its Pods can be dialled from here all the same, so it is a lost link that shows which way traffic takes.
"""

import asyncio
import signal

import pytest

from sandfleet.kube.resource import ENDPOINT_SLICES, NETWORK_POLICIES, PODS, SERVICES
from sandfleet.messages.errors import SandfleetError
from sandfleet.resources.names import PEDIA_CLUSTERS, SANDBOXES
from sandfleet.runtime.sandboxes import availability
from tests.support import checkpoints
from tests.support.agent_pools import agent_spec, claim
from tests.support.fleet_pools import FleetPool
from tests.support.internet import PUBLIC, Internet, reached
from tests.support.mirrors import MEMBER, remote_pod, until
from tests.support.previews import serve_command, served, view
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import condition

CONNECTOR = f"{MEMBER}-connector"
PORT = 18741
# It prints a number for each line that it reads.
COUNT = "n=0; while read -r _; do echo $((n += 1)); done"


@pytest.fixture
async def pool(fleet):
    async with FleetPool(fleet) as handle:
        yield handle


def cluster_where(fleet, holds):
    return until(lambda: fleet.kube.get(PEDIA_CLUSTERS, "", MEMBER), holds)


def linked(fleet, count):
    return cluster_where(fleet, lambda cluster: cluster["status"]["connector"]["links"] == count)


async def test_g13_g15_sandboxes_work_through_the_link_and_outlive_its_loss(fleet, pool):
    allowed, denied = (f"http://{each}:8000" for each in PUBLIC[:2])
    await pool.annotate_member(MEMBER, "sandfleet.io/pod-security", "privileged")
    async with Internet(fleet.stack), fleet.behind_connector(MEMBER):
        await pool.apply(1, f"{MEMBER}=1,*=0", **agent_spec(firewall={}))
        await fleet.start(f"{CONNECTOR}-2")
        await linked(fleet, 4)
        await pool.wait_for_stock(1, 1, 0)
        await fleet.stop("pool-scaler")

        in_hub = await claim(fleet)
        rules = {"allowInternetAccess": False, "allowOut": PUBLIC[:1]}
        sandbox = await claim(fleet, previews="public", network=rules)
        assert (in_hub.cluster, sandbox.cluster) == ("hub", MEMBER)
        assert await reached(sandbox, allowed, denied) == {allowed}
        assert [each.destination for each in (await sandbox.denials()).denials] == [f"{PUBLIC[1]}:8000"]
        await sandbox.run(serve_command(f"0.0.0.0:{PORT}"))
        await served(fleet, sandbox.id, PORT)
        assert (await sandbox.take_snapshot()).size_bytes > 0

        counter = await sandbox.start(COUNT, open_input=True)
        counted = asyncio.create_task(counter.wait())
        await counter.write("\n")
        await fleet.kill(CONNECTOR)
        await counter.write("\n")
        assert condition(await linked(fleet, 2), "ConnectorLinked")["status"] == "True"
        await served(fleet, sandbox.id, PORT)

        await fleet.kill(f"{CONNECTOR}-2")
        written = asyncio.create_task(counter.write("\n"))
        await pool.wait_for_problem(MEMBER, "NoLink")
        assert (await view(fleet, sandbox.id, PORT))[0] == 502
        await cluster_where(fleet, lambda cluster: condition(cluster, "ClusterHealthy")["status"] == "False")
        assert not written.done()

        await fleet.start(CONNECTOR)
        await written
        await counter.close_input()
        assert (await counted).stdout == "1\n2\n3\n"
        await pool.wait_for_problem(MEMBER, "")
        await fleet.wait_for_state(sandbox.id, "running")

        await fleet.stop("pod-keeper")
        same = {"status": {"podInfo": {"podIP": in_hub.ip}}}
        await pool.member.patch(SANDBOXES, pool.remote, sandbox.name, same, subresource="status")
        await until(lambda: fleet.client.get(sandbox.id), lambda found: found.ip == in_hub.ip)
        assert (await pool.rows())[MEMBER].problem is None


async def test_a_member_that_gets_a_connector_is_no_longer_dialled_directly(fleet, pool):
    async def admitted():
        policy = await pool.copy(NETWORK_POLICIES, "sandfleet-sandboxes")
        return [peer for rule in policy["spec"]["ingress"] for peer in rule["from"]]

    async def is_refused():
        status, _, body = await view(fleet, sandbox.id, PORT)
        assert status == 502 and f"through the connector of {MEMBER}" in body["message"], body
        return True

    await pool.annotate_member(MEMBER, "sandfleet.io/pod-security", "privileged")
    await pool.apply(0, f"{MEMBER}=1,*=0", **agent_spec(firewall={}))
    await pool.wait_for_stock(0, 1, 0)
    sandbox = await claim(fleet, previews="public")
    await sandbox.run(serve_command(f"0.0.0.0:{PORT}"))
    await served(fleet, sandbox.id, PORT)
    assert await admitted() == [{"ipBlock": {"cidr": "127.0.0.0/8"}}]

    # While its API server is silent, as when that is behind the link too.
    fleet.signal(MEMBER, signal.SIGSTOP)
    await pool.wait_for_problem(MEMBER, "Unreachable")
    await pool.annotate_member(MEMBER, "sandfleet.io/connector", "sandboxes")
    await eventually(is_refused)
    fleet.signal(MEMBER, signal.SIGCONT)

    connectors = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "sandfleet-system"}},
        "podSelector": {
            "matchLabels": {"app.kubernetes.io/name": "sandfleet", "app.kubernetes.io/component": "connector"}
        },
    }
    await eventually_equal(admitted, [connectors])
    await pool.wait_for_problem(MEMBER, "NoLink")
    assert "no link" in (await fleet.client.get(sandbox.id)).message
    cluster = await linked(fleet, 0)
    assert (condition(cluster, "ConnectorLinked")["reason"], condition(cluster)["status"]) == (
        "NoLink",
        "False",
    )
    listed = await fleet.run("sandfleet", "clusters", "list")
    assert "ConnectorLinked is False: its connector has no link to the hub" in listed
    with pytest.raises(SandfleetError, match=r"unavailable.*connector-server"):
        await sandbox.denials()
    saved = await checkpoints.outcome(fleet, "saved", sandboxId=sandbox.id)
    assert (saved["phase"], "connector-server" in saved["message"]) == ("Failed", True), saved
    # G15: by these reports, no sandbox there expires or counts as idle.
    reports = await fleet.listen(availability.SUBJECT)
    report = await eventually(lambda: next((each for each in reports if each["service"] == "claimer"), None))
    assert sorted(report["since"]) == ["hub", "member-2"]

    await pool.annotate_member(MEMBER, "sandfleet.io/connector", None)
    await served(fleet, sandbox.id, PORT)


async def test_no_address_crosses_to_or_from_a_member_with_a_connector_unless_pods_are_routed(fleet, pool):
    async def copied(member):
        found = await fleet.members[member].get(ENDPOINT_SLICES, pool.remote, "mixed")
        return found and [each["addresses"][0] for each in found["endpoints"] or ()]

    def has_address(pod):
        return condition(pod)["status"] == "True" and "podIP" in pod["status"]

    await pool.put(PODS, "Pod", "web", labels={"app": "web"}, **remote_pod(command=["sleep", "600"]))
    await pool.put(SERVICES, "Service", "mixed", spec={"ports": [{"port": 80}]})
    nodes = {"10.0.0.1": "hub-node", "10.0.0.2": "virtual-member-1", "10.0.0.3": "virtual-member-2"}
    endpoints = [{"addresses": [address], "nodeName": node} for address, node in nodes.items()]
    endpoints += [{"addresses": ["10.0.0.4"]}, {"addresses": ["100.0.0.5"]}]
    labels = {"kubernetes.io/service-name": "mixed"}
    await pool.put(
        ENDPOINT_SLICES, "EndpointSlice", "mixed", labels=labels, addressType="IPv4", endpoints=endpoints
    )
    await pool.wait_for_source(PODS, "web", has_address)

    await pool.annotate_member(MEMBER, "sandfleet.io/connector", "sandboxes")
    await eventually_equal(lambda: copied(MEMBER), ["100.0.0.5"])
    await eventually_equal(lambda: copied("member-2"), ["10.0.0.1", "10.0.0.4", "100.0.0.5"])
    pod = await pool.wait_for_source(PODS, "web", lambda pod: "podIP" not in pod["status"])
    assert condition(pod)["status"] == "True" and not {"podIPs", "hostIP", "hostIPs"} & pod["status"].keys()
    for name in ("web", "mixed"):
        await pool.wait_for_event(name, "NotRouted", "sandfleet.io/pods-routed=true")

    await pool.annotate_member(MEMBER, "sandfleet.io/pods-routed", "true")
    await eventually_equal(lambda: copied(MEMBER), ["10.0.0.1", "10.0.0.3", "10.0.0.4", "100.0.0.5"])
    await eventually_equal(lambda: copied("member-2"), ["10.0.0.1", "10.0.0.2", "10.0.0.4", "100.0.0.5"])
    await pool.wait_for_source(PODS, "web", has_address)
