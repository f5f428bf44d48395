"""`sandfleet doctor`, on servers that are really broken."""

import asyncio
import contextlib
import json
import re
import socket
import subprocess

import pytest
import yaml

from sandfleet.bus import Bus, BusError, StreamSpec
from sandfleet.bus.streams import ensure_stream
from sandfleet.cli.access import owner_objects, tenant_store
from sandfleet.cli.observe.doctor.runner import CheckRunner
from sandfleet.devstack.state import State
from sandfleet.kube import Resource
from sandfleet.kube.resource import CRDS
from sandfleet.messages import subjects
from sandfleet.messages.internal import ServiceStatus
from sandfleet.resources.installation.install import install_crds
from sandfleet.resources.keys.api_keys import read_keys
from sandfleet.resources.names import MANAGED_BY_LABEL, SYSTEM_NAMESPACE
from tests.support.backends import uses_containers
from tests.support.nats_servers import free_ports
from tests.support.waiting import eventually, eventually_equal

pytestmark = pytest.mark.skipif(uses_containers(), reason="it needs NATS's users, and nats-server itself")

CLUSTER_ROLES = Resource("rbac.authorization.k8s.io", "v1", "clusterroles")
ROLES = Resource("rbac.authorization.k8s.io", "v1", "roles")


class Report(list):
    def verdicts(self, check):
        return {finding["verdict"] for finding in self if finding["check"] == check}

    def has(self, check, verdict, found, advice=""):
        assert any(
            (f["check"], f["verdict"]) == (check, verdict)
            and found in f["found"]
            and advice in f.get("advice", "")
            for f in self
        ), json.dumps([f for f in self if f["check"] == check])
        return True


async def examine(world, nats_url=None, kubeconfig=None, namespace=SYSTEM_NAMESPACE):
    """In this process, which spares each look the command's start."""
    findings = await CheckRunner(namespace).run(
        str(kubeconfig or world.stack.kubeconfig), None, nats_url or world.stack.nats_url
    )
    return Report(finding.plain() for finding in findings)


@pytest.fixture
def examine_nats(world, tmp_path):
    return lambda url: examine(world, url, tmp_path / "no-kubeconfig")


@pytest.fixture
def own_nats(world, tmp_path):
    """Starts a server with this configuration, and returns its URL and its process."""
    program, servers = State.load(world.stack.directory).programs["nats-server"], []

    async def start(store=None, **config):
        name, port = f"n{len(servers)}", free_ports(1)[0]
        config |= {"server_name": name, "listen": f"127.0.0.1:{port}"}
        if store:
            config["jetstream"] = {"store_dir": str(tmp_path / name), "max_file_store": store}
        (path := tmp_path / f"{name}.conf").write_text(json.dumps(config, indent=1))
        servers.append(subprocess.Popen([program, "--config", path], stderr=subprocess.DEVNULL))

        def listens():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        await eventually(listens)
        return f"nats://127.0.0.1:{port}", servers[-1]

    yield start
    for server in servers:
        server.kill()
        server.wait(30)


async def test_a_sound_stack_passes_every_check(world):
    await world.wait_until_healthy()
    # The tenants and keys of earlier tests have lost their limits.
    keys = (await read_keys(world.kube, SYSTEM_NAMESPACE)).values()
    for owner in {
        *await tenant_store.read_tenants(world.kube, SYSTEM_NAMESPACE),
        *(key.owner for key in keys),
    }:
        await owner_objects.set_fields(world.kube, owner, {"revoked": True})

    def is_all_ok(shown):
        return {check["verdict"] for check in json.loads(shown)["checks"]} == {"ok"}

    report = json.loads(await world.run_until(is_all_ok, "sandfleet", "doctor", "-o", "json"))

    assert report["healthy"]
    assert len({check["check"] for check in report["checks"]}) == 25
    Report(report["checks"]).has("nats storage", "ok", "the streams need 4.8")


