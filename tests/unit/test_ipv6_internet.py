import pytest

from sandfleet.pod_keeper.network import policy_spec
from sandfleet.pod_keeper.settings import NetworkSettings
from tests.unit.test_chart import reaches

PUBLIC, THROUGH_NAT64 = "2001:db8:1::1", "64:ff9b::198.51.100.8"
CLOSED = ("fd00::2", "fe80::1", "2002:a00:1::1", "64:ff9b::10.0.0.1", "64:ff9b::169.254.0.1")
BLOCKED = ("64:ff9b::203.0.113.9", "2001:db8:2::1")


@pytest.mark.parametrize(
    ("api_server", "expected"),
    [("fd00::1", {PUBLIC, THROUGH_NAT64}), ("2001:db8::1", {THROUGH_NAT64}), ("10.0.0.1", set())],
)
def test_in_an_ipv6_cluster_sandboxes_reach_the_internet_and_none_of_its_own_addresses(api_server, expected):
    spec = policy_spec(NetworkSettings(blocked_ranges="203.0.113.0/24,2001:db8:2::/48"), "hub", [api_server])
    tried = (PUBLIC, THROUGH_NAT64, api_server, *CLOSED, *BLOCKED)
    assert {address for address in tried if reaches(spec, address)} == expected
