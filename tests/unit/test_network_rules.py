"""Network rules: their checks and spelling, what a firewall is told of them, and the events of denials."""

import ipaddress
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sandfleet.claimer.model.sandbox import read_sandbox
from sandfleet.claimer.network.configuration import Layers, authority_scope, owner_chain
from sandfleet.claimer.network.denial_reports import (
    EVENTS_PER_WINDOW,
    WINDOW_SECONDS,
    ReportLimit,
    read_denials,
)
from sandfleet.firewall.policy import Policy
from sandfleet.kube import HUB
from sandfleet.messages import destinations
from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.network import NetworkRules
from sandfleet.messages.network_verbs import UpdateNetworkRequest
from sandfleet.resources import names
from sandfleet.resources.sandboxes.network_rules import read_rules, stored_form, stored_rules_of
from tests.support.claimers import KEYS
from tests.support.objects import NOW, sandbox_object

SECRET = "sk-hush"
CLOSED = {"allowInternetAccess": False}
QUICK = settings(max_examples=150, derandomize=True, deadline=None)


def checked(network):
    return UpdateNetworkRequest.check({"sandbox": "box", "network": network}).network


def with_headers(headers, host="api.example.com"):
    return {"rules": {host: [{"transform": {"headers": headers}}]}}


@pytest.mark.parametrize(
    ("typed", "spelt"),
    [
        ("\ufeff API.Example.COM. \n", "api.example.com"),
        ("*.Faß.example", "*.xn--fa-hia.example"),
        ("bücher。example", "xn--bcher-kva.example"),
        ("cafe.be", "cafe.be"),
        ("_acme.example.com", "_acme.example.com"),
        ("192.0.2.77/24", "192.0.2.0/24"),
        ("192.0.2.1", "192.0.2.1"),
        ("[2001:DB8:0::1]", "2001:db8::1"),
        ("::ffff:192.0.2.1", "192.0.2.1"),
        ("64:ff9b::c000:200/120", "192.0.2.0/24"),
    ],
)
def test_an_entry_has_one_spelling(typed, spelt):
    assert checked(CLOSED | {"allowOut": [typed, spelt]}).allow_out == [spelt]


@pytest.mark.parametrize(
    ("network", "said"),
    [
        (
            {"denyOut": ["192.0.2.1", "Example.com"]},
            r"denyOut\.1: 'example.com' is a domain, which cannot be",
        ),
        ({"allowOut": ["example.com"], "denyOut": ["0.0.0.0/1"]}, "'example.com'.*add 0.0.0.0/0 to denyOut"),
        (
            {"allowOut": [f"https://me:{SECRET}@example.com/?key={SECRET}"]},
            "example.com.*leave out the scheme",
        ),
        ({"allowOut": ["example.com:443"]}, "leave out the scheme, the port"),
        ({"allowOut": ["*"]}, "0.0.0.0/0 stands for every address"),
        *(
            ({"allowOut": [entry]}, r"network\.allowOut\.0: .* is not an address")
            for entry in (
                "",
                "1.2.3",
                "010.0.0.1",
                "0x7f.1",
                "10.0.0.0/33",
                "fe80::1%eth0",
                "a.*.com",
                "a..b",
            )
        ),
        ({"allowOut": ["a" * 64 + ".com"]}, "is not an address"),
        ({"allowOut": "192.0.2.1"}, r"network\.allowOut: must be a valid list"),
        ({"denyOut": ["192.0.2.1"] * 1025}, r"network\.denyOut: .*at most 1024"),
        (CLOSED | {"allowOut": [f"{'a' * 60}.host{n}.com" for n in range(1000)]}, "over the limit of 64 KiB"),
        ({"dnsServers": ["192.0.2.0/24"]}, r"dnsServers\.0: '192.0.2.0/24' is not an IP address"),
        ({"allowInternetAccess": "false"}, "allowInternetAccess: must be a valid boolean"),
        ({"deny_out": ["0.0.0.0/0"]}, r"network\.deny_out: unknown field"),
        ({"egressProxy": {"password": SECRET}}, "egressProxy is not supported"),
        (with_headers({"Key": SECRET}, "192.0.2.1"), r"network\.rules: '192.0.2.1' is not a domain"),
        ({"rules": {"a.com": [], "A.com.": []}}, "'a.com' is given twice"),
        (with_headers({"Key": f"{SECRET}\r\nHost: other"}), "the value of Key must be one line"),
        (with_headers({"Key": SECRET * 2000}), "at most 8192"),
        (with_headers({f"Key: {SECRET}": ""}), "the name that begins 'Key'"),
        (with_headers({"Key": [SECRET]}), r"headers\.Key: must be a valid string"),
        (with_headers({"Key": SECRET, "KEY": SECRET}), "KEY is given twice"),
        *(
            (with_headers({name: SECRET}), "cannot be set")
            for name in ("Host", " content-length", "Transfer-Encoding", "UPGRADE")
        ),
        (None, "network: required"),
    ],
)
def test_a_malformed_rule_is_named_and_no_secret_is_shown(network, said):
    with pytest.raises(SandfleetError, match=f"invalid: .*{said}") as raised:
        checked(network)
    assert SECRET not in str(raised.value)


