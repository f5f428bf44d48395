"""How the client, the command and the E2B API turn what they are given into network rules."""

import json
from datetime import UTC, datetime
from typing import Unpack

import pytest
import typer
from typer.testing import CliRunner

from sandfleet.cli.sandboxes.network import Rules, advice
from sandfleet.cli.shared.client_command import client_command
from sandfleet.client import DenialInfo, NetworkRules, SandboxInfo, SandfleetError
from sandfleet.client.claiming import claim_request
from sandfleet.e2b_api.bodies import NetworkUpdate, NewSandbox
from sandfleet.e2b_api.errors import ApiError

LISTED = {"allowInternetAccess": False, "allowOut": ["example.com", "192.0.2.1"]}
HEADERS = {"rules": {"example.com": [{"transform": {"headers": {"X-Key": "a=b: c", "X-Other": "d"}}}]}}


def claimed_with(network):
    rules = claim_request("pool", {"network": network}).network
    return rules and rules.plain()


def run_flags(*flags, stdin=None):
    async def show(_, **options: Unpack[Rules]):
        print(json.dumps(claimed_with(options["network"])))

    app = typer.Typer(rich_markup_mode=None)
    app.command()(client_command(show))
    return CliRunner().invoke(app, flags, input=stdin)


def test_the_client_takes_a_model_or_a_dict_in_either_spelling():
    fields = {"allow_internet_access": False, "allow_out": ["Example.com.", " 192.0.2.1"]}

    assert [claimed_with(each) for each in (fields, NetworkRules(**fields), LISTED)] == [LISTED] * 3
    assert (claimed_with({}), claimed_with(NetworkRules()), claimed_with(None)) == ({}, {}, None)


@pytest.mark.parametrize(
    ("network", "words"),
    [
        ({"deny": ["0.0.0.0/0"]}, "network.deny: unknown field"),
        ({"deny_out": ["0.0.0.0/0"], "denyOut": []}, "network.deny_out: unknown field"),
        ({"deny_out": "0.0.0.0/0"}, "network.denyOut: must be a valid list"),
        ({"egress_proxy": {"address": "proxy.test:1080"}}, "egressProxy is not supported"),
        (False, "network: must be"),
    ],
)
def test_g14_the_client_drops_nothing_that_it_does_not_understand(network, words):
    with pytest.raises(SandfleetError, match=words):
        claimed_with(network)


@pytest.mark.parametrize(
    ("flags", "stdin", "rules"),
    [
        ([], None, None),
        (["--internet"], None, {"allowInternetAccess": True}),
        (["--allow", "example.com, 192.0.2.1"], None, LISTED),
        (["--allow=192.0.2.1"], None, {"allowInternetAccess": False, "allowOut": ["192.0.2.1"]}),
        (["--allow=::2", "--deny=::/9"], None, {"allowOut": ["::2"], "denyOut": ["::/9"]}),
        (["--dns-server=192.0.2.53"], None, {"dnsServers": ["192.0.2.53"]}),
        (["--header", "example.com=X-Key: a=b: c", "--header", "Example.com=X-Other:d"], None, HEADERS),
        (["--network-file=-"], "\ufeff" + json.dumps(LISTED, indent="\t"), LISTED),
        (["--network-file=-"], "allow_internet_access: no\nallowOut: [example.com, 192.0.2.1]", LISTED),
    ],
)
def test_g14_the_flags_make_these_rules(flags, stdin, rules):
    assert json.loads(run_flags(*flags, stdin=stdin).stdout) == rules


@pytest.mark.parametrize(
    ("flags", "stdin", "words"),
    [
        (["--allow="], None, "network.allowOut.0"),
        (["--header", "Authorization: sk-secret="], None, "each must be like"),
        (["--header=a.test=K: sk-secret", "--header=a.test=K: 2"], None, "twice"),
        (["--network-file=-"], "", "must hold an object"),
        (["--network-file=-"], "allowOut:\n- *.sk-secret.com", "line 2 is not YAML"),
        (["--network-file=-", "--no-internet"], "{}", "give no other"),
    ],
)
def test_bad_flags_are_refused_without_showing_a_key(flags, stdin, words):
    done = run_flags(*flags, stdin=stdin)

    assert done.exit_code and words in done.output and "sk-secret" not in done.output, done.output


def test_g14_the_advice_is_safe_to_paste_whatever_the_sandbox_chose():
    def denial(host=None, address=None, port=443, protocol="tcp", source="denyOut"):
        where = {"host": host, "address": address, "port": port, "protocol": protocol}
        return DenialInfo(**where, source=source, count=1, last_at=datetime.now(UTC))

    chosen = ["*.com", "0.0.0.0/0", "a.test; reboot", "$(id).test", "--internet", "a.test,*.com", "\x1b[2J"]
    denials = [
        *map(denial, chosen),
        denial("example.com"),
        denial("pypi.org", protocol="dns", port=53),
        denial("pypi.org", "192.0.2.7"),
        denial(address="192.0.2.8", port=22),
        denial("inside.test", "10.0.0.1", source="boundary"),
        denial(address="192.0.2.9", source="TrafficPolicy no-mail"),
    ]
    sandbox = SandboxInfo.model_construct(id="one", network=NetworkRules.model_validate(LISTED))

    _, command, boundary, policy = advice(sandbox, denials)

    assert command == "  sandfleet network allow one pypi.org 192.0.2.8"
    assert "allowed-ranges" in boundary and "TrafficPolicy no-mail" in policy


@pytest.mark.parametrize(
    ("body", "rules"),
    [
        ({}, None),
        ({"allow_internet_access": True, "network": {"allowOut": [], "rules": {}, "denyOut": None}}, None),
        ({"allow_internet_access": False, "network": {"allowOut": LISTED["allowOut"]}}, LISTED),
        ({"network": HEADERS | {"allowPublicTraffic": False, "egressProxy": None}}, HEADERS),
        ({"network": {"rules": {"a.test": [{}, {"transform": {}}]}}}, {"rules": {"a.test": []}}),
    ],
)
def test_g14_an_e2b_create_has_rules_only_if_it_sets_one(body, rules):
    new = NewSandbox.parse(json.dumps({"templateID": "base", **body}).encode())

    assert claimed_with(new.network_rules) == rules


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("egressProxy", {"password": "sk-secret"}),
        ("deny_out", ["0.0.0.0/0"]),
        ("allowInternetAccess", False),
        ("allowPublicTraffic", False),
    ],
)
def test_g14_an_e2b_update_opens_nothing_for_a_field_that_it_does_not_know(field, value):
    with pytest.raises(ApiError, match=field) as refusal:
        NetworkUpdate.parse(json.dumps({field: value}).encode())

    assert "sk-secret" not in str(refusal.value)


def test_g14_an_e2b_create_does_not_pass_over_a_misplaced_allow_internet_access():
    for body in ({"allowInternetAccess": False}, {"network": {"allow_internet_access": False}}):
        with pytest.raises(ApiError, match="allow_internet_access"):
            NewSandbox.parse(json.dumps({"templateID": "base", **body}).encode())
