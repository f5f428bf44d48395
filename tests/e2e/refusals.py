"""Checks that the pool `base`, a claim and the doctor each name what a cluster rules out."""

import json

import pytest

from sandfleet.client import SandfleetError
from tests.e2e import node, release


def assert_refused_by_name(
    client, namespace, *words, reason="UserNamespaceUnavailable", check="user namespaces"
):
    def pool_says():
        status = node.get("sandboxset/base", "-n", namespace).get("status", {})
        said = json.dumps(status.get("conditions"))
        assert reason in said and not status["availableReplicas"], status
        return said

    def claim_says():
        with pytest.raises(SandfleetError) as refusal:
            client.claim("base", namespace=namespace, timeout_seconds=2, create_on_no_stock=False)
        assert reason in str(refusal.value)
        return str(refusal.value)

    said = [node.wait_for(pool_says), node.wait_for(claim_says)]
    checks = json.loads(release.sandfleet("doctor", "-o", "json", check=False))["checks"]
    [finding] = [each for each in checks if each["check"] == check]
    assert finding["verdict"] == "failed" and f"{namespace}/base" in finding["found"]
    for text in (*said, finding["advice"]):
        assert all(word in text for word in words), text
    node.kubectl("delete", "sandboxset/base", "-n", namespace)