@pytest.mark.system
async def test_many_faults_at_once_are_each_named_with_their_remedy(world):
    missing, foreign, outdated = (
        "clustersyncresources.cluster.clusterpedia.io",
        "sandboxclaims.agents.kruise.io",
        "sandboxowners.sandfleet.io",
    )
    fields = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties"
    places = [(CLUSTER_ROLES, "", "sandfleet-search"), (ROLES, SYSTEM_NAMESPACE, "sandfleet-e2b-api")]
    places.append((CLUSTER_ROLES, "", "sandfleet-sharder-watches"))
    rules = {place: (await world.kube.get(*place))["rules"] for place in places}
    newer = ServiceStatus(service="claimer", instance="new", version="9.0.0", waiting_for=["\x1b[2Jluck"])

    async def label(value):
        await world.kube.patch(CRDS, "", foreign, {"metadata": {"labels": {MANAGED_BY_LABEL: value}}})

    async def answer(request):
        await world.bus.publish_best_effort(request.reply, newer.encode())

    await world.stop("gateway")
    try:
        await label("Helm")
        await world.kube.call("DELETE", CRDS.path("", missing))
        removal = [{"op": "remove", "path": f"{fields}/maxSandboxes"}]
        await world.kube.call(
            "PATCH", CRDS.path("", outdated), removal, content_type="application/json-patch+json"
        )
        for place in places:
            await world.kube.patch(*place, {"rules": rules[place][1:]})
        await eventually_equal(lambda: world.kube.get(CRDS, "", missing), None)

        async with world.bus.subscription(subjects.STATUS, answer):
            shown = await world.run("sandfleet", "doctor", expect=1)
    finally:
        await label("sandfleet")
        await install_crds(world.kube)
        for place in places:
            await world.kube.patch(*place, {"rules": rules[place]})

    for line in (
        rf"crds +failed +{missing} is missing",
        rf"crds +failed +{foreign} belongs to another system",
        rf"crds +failed +{outdated} is outdated: it differs at .*\.maxSandboxes",
        r"permissions +failed +search may not create tokenreviews.authentication.k8s.io",
        r"permissions +failed +e2b-api may not get secrets sandfleet-api-keys in sandfleet-system",
        r"permissions +failed +watcher may not list shardingconfigs\S*, watch shardingconfigs\S*",
        r"services +failed +gateway is deployed but does not answer",
        r"services +failed +claimer \(new\) waits for \\x1b\[2Jluck",
        r"service versions +warning +.*; 9.0.0: claimer",
        r"nats max_payload +ok +8 MiB",
        r"  Run `sandfleet install` from .*",
        r"  .* bind sandfleet-system/sandfleet-e2b-api to a role that allows: "
        r"get secrets sandfleet-api-keys in .*",
    ):
        assert re.search(f"^{line}$", shown, re.MULTILINE), f"{line}\n{shown}"
    assert (await examine(world)).verdicts("crds") == {"ok"}


async def test_a_caller_without_rights_is_told_so_and_nothing_fails(world):
    env = world.stack.service_env("route-keeper")

    report = await examine(world, env["SANDFLEET_NATS_URL"], env["SANDFLEET_KUBECONFIG"])

    for check in ("crds", "namespace", "members", "services", "jetstream"):
        report.has(check, "unchecked", "you lack the right to check", "administrator")
    assert report.verdicts("kubernetes version") == report.verdicts("nats version") == {"ok"}
    assert [finding for finding in report if finding["verdict"] == "failed"] == []
    report = await examine(world, None, env["SANDFLEET_KUBECONFIG"])
    report.has("permissions", "unchecked", 'cannot create resource "subjectaccessreviews"')


