"""No sandbox has sudo unless something keeps its root from the node, and a cluster that cannot says so."""

import json

from tests.e2e import images, node, pools
from tests.e2e.pools import AGENT_PROBE, claim, output, stock_pool
from tests.e2e.refusals import assert_refused_by_name


def test_a_runtime_without_user_namespaces_is_named(client, namespace):
    node.apply(stock_pool(namespace, "base", runtimeClassName=node.OLD_RUNC))

    assert_refused_by_name(client, namespace, "does not support user namespaces", "runc 1.2")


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
    output(sandbox, "install /bin/false /opt/sandfleet/bin/true")
    assert sandbox.run("env true", user="root").exit_code == 0
    assert output(claim(client, namespace, "vouched"), "sudo id -u") == "0"
    node.wait_for(lambda: "the node ignored" in json.dumps(node.get("sandboxset/deceived", "-n", namespace)))
    node.kubectl("delete", "sandboxset/deceived", "-n", namespace)
