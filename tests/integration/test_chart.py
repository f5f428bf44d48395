"""The chart on a real API server. No image runs there, so services run beside it with the chart's rights."""

import asyncio
import functools
import json
import os
import shlex

import pytest

from sandfleet.bus import NatsSecurity
from sandfleet.cli.observe.doctor import permissions
from sandfleet.client import SandfleetError
from sandfleet.client.connection import connect
from sandfleet.devstack import Stack, StackOptions
from sandfleet.devstack.credentials import Context, write_kubeconfig
from sandfleet.kube import HUB, Resource
from sandfleet.kube.resource import (
    CONFIG_MAPS,
    NAMESPACES,
    NETWORK_POLICIES,
    PODS,
    SECRETS,
    SERVICE_ACCOUNTS,
    SERVICES,
    WEBHOOK_CONFIGURATIONS,
)
from sandfleet.resources import names
from sandfleet.resources.fleet.offloading import FINALIZER
from sandfleet.resources.keys import generated
from sandfleet.resources.keys.generated import read_secret
from sandfleet.runtime.caching.watch_client import Watch
from sandfleet.runtime.discovery import service_names
from tests.support.backends import ProcessNats
from tests.support.chart import DEPLOY, FLEET, HOME, container_of, environment, helm, render
from tests.support.nats_servers import NatsServer
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import World, code

pytestmark = pytest.mark.system

WATCHED = ["agents", "more-agents"]
VALUES = {
    "services": FLEET,
    "watchedNamespaces": WATCHED,
    "ingress": {"enabled": True, "domain": "example.com"},
}


@functools.cache
def rendered():
    return render(VALUES)


class Installed(World):
    release_values = None
    """Those of the release on the module's stack, which spares most tests an upgrade."""

    async def as_account(self, name):
        """A kubeconfig with that ServiceAccount's token."""
        path = SERVICE_ACCOUNTS.path(HOME, f"sandfleet-{name}", "token")
        token = (await self.kube.call("POST", path, {"spec": {}}))["status"]["token"]
        kubeconfig = self.stack.directory / "config" / f"chart-{name}.kubeconfig"
        certificate = self.stack.directory / "clusters" / "hub" / "server.crt"
        write_kubeconfig(
            kubeconfig, {"hub": Context((await self.kube.credentials()).server, certificate, token)}
        )
        return str(kubeconfig)

    async def run_hook(self, name):
        objects = rendered()
        for (kind, object_name), obj in objects.items():
            if object_name == f"sandfleet-{name}":
                group, _, version = obj["apiVersion"].rpartition("/")
                resource = Resource(group, version, f"{kind.lower()}s")
                await self.kube.apply(resource, obj)
        arguments = container_of(objects["Job", f"sandfleet-{name}"])["args"]
        return await self.run("sandfleet", *arguments, "--kubeconfig", await self.as_account(name))

    async def helm(self, *arguments, values=None):
        options = {"values": values, "kubeconfig": str(self.stack.kubeconfig)}
        Installed.release_values = None
        await asyncio.to_thread(helm, *arguments, "--no-hooks", **options)
        Installed.release_values = values

    async def secrets(self):
        found = await self.objects(SECRETS, f"{names.MANAGED_BY_LABEL}={names.MANAGER}", HOME)
        return {
            s["metadata"]["name"]: await read_secret(self.kube, HOME, s["metadata"]["name"]) for s in found
        }

    async def pods(self):
        """The UIDs of each service's."""
        found = {}
        for pod in await self.objects(PODS, "!job-name", HOME):
            found.setdefault(pod["metadata"]["labels"][names.COMPONENT_LABEL], set()).add(
                pod["metadata"]["uid"]
            )
        return found


@pytest.fixture(scope="module")
def bare_stack(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("chart"))
    stack.up(StackOptions(node="simulated", services=[], owner_pid=os.getpid()))
    Installed.release_values = None
    yield stack
    stack.down()


@pytest.fixture
async def installed(bare_stack):
    world = await Installed(bare_stack, ProcessNats()).__aenter__()
    if not await world.kube.get(NAMESPACES, "", WATCHED[0]):
        ours = [f"sandfleet-{name}" for name in service_names()]
        kinds = "clusterroles,clusterrolebindings,roles,rolebindings,serviceaccounts"
        await world.run("kubectl", "-n", HOME, "delete", "--ignore-not-found", "--wait=false", kinds, *ours)
        for kinds, pattern in (
            ("clusterroles,rolebindings", "-secrets"),
            ("validatingadmissionpolicies,validatingadmissionpolicybindings", "sandfleet-"),
        ):
            listed = (await world.run("kubectl", "-n", HOME, "get", kinds, "-o", "name")).split()
            await world.run("kubectl", "-n", HOME, "delete", *(name for name in listed if pattern in name))
        await world.run(
            "kubectl", "label", "namespace", HOME, "pod-security.kubernetes.io/enforce=restricted"
        )
        for name in WATCHED:
            await world.new_namespace(name)
        await world.run_hook("install")
    if Installed.release_values != VALUES:
        await world.helm("upgrade", "--install", "sandfleet", DEPLOY / "chart", values=VALUES)
    yield world
    await world.close()


