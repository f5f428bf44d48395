"""The sandboxes' NetworkPolicy and its canary, with the enforcer and without."""

import json
import shlex
import time

import pytest
from e2b import Sandbox, SandboxException

from sandfleet.client import SandfleetError
from sandfleet.envd.pod import AGENT_PORT
from tests.e2e import images, node, pools, release
from tests.e2e.internet import hosts
from tests.e2e.isolate import API_IP

WITH_AGENT = {"agent": {}, "container": {"readinessProbe": pools.AGENT_PROBE}}
DIAL = """
import socket, sys
for target in sys.argv[1:]:
    name, host, port = target.split(",")
    try:
        socket.create_connection((host, int(port)), 2).close()
        print(name)
    except OSError:
        pass
"""


def reached(sandbox, targets):
    words = [f"{name},{host},{port}" for name, (host, port) in targets.items()]
    return set(pools.output(sandbox, shlex.join(["python3", "-c", DIAL, *words])).split())


def findings(namespace):
    checks = json.loads(release.sandfleet("doctor", "-o", "json", check=False))["checks"]
    return [each for each in checks if each["check"] == "sandbox network" and namespace in each["found"]]


def pool_says(namespace, reason):
    def said():
        conditions = node.get("sandboxset/pool", "-n", namespace).get("status", {}).get("conditions", [{}])
        assert conditions[0].get("reason") == reason, conditions
        return conditions[0]

    return node.wait_for(said)["message"]


def stock(namespace):
    selector = "agents.kruise.io/sandbox-claimed=false,agents.kruise.io/sandbox-pool=pool"
    found = node.get("sandboxes", "-n", namespace, "-l", selector)
    return {each["metadata"]["name"]: each["status"]["conditions"] for each in found}


def proved_at(namespace):
    meta = node.get("networkpolicy/sandfleet-sandboxes", "-n", namespace)["metadata"]
    verdict = json.loads(meta["annotations"]["sandfleet.io/canary"])
    assert verdict["enforced"]
    return verdict["at"]


@pytest.fixture
def configure(installed):
    def upgrade(*settings):
        release.deploy("upgrade", *(f"--set=services.pod-keeper.settings.{each}" for each in settings))

    yield upgrade
    upgrade()


def test_g14_the_canary_passes_with_an_enforcer_and_fails_closed_without(client, namespace, e2b, configure):
    limits = {"requests.cpu": "4", "requests.memory": "8Gi", "limits.cpu": "8", "limits.memory": "8Gi"}
    meta = {"namespace": namespace, "name": "all"}
    node.apply({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": meta, "spec": {"hard": limits}})
    resources = {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "512Mi"}}
    container = WITH_AGENT["container"] | {"resources": resources}
    began = time.monotonic()
    pools.full_pool(namespace, images.SANDBOX, agent={}, container=container)
    print(f"The first pool of a namespace was full after {time.monotonic() - began:.1f} s")
    assert [each["verdict"] for each in findings(namespace)] == ["ok"]
    assert len(node.get("pods", "-n", namespace)) == 1

    sandbox, neighbour = pools.claim(client, namespace), pools.claim(client, namespace)
    targets = {
        "nats": release.address("nats", 4222).split(":"),
        "api-server": (API_IP, 6443),
        "api-service": ("kubernetes.default.svc.cluster.local", 443),
        "neighbour": (pools.pod_of(neighbour)["status"]["podIP"], AGENT_PORT),
        "private": (hosts.PRIVATE, 443),
        "internet": ("api.example.com", 443),
    }
    assert reached(sandbox, targets) == {"internet"}

    pools.wait_until_full(namespace)
    warm, first = stock(namespace), proved_at(namespace)
    configure("canary-seconds=5")
    node.wait_for(lambda: proved_at(namespace) > first)
    assert stock(namespace) == warm, "a restart or a later run has disturbed the stock"

    with node.without_enforcer():
        assert reached(sandbox, targets) == set(targets)
        said = [pool_says(namespace, "NetworkUnconfined")]
        with pytest.raises(SandfleetError, match="NetworkUnconfined") as refusal:
            client.claim("pool", namespace=namespace, timeout_seconds=600)
        with pytest.raises(SandboxException, match="NetworkUnconfined"):
            Sandbox.create("pool")
        [finding] = findings(namespace)
        assert finding["verdict"] == "failed"
        for text in (*said, str(refusal.value), finding["advice"]):
            assert "enforces NetworkPolicy" in text and "--open-clusters" in text
        sandbox.run("echo kept > note")
        sandbox.pause(mode="files")
        sandbox.resume()
        assert pools.output(sandbox, "cat note") == "kept"

        configure("open-clusters={hub}")
        pools.wait_until_full(namespace)
        assert pools.claim(client, namespace).name in warm
        node.wait_for(lambda: not node.get("pods", "-n", namespace, "-l", "sandfleet.io/canary"))


def test_g14_a_policy_of_ones_own_is_tested_too_and_the_firewall_needs_none(client, namespace):
    def apply_policy(egress):
        node.apply(
            {
                "apiVersion": "networking.k8s.io/v1",
                "kind": "NetworkPolicy",
                "metadata": {"namespace": namespace, "name": "sandfleet-sandboxes"},
                "spec": {"podSelector": {}, "policyTypes": ["Egress"], "egress": egress},
            }
        )

    apply_policy([{}])
    pools.apply_pool(namespace, images.SANDBOX, **WITH_AGENT)
    pool_says(namespace, "NetworkUnconfined")
    assert node.get("pods", "-n", namespace, "-l", "agents.kruise.io/sandbox-pool") == []

    pools.create_namespace(namespace, "privileged")
    pools.full_pool(namespace, images.SANDBOX, name="guarded", firewall={}, **WITH_AGENT)
    assert pools.output(pools.claim(client, namespace, "guarded"), "echo up") == "up"

    apply_policy([])
    pools.wait_until_full(namespace)
