"""The doctor's verdicts on what the test servers cannot be made to show."""

import pytest

from sandfleet.bus.server import Greeting
from sandfleet.cli.observe.doctor import access, hub, limits, services
from sandfleet.messages.internal import CacheStatus, ServiceStatus


@pytest.mark.parametrize(
    ("version", "verdict"),
    [("v1.29.15", "failed"), ("v1.9.0", "failed"), ("v1.30.2-eks-1", "ok"), ("v1.34.1+k3s1", "ok")],
)
def test_kubernetes_versions(version, verdict):
    assert hub.judge_version(version).verdict == verdict


@pytest.mark.parametrize(
    ("version", "cluster", "verdict"),
    [
        ("2.9.10", None, "failed"),
        ("2.15.1", None, "ok"),
        ("2.10.29", "c", "failed"),
        ("2.11.0-RC.1", "c", "ok"),
    ],
)
def test_nats_versions(version, cluster, verdict):
    assert limits.judge_version(Greeting(version, 0, cluster, 0)).verdict == verdict


def test_a_shard_without_a_leader_is_named_and_a_replica_without_a_shard_is_not():
    caches = [CacheStatus(cluster="hub", resource="pods", fresh=True, objects=0)]
    replicas = [
        ServiceStatus(
            service="pod-keeper", instance="i", version="0", leader=leader, shard=shard, caches=held
        )
        for leader, shard, held in (
            (True, "a", caches),
            (False, "a", caches),
            (False, "b", caches),
            (False, None, []),
        )
    ]
    found = [
        finding.found for finding in services.check(replicas, set(), "ns") if finding.check == "services"
    ]
    assert found == ["pod-keeper has no leader of b"]


@pytest.mark.parametrize(
    ("requires_tls", "host", "verdict"),
    [(True, "0.0.0.0", "ok"), (False, "127.0.0.1", "ok"), (False, "0.0.0.0", "warning")],
)
def test_plain_text_is_named_unless_it_stays_on_the_machine(requires_tls, host, verdict):
    assert access.judge_tls(Greeting("2.15.1", 0, None, 0, requires_tls, host)).verdict == verdict