async def test_its_pods_are_restricted_and_an_upgrade_keeps_secrets_and_other_services(installed):
    async def components():
        return sorted(await installed.pods())

    await eventually_equal(components, sorted([*service_names(), "nats", "postgresql"]))
    secrets, before = await installed.secrets(), await installed.pods()
    await installed.kube.patch(SECRETS, HOME, generated.NATS_USERS, {"data": {"sharder": None}})
    await installed.run_hook("install")
    values = VALUES | {"services": FLEET | {"pool-scaler": {"imageTag": "next"}}}
    await installed.helm("upgrade", "sandfleet", DEPLOY / "chart", values=values)

    async def replaced():
        now = await installed.pods()
        return [name for name in before if not before[name] <= now.get(name, set())]

    await eventually_equal(replaced, ["pool-scaler"])
    after = await installed.secrets()
    assert after[generated.NATS_USERS].pop("sharder") != secrets[generated.NATS_USERS].pop("sharder")
    assert after == secrets


async def test_the_doctor_accepts_rights_in_the_watched_namespaces_alone(installed):
    [finding] = await permissions.check(installed.kube, HOME, set(service_names()), None)
    assert finding.plain()["verdict"] == "ok", finding


async def test_an_upgrade_writes_the_tenants_accounts_anew(installed):
    await installed.run("sandfleet", "owners", "add", "bob")
    before = await installed.secrets()
    outdated = {"stringData": {generated.TENANTS_FILE: "# Of an older release."}}
    await installed.kube.patch(SECRETS, HOME, generated.NATS_TENANTS, outdated)

    await installed.run_hook("install")

    assert await installed.secrets() == before


def variables_in(printed):
    return dict(word.split("=", 1) for word in shlex.split(printed) if word != "export")


async def bundled_server(installed, directory):
    """As the release's ConfigMap and Secrets make it."""
    secrets = await installed.secrets()
    for name, text in (secrets[generated.NATS_TENANTS] | secrets[generated.NATS_TLS]).items():
        (directory / name).write_text(text)
    config = (await installed.kube.get(CONFIG_MAPS, HOME, "sandfleet-nats"))["data"]["nats.conf"]
    config = config.replace("/data", str(directory)).replace("/etc/nats", str(directory))
    config = "\n".join(line for line in config.splitlines() if "port: " not in line)
    env = environment(rendered()["StatefulSet", "sandfleet-nats"], lambda name, key: secrets[name][key])
    return NatsServer(directory, config, env=env)


async def test_its_nats_admits_each_user_and_a_tenant_over_tls_alone(installed, tmp_path):
    tenant = variables_in(await installed.run("sandfleet", "owners", "add", "alice"))
    users = [f"{user}:{word}" for user, word in (await installed.secrets())[generated.NATS_USERS].items()]
    users.append(tenant["NATS_URL"].partition("://")[2].partition("@")[0])

    with await bundled_server(installed, tmp_path) as server:
        await eventually(server.is_listening)
        address = f"127.0.0.1:{server.port}"
        admin = variables_in(await installed.run("sandfleet", "nats-env", "--address", address))
        security = NatsSecurity(ca_data=admin["SANDFLEET_NATS_CA_DATA"])
        assert tenant["SANDFLEET_NATS_CA_DATA"] == security.ca_data
        for url in (admin["NATS_URL"], *(f"nats://{user}@{address}" for user in users)):
            await (await connect(url, security)).close()
        with pytest.raises(SandfleetError, match="print the bundled server's certificate"):
            await connect(f"nats://{users[0]}@{address}")

    own = f'jetstream {{ store_dir: "{tmp_path}/own" }}\n' + await installed.run("sandfleet", "nats-config")
    with NatsServer(tmp_path, own) as server:
        await eventually(server.is_listening)
        for user in users:
            await (await connect(f"nats://{user}@127.0.0.1:{server.port}")).close()


