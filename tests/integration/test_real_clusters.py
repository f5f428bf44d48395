"""Slow webhooks, an API server that shuts down, credential plugins, proxies and watches that stall."""

import asyncio
import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from sandfleet.cluster_synchro.health import Health
from sandfleet.cluster_synchro.negotiation import Wanted
from sandfleet.devstack.cluster import Cluster
from sandfleet.devstack.state import State
from sandfleet.kube import HUB, CredentialsError, Kube, KubeError, Unavailable
from sandfleet.kube.resource import LEASES, PODS
from sandfleet.messages.base import format_time
from sandfleet.resources.names import PEDIA_CLUSTERS
from sandfleet.runtime.election.leadership import Leadership
from sandfleet.runtime.tasks import race
from tests.support.clusters import ONLY_CONFIG_MAPS, b64, resource_states
from tests.support.intermediaries import CONFIG_MAPS, ForwardProxy, load_balancer, silent_webhook
from tests.support.nats_servers import WITH_PARENT, free_ports
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import condition

# Longer than a read may take.
WEBHOOK_SECONDS = 12


def hub_kubeconfig(world, path, cluster=(), user=None):
    config = yaml.safe_load((world.stack.directory / "clusters" / HUB / "kubeconfig").read_text())
    config["clusters"][0]["cluster"].update(cluster)
    config["users"][0]["user"] = user or config["users"][0]["user"]
    path.write_text(yaml.safe_dump(config))
    return str(path)


def token_of(world, service):
    config = yaml.safe_load(Path(world.stack.service_env(service)["SANDFLEET_KUBECONFIG"]).read_text())
    return config["users"][0]["user"]["token"]


async def whoami(kube):
    answer = await kube.call("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
    return answer["status"]["userInfo"]["username"].rpartition("sandfleet-")[2]


@pytest.mark.system
async def test_a_webhook_that_takes_its_full_timeout_only_delays_a_pool(world, tmp_path):
    async with silent_webhook(
        world, world.namespace, tmp_path, PODS, seconds=WEBHOOK_SECONDS, policy="Ignore"
    ):
        await world.apply_pool(1)
        await eventually(lambda: world.objects(PODS), 40)


async def test_a_pool_names_the_webhook_that_keeps_its_pods_out_and_fills_once_it_is_gone(world, tmp_path):
    async with silent_webhook(world, world.namespace, tmp_path, PODS, seconds=1, policy="Fail"):
        await world.apply_pool(1)

        async def says_why():
            return "silent.sandfleet.io" in condition(await world.pool()).get("message", "")

        await eventually(says_why)
    await world.wait_until_full(1)


async def test_a_webhook_that_is_too_slow_for_the_lease_lengthens_it(world, tmp_path):
    leadership = Leadership(world.kube, world.namespace, "lease", "me", 2)
    async with silent_webhook(world, world.namespace, tmp_path, LEASES, seconds=1, policy="Ignore"):

        async def leads():
            await eventually(lambda: leadership.held)
            assert (await world.kube.get(LEASES, world.namespace, "lease"))["spec"][
                "leaseDurationSeconds"
            ] > 2

        await race(leadership.lead(asyncio.Event().wait), leads())


@pytest.mark.system
async def test_an_api_server_on_ipv6_that_shuts_down_is_used_for_as_long_as_it_serves(world, tmp_path):
    part = Cluster(world.stack.directory, State.load(world.stack.directory), HUB).apiserver()
    [port] = free_ports(1)
    flags = ["--bind-address=::1", f"--secure-port={port}", "--shutdown-delay-duration=10m"]
    address = {"server": f"https://[::1]:{port}", "tls-server-name": "localhost"}
    command = [sys.executable, "-c", WITH_PARENT, *part.command, *flags]
    with subprocess.Popen(command, env=part.env, stderr=subprocess.DEVNULL) as server:
        try:
            async with await Kube.connect(hub_kubeconfig(world, tmp_path / "config", address)) as kube:

                async def readiness():
                    try:
                        await kube.call("GET", "/readyz/shutdown")
                    except KubeError as error:
                        return str(error)

                async def trouble():
                    health = Health(kube, 1)
                    await health.probe_if_due(Wanted())
                    return health.fault

                async def is_shutting_down():
                    return "shutting down" in await readiness()

                await eventually_equal(trouble, None, 120)
                server.terminate()
                await eventually(is_shutting_down)
                assert await trouble() is None
                server.kill()
                server.wait()
                assert (await trouble()).reason == "NotReachable"
        finally:
            server.kill()


class Plugin:
    """A kubeconfig whose exec plugin lies beside it, and can be rewritten."""

    def __init__(self, world, directory):
        self._script, self._runs = directory / "plugin", directory / "runs"
        self._version = "client.authentication.k8s.io/v1"
        plugin = {"apiVersion": self._version, "command": str(self._script), "interactiveMode": "Never"}
        self.kubeconfig = hub_kubeconfig(world, directory / "config", user={"exec": plugin})

    def does(self, line):
        (new := self._script.with_suffix(".new")).write_text(f"#!/bin/sh\necho >> {self._runs}\n{line}\n")
        new.chmod(0o700)
        new.replace(self._script)

    def gives(self, token, seconds=3600):
        status = {"token": token, "expirationTimestamp": format_time(int(time.time() + seconds))}
        answer = {"apiVersion": self._version, "kind": "ExecCredential", "status": status}
        self.does(f"echo '{json.dumps(answer)}'")

    @property
    def runs(self):
        return len(self._runs.read_text())


@pytest.fixture
def plugin(world, tmp_path):
    return Plugin(world, tmp_path)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("echo 'Your session has ended' >&2; exit 3", "exited with 3: Your session has ended"),
        ("echo hunter2", "did not print an ExecCredential"),
        ("head -c 2000000 /dev/zero", "printed over"),
    ],
)
async def test_a_credential_plugin_that_fails_is_named_and_nobody_goes_on_anonymously(plugin, line, cause):
    plugin.does(line)
    with pytest.raises(CredentialsError, match=f"plugin .*{cause}") as failure:
        await (await Kube.connect(plugin.kubeconfig)).close()
    assert "hunter2" not in str(failure.value)