@QUICK
@given(st.text("aZé0189.:/*-[] \u3002\uff11", max_size=12))
@example("\uff11.2.3.4")
def test_whatever_is_accepted_is_spelt_for_good_and_the_firewall_takes_it(typed):
    try:
        spelt = destinations.destination(typed)
    except ValueError:
        return
    rules = checked(CLOSED | {"allowOut": [typed]})
    assert rules.allow_out == [destinations.destination(spelt)] == [spelt]
    assert read_rules(stored_form(rules)) == rules
    Policy(Layers({"blocked": [], "allowed": []}, rules, {}).configuration("5e" * 32))


RANGES = st.lists(
    st.sampled_from(["0.0.0.0/0", "0.0.0.0/1", "128.0.0.0/1", "192.0.2.0/24", "192.0.2.1", "::/0"])
)


@QUICK
@given(RANGES, RANGES, st.sampled_from([None, True, False]))
def test_g14_an_allow_wins_then_a_deny_and_denying_all_of_ipv4_closes_ipv6(allowed, denied, internet):
    def is_in(ranges, address):
        return any(ipaddress.ip_address(address) in ipaddress.ip_network(each) for each in ranges)

    rules = checked({"allowOut": allowed, "denyOut": denied, "allowInternetAccess": internet})
    is_closed = internet is False or (is_in(denied, "1.1.1.1") and is_in(denied, "203.0.113.1"))
    for address in ("1.1.1.1", "192.0.2.1", "192.0.2.2", "203.0.113.1", "2001:db8::1"):
        first = next((rule for rule in owner_chain(rules) if is_in(rule["ranges"], address)), None)
        passes = is_in(allowed, address) or not (is_closed or is_in(denied, address))
        assert (first is None or first["action"] == "allow") == passes
    assert rules.needs_firewall == bool(denied or internet is False)


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [(None, {"denyOut": ["192.0.2.1"]}), ("{}", {}), ('{"denyOut": ["oops"]}', CLOSED), ("", CLOSED)],
)
def test_g14_own_rules_replace_the_defaults_and_unreadable_ones_close_a_sandbox(annotation, expected):
    obj = sandbox_object(
        "box", annotations={} if annotation is None else {names.NETWORK_ANNOTATION: annotation}
    )
    obj["spec"] = {"firewall": {"defaults": {"denyOut": ["192.0.2.1"]}}}

    assert read_sandbox(KEYS, HUB, obj).network.plain() == expected
    assert read_rules(stored_rules_of(obj)).plain() == expected


def test_the_sandboxes_of_one_pool_and_no_others_share_an_authority():
    def scope(name, pool, namespace="default"):
        obj = sandbox_object(name, namespace=namespace, labels={names.POOL_LABEL: pool} if pool else {})
        return authority_scope(read_sandbox(KEYS, HUB, obj))

    assert scope("a", "pool") == scope("b", "pool")
    others = [
        scope("a", "pool"),
        scope("b", "other"),
        scope("c", "pool", "else"),
        scope("d", ""),
        scope("e", ""),
    ]
    assert len(set(others)) == len(others)


def test_rules_show_no_header_in_their_repr_or_in_pydantics_error():
    assert SECRET not in repr(checked(with_headers({"Key": SECRET})))
    with pytest.raises(ValueError, match="cannot be set") as raised:
        NetworkRules.model_validate_json(json.dumps(with_headers({"Host": SECRET})))
    assert SECRET not in str(raised.value)


def denied(*hosts, dropped=0):
    common = {"protocol": "tcp", "port": 443, "source": "denyOut", "count": 1, "ageSeconds": 0}
    return read_denials({"denials": [common | {"host": host} for host in hosts], "dropped": dropped}, NOW)


def test_a_denial_is_printable_and_one_that_cannot_be_read_is_counted():
    reply = denied("\x1b[2J" + "a" * 1000)
    assert reply.denials[0].host.startswith("?[2Ja") and len(reply.denials[0].host) < 400
    junk = [None, {}, {"protocol": "tcp", "source": "x", "count": 1, "ageSeconds": -1e300}]
    assert read_denials({"denials": junk, "dropped": 2}, NOW).plain() == {"denials": [], "dropped": 5}


def test_a_sandbox_gets_a_bounded_number_of_events_and_a_repeat_hides_no_other_host():
    limit = ReportLimit()
    assert [report.message for _ in range(100) for report in limit.admit(denied("a.test"), NOW)] == [
        "denyOut denied tcp to a.test:443"
    ]
    assert limit.closed_for(NOW) == 0

    flood = [
        report for n in range(50) for report in limit.admit(denied(f"{n}.test", dropped=n // 30), NOW + 1)
    ]

    assert [report.destination for report in flood] == [
        *(f"{n}.test:443" for n in range(EVENTS_PER_WINDOW - 1)),
        None,
    ]
    assert limit.closed_for(NOW + 1) == WINDOW_SECONDS - 1
    assert len(limit.admit(denied("a.test"), NOW + WINDOW_SECONDS)) == 1
