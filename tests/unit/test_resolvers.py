from ipaddress import ip_address

import pytest

from sandfleet.pod_keeper.network import policy_spec
from sandfleet.pod_keeper.resolvers import in_resolv_conf, inferred
from sandfleet.pod_keeper.settings import NetworkSettings

OF_A_POD = "search system.svc.cluster.local svc.cluster.local cluster.local\noptions ndots:5\n"


def service(*addresses):
    return {"spec": {"clusterIPs": list(addresses)}}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (OF_A_POD + "nameserver 169.254.169.254\n", ["169.254.169.254"]),
        (OF_A_POD + "# nameserver 10.0.0.1\nnameserver\tfd00::a\nnameserver\nnameserver x\n", ["fd00::a"]),
        ("search example.com\nnameserver 10.0.0.2\n", []),
        ("", []),
    ],
)
def test_only_the_file_of_a_pod_names_the_clusters_resolver(text, expected):
    assert list(map(str, in_resolv_conf(text))) == expected


@pytest.mark.parametrize(
    ("version", "dns", "api", "expected"),
    [
        ("v1.34.1", service("10.96.7.7", "fd00::7"), None, ["10.96.7.7", "fd00::7"]),
        ("v1.34.1-eks-1234567", None, service("172.20.0.1"), ["172.20.0.10"]),
        ("v1.34.1-eks-1234567", service("None"), service("fd12::1"), ["fd12::a"]),
        ("v1.34.1-gke.100", service("10.8.0.10"), None, ["10.8.0.10", "169.254.169.254"]),
    ],
)
def test_without_a_pod_there_the_resolver_follows_from_the_clusters_objects(version, dns, api, expected):
    assert list(map(str, inferred(version, dns, api))) == expected


def test_a_resolver_at_the_metadata_address_is_open_on_port_53_alone():
    without = policy_spec(NetworkSettings(), "hub", [])["egress"]
    dns, *others = policy_spec(NetworkSettings(), "hub", [], resolver=[ip_address("169.254.169.254")])[
        "egress"
    ]
    assert {"ipBlock": {"cidr": "169.254.169.254/32"}} in dns["to"]
    assert ({port["port"] for port in dns["ports"]}, others) == ({53}, without[1:])


@pytest.mark.parametrize("cluster", ["hub", "member"])
def test_port_5353_is_open_at_the_pods_of_openshifts_resolver_alone(cluster):
    egress = policy_spec(NetworkSettings(), cluster, [], resolver=[ip_address("172.30.0.10")])["egress"]
    [rule] = [rule for rule in egress if any(port["port"] != 53 for port in rule.get("ports", ()))]
    assert rule["ports"] == [{"port": 5353, "protocol": "UDP"}, {"port": 5353, "protocol": "TCP"}]
    assert rule["to"] == [
        {
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "openshift-dns"}},
            "podSelector": {"matchLabels": {"dns.operator.openshift.io/daemonset-dns": "default"}},
        }
    ]
