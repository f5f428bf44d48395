"""G14 in a stock pool, with real packets. What a rule denies is also seen to get through without it."""

import json
import sys

import e2b as sdk
import pytest

from sandfleet.client import Client
from sandfleet.egress.pod import CONTROL_PORT, TRUST_DIRECTORY
from tests.e2e import node, pools, release
from tests.e2e.internet.attempts import (
    HERE,
    assert_reaches,
    command,
    new_mark,
    only,
    outcomes,
    outcomes_on_the_node,
    reaches,
    shell,
    tcp,
    udp,
)
from tests.e2e.internet.hosts import API, API_6, FILES, NAME_SERVER, OTHER, OTHER_6, PRIVATE
from tests.e2e.internet.network import arrivals
from tests.e2e.isolate import NODE_IP
from tests.e2e.refusals import assert_refused_by_name
from tests.e2e.shell import run

BY_ADDRESS = [way(address) for way in (tcp, udp) for address in (API, FILES, OTHER, API_6, OTHER_6)]
NAMES = ("api.example.com", "files.example.com", "eu.files.example.com", "a.b.files.example.com")
NAMES += ("neighbour.example.org", "other.example.org", "six.example.com")
BY_NAME = [f"{scheme} {name}" for scheme in ("http", "https") for name in NAMES]
EVERYTHING = [*BY_ADDRESS, *BY_NAME, f"udp {API} 443", tcp(f"::ffff:{OTHER}")]


@pytest.fixture
def pool(e2b, namespace):
    node.apply(pools.stock_pool(namespace, "base"))
    pools.wait_until_full(namespace, "base")


def assert_reaches_only(sandbox, *destinations):
    """Of the attempts by address, and by the names among `destinations`."""
    allowed = [each for each in EVERYTHING if each.split()[1].removeprefix("::ffff:") in destinations]
    assert_reaches(sandbox, allowed, [each for each in EVERYTHING if each not in allowed])


def denied_by(client, sandbox):
    return {each.destination: each.source for each in client.denials(sandbox.sandbox_id).denials}


def test_g14_addresses_ranges_domains_and_wildcards_hold_in_e2bs_order_from_each_reply(pool):
    sandbox = sdk.Sandbox.create(allow_internet_access=False, timeout=900)
    assert_reaches_only(sandbox)

    sandbox.update_network({})
    assert_reaches(sandbox, EVERYTHING)

    sandbox.update_network({"deny_out": ["203.0.113.0/28", "2001:db8:2::/48"], "allow_out": [FILES]})
    on_files = [name for name in NAMES if "files" in name]
    assert_reaches_only(sandbox, FILES, *on_files, OTHER, "other.example.org", API_6, "six.example.com")

    sandbox.update_network(only("198.51.100.0/24", API_6))
    assert_reaches_only(sandbox, OTHER, API_6)

    sandbox.update_network(only("API.example.com.", "*.files.example.com", "six.example.com"))
    listed = ("api.example.com", "eu.files.example.com", "a.b.files.example.com", "six.example.com")
    assert_reaches_only(sandbox, *listed)

    before = sandbox.get_info().network
    for words, malformed in {
        "203.0.113.300": only(OTHER, "203.0.113.300"),
        "other.example.org": {"deny_out": ["other.example.org"]},
    }.items():
        with pytest.raises(sdk.SandboxException, match=words):
            sandbox.update_network(malformed)
    assert sandbox.get_info().network == before
    assert_reaches_only(sandbox, *listed)


def test_g14_nothing_leaves_through_dns_and_no_name_leads_elsewhere(pool, client):
    sandbox = sdk.Sandbox.create(timeout=900)
    questions = ["resolve MARK.example.org", "resolve MARK.api.example.com"]
    questions += [
        f"dns {server} {name} {protocol}"
        for server in (NODE_IP, NAME_SERVER, API_6)
        for name in ("MARK.example.org", "api.example.com")
        for protocol in ("udp", "tcp")
    ]

    def leaks(*asked):
        outcomes(sandbox, asked, mark := new_mark())
        return bool(arrivals(mark))

    assert [each for each in questions if not leaks(each)] == []
    assert outcomes(sandbox, [f"https api.example.com {OTHER}"]) == {f"https api.example.com {OTHER}": OTHER}

    sandbox.update_network({"allow_internet_access": False})
    assert not leaks(*questions)
    assert_reaches(sandbox, denied=["resolve api.example.com"])

    sandbox.update_network(only("api.example.com", "*.files.example.com", dns_servers=[NAME_SERVER]))
    asked_before = len(arrivals())
    assert_reaches(sandbox, ["resolve api.example.com"])
    assert {each.source for each in arrivals()[asked_before:] if each.kind == "dns"} == {
        client.get(sandbox.sandbox_id).ip
    }
    assert not leaks(*questions)

    sandbox.update_network(only("api.example.com", "*.files.example.com"))
    assert not leaks(*questions)
    inside = [f"{scheme} inside.files.example.com" for scheme in ("http", "https")]
    assert outcomes_on_the_node(inside[0]) == {inside[0]: PRIVATE}
    denied = [*inside, *(f"{each} {FILES}" for each in inside), f"https neighbour.example.org {API}"]
    assert_reaches(sandbox, ["https eu.files.example.com"], denied)

    # An allowed name, sent to an address of the sandbox's choice, gets to where the name really leads.
    shell(sandbox, f"echo {OTHER} api.example.com >> /etc/hosts", "root")
    forged = [f"{scheme} api.example.com{to}" for scheme in ("http", "https") for to in ("", f" {OTHER}")]
    assert outcomes(sandbox, ["resolve api.example.com", *forged], mark := new_mark()) == {
        "resolve api.example.com": OTHER,
        **dict.fromkeys(forged, API),
    }
    assert {each.address for each in arrivals(mark)} == {API}