async def test_a_plugins_token_is_renewed_when_it_expires_and_once_for_all_calls(world, plugin):
    plugin.gives(token_of(world, "claimer"), seconds=-1)
    async with await Kube.connect(plugin.kubeconfig) as kube:
        plugin.gives(token_of(world, "watcher"))
        assert await asyncio.gather(*(whoami(kube) for _ in range(10))) == ["watcher"] * 10
    assert plugin.runs == 2


async def test_a_refused_token_is_renewed_and_a_failure_of_that_is_told(world, plugin):
    plugin.gives("revoked")
    async with await Kube.connect(plugin.kubeconfig) as kube:
        plugin.does("echo 'Log in first' >&2; exit 1")
        with pytest.raises(Unavailable, match=r"Unauthorized.*Log in first"):
            await whoami(kube)
        plugin.gives(token_of(world, "watcher"))

        async def identity():
            with contextlib.suppress(Unavailable):
                return await whoami(kube)

        await eventually_equal(identity, "watcher")


async def test_a_plugin_that_hangs_holds_up_no_call_while_the_token_is_good(world, plugin, monkeypatch):
    monkeypatch.setattr("sandfleet.kube.credentials.RENEWAL_SHARE", 0)
    plugin.gives(token_of(world, "claimer"))
    async with await Kube.connect(plugin.kubeconfig) as kube:
        plugin.does("exec sleep 600")
        assert await whoami(kube) == "claimer"
        await eventually(lambda: plugin.runs == 2)
        assert await whoami(kube) == "claimer"


async def test_a_kubeconfig_that_impersonates_acts_as_that_user(world, tmp_path):
    token = State.load(world.stack.directory).admin_tokens[HUB]
    kubeconfig = hub_kubeconfig(world, tmp_path / "config", user={"token": token, "as": "alice"})
    async with await Kube.connect(kubeconfig) as kube:
        assert await whoami(kube) == "alice"


async def test_https_proxy_carries_a_services_calls_to_kubernetes_and_nothing_else(
    world, tmp_path, monkeypatch
):
    target = f"hub.invalid:{world.kube.server.rpartition(':')[2]}"
    address = {"server": f"https://{target}", "tls-server-name": "localhost"}
    kubeconfig = hub_kubeconfig(world, tmp_path / "config", address)
    monkeypatch.delenv("https_proxy", raising=False)
    async with ForwardProxy() as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("hunter2", "hunter3"))
        async with await Kube.connect(kubeconfig) as kube:
            assert (await kube.credentials()).proxy
            with pytest.raises(Unavailable, match=r"through the proxy 127\.0\.0\.1:\d+: .*407") as failure:
                await whoami(kube)
        assert "hunter3" not in str(failure.value)
        monkeypatch.delenv("HTTPS_PROXY")

        environment = {"HTTPS_PROXY": proxy.url, "HTTP_PROXY": proxy.url, "SANDFLEET_KUBECONFIG": kubeconfig}
        await world.stop("pod-keeper")
        world.restart_afterwards("pod-keeper")
        proxy.asked_for.clear()
        await asyncio.to_thread(world.stack.start, "pod-keeper", environment)
        await world.full_pool(1)
        await world.stop("pod-keeper")
    assert set(proxy.asked_for) == {target}


@pytest.mark.system
async def test_a_members_stalled_watch_shows_as_lag_though_the_member_answers_its_probes(world):
    credentials, flowing, name = await world.kube.credentials(), asyncio.Event(), world.namespace
    flowing.set()

    async def state():
        cluster = await world.kube.get(PEDIA_CLUSTERS, "", name)
        lag = resource_states({"status": {}} | cluster).get(("configmaps", "v1"), {}).get("lagSeconds")
        return condition(cluster, "ResourcesSynced").get("reason"), lag

    async def lag():
        return await world.metric("cluster-synchro", "sandfleet_inventory_lag_seconds", cluster=name)

    async def is_behind():
        return await lag() >= 10

    async with load_balancer(credentials, CONFIG_MAPS.path(), flowing) as url:
        token = b64(credentials.authorization.removeprefix("Bearer "))
        spec = {"apiserver": url, "tokenData": token, "insecureSkipTLSVerify": True}
        kind = {"apiVersion": PEDIA_CLUSTERS.api_version, "kind": "PediaCluster", "metadata": {"name": name}}
        await world.kube.create(PEDIA_CLUSTERS, kind | {"spec": spec | {"syncResources": ONLY_CONFIG_MAPS}})
        try:
            await eventually_equal(state, ("Synced", 0))
            flowing.clear()
            await eventually(is_behind, 40)
            flowing.set()
            await eventually_equal(state, ("Synced", 0))
        finally:
            await world.kube.call("DELETE", PEDIA_CLUSTERS.path("", name))
            await eventually_equal(lambda: world.kube.get(PEDIA_CLUSTERS, "", name), None)
