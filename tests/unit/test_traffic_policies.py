"""TrafficPolicies, judged by the firewall's own reading of the rules that they become."""

from sandfleet.claimer.network.configuration import owner_chain
from sandfleet.claimer.network.policies.model import TrafficPolicy, chains_of, selecting
from sandfleet.firewall.policy import Policy
from sandfleet.kube import HUB
from sandfleet.messages.network import NetworkRules

SERVER, OTHER = "203.0.113.7", "198.51.100.7"
REJECT_ALL, ALLOW_ALL = {"action": "reject"}, {"action": "allow"}


def policy(name, *rules, namespace="lab", **spec):
    meta = {"namespace": namespace, "name": name, "uid": name, "resourceVersion": "1", "generation": 1}
    spec = {"selector": {}, "egress": {"rules": list(rules)}, **spec}
    return TrafficPolicy.read(HUB, {"metadata": meta, "spec": spec})


def judge_of(*policies, labels=None, **rules):
    chains = [*chains_of(selecting(policies, labels or {})), owner_chain(NetworkRules(**rules))]
    return Policy({"boundary": {"allowed": ["2000::/3"], "blocked": []}, "chains": chains}).judge


def test_a_higher_priority_comes_first_then_the_name_and_the_first_match_decides():
    one_server = {"action": "allow", "to": [{"cidr": f"{SERVER}/32"}]}
    judge = judge_of(policy("a", REJECT_ALL), policy("z", one_server, priority=1001), policy("b", ALLOW_ALL))
    assert judge("tcp", SERVER, 22).allowed
    assert judge("tcp", OTHER, 22) == (False, "TrafficPolicy a")


def test_g14_no_layer_opens_what_the_one_above_has_closed():
    closing = {"action": "reject", "to": [{"cidr": f"{SERVER}/24"}]}
    opening = policy("open", ALLOW_ALL, priority=2**31 - 1)
    judge = judge_of(policy("closed", closing, namespace=""), opening, allow_out=[SERVER])
    assert judge("tcp", SERVER, 443) == (False, "GlobalTrafficPolicy closed")
    assert judge("tcp", OTHER, 443).allowed
    assert not judge_of(opening, allow_internet_access=False)("tcp", OTHER, 443).allowed


def test_ports_names_and_ipv6():
    ports = [{"port": 25}, {"protocol": "UDP", "port": 1000, "endPort": 1009}, {"protocol": "ICMP"}]
    judge = judge_of(policy("ports", {"action": "reject", "to": [{"cidr": "0.0.0.0/0"}], "ports": ports}))
    tried = [("tcp", 25), ("udp", 25), ("udp", 1009), ("udp", 1010), ("tcp", 1000), ("icmp", 0)]
    for address in (SERVER, "2001:db8::7"):
        denied = [each for each in tried if not judge(each[0], address, each[1]).allowed]
        assert denied == [("tcp", 25), ("udp", 1009), ("icmp", 0)]

    judge = judge_of(policy("names", {"action": "allow", "to": [{"fqdn": "*.Example.COM."}]}, REJECT_ALL))
    assert judge("tcp", SERVER, 443, "api.example.com").allowed
    assert not judge("tcp", SERVER, 443, "example.com").allowed


def test_a_policy_that_cannot_be_read_closes_only_what_it_selects():
    unreadable = {"action": "allow", "to": [{"cidr": "::ffff:010.0.0.1/128"}]}
    broken = policy("broken", unreadable, priority=0, selector={"matchLabels": {"tier": "a"}})
    assert "010.0.0.1" in broken.problem
    policies = policy("open", ALLOW_ALL), broken
    assert judge_of(*policies, labels={"tier": "a"})("tcp", SERVER, 80).source.endswith(
        "TrafficPolicy broken"
    )
    assert judge_of(*policies, labels={"tier": "b"})("tcp", SERVER, 80).allowed