async def test_an_upgrade_admits_clients_without_tls_until_it_is_told_not_to(installed, tmp_path):
    async def upgrade(**tls):
        values = VALUES | {"nats": {"tls": tls}}
        await installed.helm("upgrade", "sandfleet", DEPLOY / "chart", "--force-conflicts", values=values)
        config = (await installed.kube.get(CONFIG_MAPS, HOME, "sandfleet-nats"))["data"]["nats.conf"]
        return "allow_non_tls: true" in config

    await installed.kube.patch(CONFIG_MAPS, HOME, "sandfleet-nats", {"data": {"nats.conf": "port: 4222"}})
    assert await upgrade() and await upgrade()
    secrets = await installed.secrets()
    with await bundled_server(installed, tmp_path) as server:
        await eventually(server.is_listening)
        url = f"nats://admin:{secrets[generated.NATS_USERS]['admin']}@127.0.0.1:{server.port}"
        for ca in (None, secrets[generated.NATS_TLS]["ca.crt"]):
            await (await connect(url, NatsSecurity(ca_data=ca))).close()

    assert not await upgrade(allowPlainText=False)


async def test_an_upgrade_stops_at_sandboxes_in_the_system_namespace(installed):
    await installed.apply(names.SANDBOXES, "Sandbox", "here", HOME, spec={"templateRef": {"name": "a"}})
    said = await installed.run("sandfleet", "install", "--secrets", expect=1)
    await installed.kube.call("DELETE", names.SANDBOXES.path(HOME, "here"))
    assert "Move their pools to another namespace" in said


async def test_its_rights_serve_the_watched_namespaces_alone_and_sandboxes_get_their_policy(installed):
    for name in ("watcher", "pool-scaler", "pod-keeper", "claimer", "route-keeper", "sharder", "reflector"):
        settings = {"watched_namespaces": ",".join([*WATCHED, HOME]), "network_policy": True}
        await installed.start(name, wait=False, kubeconfig=await installed.as_account(name), **settings)
    await installed.apply_pool(1)
    own = {"podSelector": {}, "policyTypes": ["Egress"]}
    await installed.apply(NETWORK_POLICIES, "NetworkPolicy", "sandfleet-sandboxes", WATCHED[1], spec=own)
    for namespace in WATCHED:
        await installed.apply_pool(1, namespace=namespace)
    await eventually(lambda: installed.is_ready("claimer"), 90)
    for namespace in WATCHED:
        assert (await installed.claim(f"in-{namespace}", namespace=namespace))["status"] == "claimed"
        await installed.wait_until_full(1, namespace=namespace)
    refused = await installed.claim("elsewhere")
    assert (code(refused), "not a watched namespace" in refused["error"]["message"]) == ("unknown_pool", True)
    assert await installed.objects(names.SANDBOXES) == []

    async def policy(namespace=WATCHED[0]):
        return (await installed.kube.get(NETWORK_POLICIES, namespace, "sandfleet-sandboxes"))["spec"]

    ours = await policy()
    assert ours["policyTypes"] == ["Ingress", "Egress"] and await policy(WATCHED[1]) == own
    await installed.kube.patch(
        NETWORK_POLICIES, WATCHED[0], "sandfleet-sandboxes", {"spec": {"egress": [{}]}}
    )
    await installed.restart("pod-keeper", kubeconfig=await installed.as_account("pod-keeper"), **settings)
    await eventually_equal(policy, ours)
    for name in ("sharder", "reflector", "route-keeper"):
        await eventually(lambda name=name: installed.is_ready(name))

    # The API server cannot reach a Service here, so the webhook then moves to an address of its own.
    as_webhook = settings | {"kubeconfig": await installed.as_account("webhook")}
    await installed.start("webhook", webhook_url="", **as_webhook)
    await installed.helm("upgrade", "sandfleet", DEPLOY / "chart", values=VALUES)
    hooks = (await installed.kube.get(WEBHOOK_CONFIGURATIONS, "", "sandfleet"))["webhooks"]
    assert [sorted(hook["clientConfig"]) for hook in hooks] == [["caBundle", "service"]] * 3
    await installed.kube.call("DELETE", SERVICES.path(HOME, "sandfleet-webhook"))
    await installed.restart("webhook", **as_webhook)

    async def watched_secrets():
        need = Watch(installed.bus, HUB, SECRETS)
        assert (await need.renew()).listed
        stored = await installed.stored(need.stream, need.subject_filter)
        return {each["object"]["metadata"]["name"] for each in map(json.loads, (m.body for m in stored))}

    await eventually_equal(watched_secrets, set())
    for namespace in WATCHED:
        await installed.apply(SECRETS, "Secret", f"in-{namespace}", namespace)
    await installed.apply(names.OFFLOADINGS, "NamespaceOffloading", "offloading", WATCHED[0], spec={})
    await eventually_equal(watched_secrets, {f"in-{WATCHED[0]}"})
    await installed.apply(SECRETS, "Secret", "later", WATCHED[0])
    await eventually_equal(watched_secrets, {f"in-{WATCHED[0]}", "later"})
    await installed.kube.call("DELETE", names.OFFLOADINGS.path(WATCHED[0], "offloading"))
    for name in set(installed.stack.running()) & set(service_names()):
        await installed.stop(name)
        assert (
            "forbidden" not in (log := installed.stack.log_path(name).read_text()) and "Traceback" not in log
        ), log