def test_g14_root_cannot_change_the_rules_and_a_denial_is_an_event(pool, client, namespace):
    sandbox = sdk.Sandbox.create(network=only("api.example.com"), timeout=900)

    assert run(sys.executable, HERE / "privileges.py").split() == ["nftables", "mark", "raw", "packet"]
    assert shell(sandbox, f"id -u && {command('privileges.py')}", "root") == "0"
    assert (
        shell(sandbox, f"ls {TRUST_DIRECTORY} > /dev/null && find {TRUST_DIRECTORY} -writable", "root") == ""
    )
    push = {"configuration": {"boundary": {"blocked": [], "allowed": []}, "chains": []}, "stamp": {}}
    put = f"curl -s -m 5 -o /dev/null -w %{{http_code}} -X PUT 127.0.0.1:{CONTROL_PORT}/configuration"
    assert shell(sandbox, f"{put} -d '{json.dumps(push)}'; true", "root") in ("000", "401", "403")
    assert_reaches(sandbox, ["https api.example.com"], ["https other.example.org", tcp(OTHER), udp(OTHER_6)])

    def told():
        lines = release.sandfleet("tail", "--since=1h", f"--owner={namespace}").splitlines()
        return "\n".join(line for line in lines if "egress_denied" in line)

    node.wait_for(lambda: all(each in told() for each in ("other.example.org", OTHER, OTHER_6)))
    denials = denied_by(client, sandbox)
    assert denials == dict.fromkeys(("other.example.org", f"{OTHER}:7000", f"[{OTHER_6}]:7000"), "denyOut")
    release.sandfleet("network", "allow", sandbox.sandbox_id, "other.example.org", f"--owner={namespace}")
    assert_reaches(sandbox, ["https api.example.com", "https other.example.org"], [tcp(OTHER)])


def test_g14_an_owner_cannot_open_what_the_boundary_or_a_traffic_policy_has_closed(pool, client, namespace):
    wanted = only(PRIVATE, "10.0.0.0/8", OTHER, "other.example.org", "api.example.com")
    sandbox = sdk.Sandbox.create(network=wanted, timeout=900)
    api_server = node.get("endpointslice", "kubernetes")["endpoints"][0]["addresses"][0]
    private = [tcp(PRIVATE), udp(PRIVATE), f"http inside.files.example.com {PRIVATE}"]
    other = [tcp(OTHER), udp(OTHER), "https other.example.org"]
    assert list(outcomes_on_the_node(*private).values()) == [True, True, PRIVATE]
    assert_reaches(sandbox, other, private)
    dial = f"exec 3<> /dev/tcp/{api_server}/6443 && echo reached"
    assert run("bash", "-c", dial).strip() == "reached"
    assert "Connection refused" in shell(sandbox, f"bash -c '{dial}' 2>&1; true")

    rule = {"action": "reject", "to": [{"cidr": "198.51.100.0/24"}]}
    node.apply(
        {
            "apiVersion": "agents.kruise.io/v1alpha1",
            "kind": "TrafficPolicy",
            "metadata": {"namespace": namespace, "name": "no-other"},
            "spec": {"selector": {}, "egress": {"rules": [rule]}},
        }
    )
    node.wait_for(lambda: not reaches(sandbox, [tcp(OTHER)]))
    for rules in (wanted, {}):
        sandbox.update_network(rules)
        assert_reaches(sandbox, ["https api.example.com"], [*other, *private])
    assert_reaches(sdk.Sandbox.create(network={"allow_out": [OTHER]}), [tcp(API)], other)
    denials = denied_by(client, sandbox)
    assert (denials[f"{PRIVATE}:7000"], denials[f"{OTHER}:7000"]) == ("boundary", "TrafficPolicy no-other")

    node.kubectl("delete", "trafficpolicy/no-other", "-n", namespace)
    node.wait_for(lambda: reaches(sandbox, other))


def test_g14_a_pools_defaults_hold_unless_a_sandbox_claim_has_rules(e2b, namespace):
    pool = pools.stock_pool(namespace, "base")
    pool["spec"] |= {
        "replicas": 2,
        "firewall": {"defaults": {"allowInternetAccess": False, "allowOut": [API]}},
    }
    node.apply(pool)
    pools.wait_until_full(namespace, "base")
    network = {"denyOut": ["0.0.0.0/0"], "allowOut": ["other.example.org"]}
    node.apply(
        {
            "apiVersion": "agents.kruise.io/v1alpha1",
            "kind": "SandboxClaim",
            "metadata": {"namespace": namespace, "name": "job"},
            "spec": {"templateName": "base", "network": network},
        }
    )
    node.kubectl("wait", "sandboxclaim/job", "-n", namespace, "--for=condition=Ready", "--timeout=100s")

    with Client(owner=f"ns-{namespace}") as client:
        [claimed] = client.list()
        assert_reaches(claimed, ["https other.example.org"], [tcp(API)])
    assert_reaches(sdk.Sandbox.create(allow_internet_access=True), [tcp(API)], ["https other.example.org"])


def test_g14_a_namespace_at_the_baseline_level_is_named_as_the_cause(client, namespace):
    pool = pools.stock_pool(namespace, "base")
    pools.create_namespace(namespace, "baseline")
    node.apply(pool)

    advice = "pod-security.kubernetes.io/enforce=privileged"
    assert_refused_by_name(client, namespace, advice, reason="FirewallUnavailable", check="firewall")
