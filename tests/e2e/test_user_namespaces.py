"""No sandbox has sudo unless something keeps its root from the node, and a cluster that cannot says so."""

import json

import pytest

from sandfleet.client import SandfleetError
from tests.e2e import images, node, pools, release
from tests.e2e.pools import AGENT_PROBE, claim, output, stock_pool


def assert_refused_by_name(client, namespace, *words):
    def pool_says():
        status = node.get("sandboxset/base", "-n", namespace).get("status", {})
        said = json.dumps(status.get("conditions"))
        assert "UserNamespaceUnavailable" in said and not status["availableReplicas"], status
        return said

    def claim_says():
        with pytest.raises(SandfleetError) as refusal:
            client.claim("base", namespace=namespace, timeout_seconds=2, create_on_no_stock=False)
        assert "UserNamespaceUnavailable" in str(refusal.value)
        return str(refusal.value)

    said = [node.wait_for(pool_says), node.wait_for(claim_says)]
    checks = json.loads(release.sandfleet("doctor", "-o", "json", check=False))["checks"]
    [finding] = [each for each in checks if each["check"] == "user namespaces"]
    assert finding["verdict"] == "failed" and f"{namespace}/base" in finding["found"]
    for text in (*said, finding["advice"]):
        assert all(word in text for word in words), text
    node.kubectl("delete", "sandboxset/base", "-n", namespace)


def test_a_runtime_without_user_namespaces_is_named(client, namespace):
    node.apply(stock_pool(namespace, "base", runtimeClassName=node.OLD_RUNC))

    assert_refused_by_name(client, namespace, "does not support user namespaces", "runc 1.2")


def test_an_api_server_that_drops_the_field_is_named_and_gets_no_pod(client, namespace):
    with node.without_feature("UserNamespacesSupport"):
        node.apply(stock_pool(namespace, "base"))

        assert_refused_by_name(client, namespace, "without spec.hostUsers", "UserNamespacesSupport")

        assert node.get("pods", "-n", namespace) == []


def test_sudo_needs_a_user_namespace_or_the_word_that_the_runtime_confines_it(client, namespace):
    def confined_by(value):
        return {"env": [{"name": "SANDFLEET_AGENT_CONFINED_BY", "value": value}]}

    pools.allow_root(namespace)
    as_root = {"securityContext": {"runAsUser": 0}}
    for name, container in {
        "plain": {"securityContext": {}},
        "root": as_root,
        "vouched": as_root | confined_by("runtime"),
        # As on a node that takes hostUsers: false and ignores it.
        "deceived": as_root | confined_by("user-namespace"),
    }.items():
        container |= {"readinessProbe": AGENT_PROBE}
        pools.apply_pool(namespace, images.SANDBOX, name=name, agent={}, container=container)

    for name in ("plain", "root"):
        sandbox = claim(client, namespace, name)
        assert "sudo is off in this sandbox" in sandbox.run("sudo true").stderr
        assert sandbox.run("/usr/bin/sudo -n true").exit_code == 1
    assert output(claim(client, namespace, "vouched"), "sudo id -u") == "0"
    node.wait_for(lambda: "the node ignored" in json.dumps(node.get("sandboxset/deceived", "-n", namespace)))
    node.kubectl("delete", "sandboxset/deceived", "-n", namespace)