async def test_g11_a_rotation_adds_a_key_everywhere_before_it_signs_and_keeps_the_old_one(installed):
    async def keys():
        return (await installed.secrets())[generated.SIGNING_KEYS]["keys"].split(",")

    async def both_run():
        pods = await installed.pods()
        return len(pods.get("claimer", ())) == len(pods.get("gateway", ())) == 2 and pods

    [old], before = await keys(), await eventually(both_run)
    rotation = await installed.spawn("sandfleet", "signing-keys", "rotate")
    await rotation.stderr.readline()
    await rotation.stderr.readline()
    midway = await installed.pods()
    assert not (before["gateway"] | before["claimer"]) & (midway["gateway"] | midway["claimer"])
    assert await rotation.wait() == 0
    new, kept = await keys()
    assert kept == old

    retire = ("sandfleet", "signing-keys", "retire")
    old_id = old.partition(":")[0]
    lock = {"labels": {names.CLAIM_LABEL: "job"}, "annotations": {names.LOCK_ANNOTATION: f"{old_id}.a.b.c"}}
    await installed.apply(
        names.SANDBOXES, "Sandbox", "held", metadata=lock, spec={"templateRef": {"name": "a"}}
    )
    assert "signs: rotate first" in await installed.run(*retire, new.partition(":")[0], expect=1)
    assert f"1 sandboxes depend on {old_id}" in await installed.run(*retire, old_id, expect=1)
    await installed.delete(names.SANDBOXES, "held")
    await installed.run(*retire, old_id)
    assert await keys() == [new]

    # No node ends this Pod, as none ends a gateway that drains.
    gateway = (await installed.objects(PODS, names.pods_of("gateway"), HOME))[0]
    meta = {"name": "draining", "labels": gateway["metadata"]["labels"] | {"pod-template-hash": "old"}}
    spec = gateway["spec"] | {"nodeName": "elsewhere"}
    uid = (await installed.kube.create(PODS, {"metadata": meta | {"namespace": HOME}, "spec": spec}))[
        "metadata"
    ]["uid"]
    await installed.kube.delete(PODS, HOME, "draining", uid=uid)
    leaked = {"keys": f"{new},leaked:{'a' * 64}"}
    await generated.change_secret(
        installed.kube, HOME, generated.SIGNING_KEYS, lambda values: values | leaked
    )

    async def grace():
        return (await installed.kube.get(PODS, HOME, "draining"))["metadata"]["deletionGracePeriodSeconds"]

    assert await grace() > 3600
    retiring = await installed.spawn(*retire, "leaked", "--force")
    await eventually_equal(grace, 20)
    assert retiring.returncode is None
    await installed.kube.delete(PODS, HOME, "draining", uid=uid, grace_seconds=0)
    assert await retiring.wait() == 0


async def test_uninstalling_strands_no_finalizer(installed):
    await installed.apply(
        names.OFFLOADINGS, "NamespaceOffloading", "offloading", metadata={"finalizers": [FINALIZER]}, spec={}
    )
    meta = {"name": "edge", "finalizers": [names.CLUSTER_FINALIZER, "example.com/theirs"]}
    kind = {"apiVersion": names.PEDIA_CLUSTERS.api_version, "kind": "PediaCluster"}
    await installed.kube.create(
        names.PEDIA_CLUSTERS, kind | {"metadata": meta, "spec": {"syncResources": []}}
    )
    await installed.delete(names.OFFLOADINGS, "offloading")
    secrets = await installed.secrets()

    await installed.helm("uninstall", "sandfleet")
    await installed.run_hook("uninstall")
    assert "no Deployment" in await installed.run("sandfleet", "signing-keys", "rotate", expect=1)
    assert await installed.objects(names.OFFLOADINGS) == []
    assert await installed.kube.get(WEBHOOK_CONFIGURATIONS, "", "sandfleet") is None
    assert (await installed.kube.get(names.PEDIA_CLUSTERS, "", "edge"))["metadata"]["finalizers"] == [
        "example.com/theirs"
    ]
    assert await installed.secrets() == secrets
