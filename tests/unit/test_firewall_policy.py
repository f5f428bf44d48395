import pytest

from sandfleet.firewall.denials import MAX_DESTINATIONS, DenialLog
from sandfleet.firewall.policy import Policy
from sandfleet.firewall.state import parse_resolv_conf
from tests.support.firewall_lab import OTHER, PRIVATE, PUBLIC, PUBLIC_6, allow, configuration_of, deny

ALL = "0.0.0.0/0"
HTTPS = [{"protocol": "tcp", "first": 443}]


def policy_of(*chains, **more):
    return Policy(configuration_of(*chains, **more))


@pytest.mark.parametrize(
    ("chains", "address", "source"),
    [
        ([[]], PUBLIC, ""),
        ([[allow(PRIVATE)]], PRIVATE, "boundary"),
        ([[allow("::/0")]], f"::ffff:{PRIVATE}", "boundary"),
        ([[]], f"64:ff9b::{PRIVATE}", "boundary"),
        ([[deny(PUBLIC)]], f"64:ff9b::{PUBLIC}", "denyOut"),
        ([[deny(f"::ffff:{PUBLIC}/120")]], PUBLIC, "denyOut"),
        ([[deny("::/0")]], PUBLIC, ""),
        ([[deny(ALL)]], PUBLIC_6, "denyOut"),
        ([[deny("0.0.0.0/1", "128.0.0.0/1")]], PUBLIC_6, "denyOut"),
        ([[allow(ALL), deny()]], PUBLIC_6, "denyOut"),
        ([[allow("203.0.113.99/24"), deny(ALL)]], PUBLIC, ""),
        ([[deny(PUBLIC, source="admin")], [allow(PUBLIC)]], PUBLIC, "admin"),
        ([[allow(PUBLIC, source="admin")], [deny(PUBLIC)]], PUBLIC, "denyOut"),
    ],
)
def test_g14_the_first_layer_that_denies_is_the_source(chains, address, source):
    assert policy_of(*chains).judge("tcp", address, 443) == (not source, source)


def test_g14_a_name_counts_only_on_web_ports_and_inside_the_boundary():
    policy = policy_of([allow(domains=["a.test", "*.b.test"]), deny(ALL)])
    allowed, denied = ["a.test", "A.Test.", "x.y.b.test"], ["x.a.test", "b.test", "xb.test", ".b.test", ""]
    for name in allowed + denied:
        assert policy.judge("tcp", PUBLIC, 443, name).allowed == (name in allowed), name
        assert policy.judge_lookup(name).allowed == (name in allowed), name
    assert not policy.judge("tcp", PUBLIC, 22, "a.test").allowed
    assert not policy.judge("udp", PUBLIC, 443, "a.test").allowed
    assert policy.judge("tcp", PRIVATE, 443, "a.test").source == "boundary"


@pytest.mark.parametrize(
    ("chain", "is_closed"),
    [
        ([], False),
        ([deny("0.0.0.0/1")], False),
        ([allow(ALL), deny(ALL)], False),
        ([allow(ports=HTTPS), deny()], False),
        ([deny(ports=HTTPS)], False),
        ([deny("0.0.0.0/1"), deny("128.0.0.0/2", "192.0.0.0/3")], True),
        ([allow("3.0.0.0/8"), deny(ALL)], True),
        ([deny(ports=[{"protocol": "tcp", "first": 1, "last": 65535}, {"protocol": "udp"}])], True),
    ],
)
def test_g14_no_name_is_looked_up_once_the_internet_at_large_is_denied(chain, is_closed):
    policy = policy_of(chain)
    assert policy.is_closed == is_closed
    assert policy.judge_lookup("secret.test").allowed != is_closed


def test_g14_an_owner_opens_no_name_or_name_server_that_the_administrator_closed():
    owner = [allow(domains=["a.test"]), deny(ALL)]
    policy = policy_of([allow(OTHER), deny(source="admin"), allow(domains=["a.test"])], owner)
    assert policy.judge_lookup("a.test") == (False, "admin")
    sources = [policy.judge_dns_server(address).source for address in (OTHER, PUBLIC, PRIVATE)]
    assert sources == ["", "admin", "boundary"]


def test_the_denial_log_is_bounded_and_loses_no_count():
    log = DenialLog()
    for port in range(MAX_DESTINATIONS + 10):
        log.record("tcp", "denyOut", host="\x1b[2J" + "a" * 300, port=port)
    first = log.read(unreported=True)
    assert (len(first["denials"]), first["dropped"]) == (MAX_DESTINATIONS, 10)
    assert first["denials"][0]["host"] == "?[2J" + "a" * 249
    assert log.read(unreported=True) == {"denials": [], "dropped": 0}
    assert len(log.read(unreported=False)["denials"]) == MAX_DESTINATIONS


def test_resolv_conf_gives_only_addresses_and_the_last_search_list():
    text = "# nameserver 10.0.0.1\nnameserver 10.0.0.2 # ours\nnameserver }\ndomain a\nsearch B.c. d .\n"
    assert parse_resolv_conf(text) == (("10.0.0.2",), ("b.c", "d"))