async def test_one_server_out_of_reach_hides_nothing_of_the_other(world, tmp_path):
    config = yaml.safe_load(world.stack.kubeconfig.read_text())
    for user in config["users"]:
        user["user"]["token"] = "lapsed"
    (lapsed := tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
    await examine(world, kubeconfig=lapsed)  # Its imports would use up the others' time to connect.

    no_login, no_nats, wrong_password = await asyncio.gather(
        examine(world, kubeconfig=lapsed),
        examine(world, f"nats://127.0.0.1:{free_ports(1)[0]}", namespace="nowhere"),
        examine(world, re.sub(r":\w+@", ":hunter2@", world.stack.nats_url)),
    )

    no_login.has("kubernetes", "failed", "Unauthorized", "Log in again")
    no_login.has("crds", "unchecked", "needs Kubernetes")
    assert no_login.verdicts("jetstream") == {"ok"}
    no_nats.has("nats", "failed", "cannot reach NATS", "--nats-url")
    no_nats.has("namespace", "failed", "there is no namespace nowhere", "--system-namespace")
    assert no_nats.verdicts("crds") == {"ok"}
    wrong_password.has("nats", "failed", "refused", "credentials")
    assert wrong_password.verdicts("permissions") == {"ok"}
    assert "hunter2" not in json.dumps(wrong_password)


async def test_nats_without_jetstream_or_room_is_told_what_to_set(own_nats, examine_nats):
    bare, _ = await own_nats(max_payload=65536)
    account = {
        "jetstream": {"max_file": 100 << 20, "max_bytes_required": True},
        "users": [{"user": "a", "password": "a"}],
    }
    small, _ = await own_nats(store=1 << 30, accounts={"A": account}, no_auth_user="a")

    without, cramped = await asyncio.gather(examine_nats(bare), examine_nats(small))

    without.has("kubernetes", "failed", "no such file", "--kubeconfig")
    without.has("jetstream", "failed", "it is off", "--jetstream")
    without.has("nats max_payload", "failed", "64 KiB", "max_payload: 8MB")
    without.has("services", "failed", "none answers")
    cramped.has("jetstream", "failed", "only streams with a size limit", "max_bytes_required")
    cramped.has("nats max_payload", "warning", "1 MiB", "max_payload: 8MB")
    cramped.has(
        "nats storage", "failed", "need 1.25 GiB and hold 0 KiB; the account may store 100 MiB", "max_file"
    )


@pytest.mark.system
async def test_streams_that_a_server_refuses_are_traced_to_its_limits(world, own_nats, examine_nats):
    url, _ = await own_nats(store=100 << 20)
    await world.start("claimer-2", wait=False, nats_url=url)
    await world.start(
        "claimer-3", wait=False, nats_url=url, stream_replicas=3, stream_megabytes=1, max_queued=1
    )

    async def names_both():
        report = await examine_nats(url)
        report.has("nats storage", "failed", "claimer waits for", "max_file_store")
        report.has("services", "warning", "watcher does not answer, and claims need it")
        return report.has("nats replicas", "failed", "claimer waits for", "lower --stream-replicas")

    await eventually(names_both)


@pytest.mark.system
async def test_a_clusters_size_is_set_beside_the_streams_copies(own_nats, examine_nats):
    ports = [free_ports(1)[0] for _ in range(3)]
    routes = [f"nats://127.0.0.1:{port}" for port in ports]
    servers = [
        await own_nats(store=2 << 30, cluster={"name": "c", "listen": f"127.0.0.1:{port}", "routes": routes})
        for port in ports
    ]
    url = servers[0][0]

    async def create(name, replicas):
        with contextlib.suppress(BusError, TimeoutError):  # Until the cluster has a leader.
            async with asyncio.timeout(1):
                return await ensure_stream(bus, StreamSpec(name=name, subjects=(name,), replicas=replicas))

    async def says(verdict, found, advice=""):
        return (await examine_nats(url)).has("nats replicas", verdict, found, advice)

    bus = await Bus(url).connect("test")
    try:
        await eventually(lambda: create("SANDFLEET_SAFE", 3))
        await eventually(lambda: says("ok", "3 servers seen in the cluster c, and 1 streams with 3"))
        await eventually(lambda: create("SANDFLEET_LONE", 1))
        await eventually(lambda: says("warning", "can stop SANDFLEET_LONE", "--stream-replicas 3"))
        holder = (await bus.jetstream_request("$JS.API.STREAM.INFO.SANDFLEET_LONE"))["cluster"]["leader"]
        lost = int(holder.removeprefix("n"))
        url = servers[lost - 1][0]
        servers[lost][1].terminate()
        await eventually(lambda: says("failed", "no server leads SANDFLEET_LONE", "Start the NATS servers"))
    finally:
        await bus.close()
