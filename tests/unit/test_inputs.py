"""What people type: addresses, durations and settings."""

import re
from pathlib import Path

import pytest
import typer
from prometheus_client import REGISTRY

from sandfleet.bus.connection import redacted
from sandfleet.cli.shared.options import parse_duration
from sandfleet.cli.shared.output import printable
from sandfleet.gateway.address import Address, Refusal, address_of
from sandfleet.runtime.controller.retries import delay_after
from sandfleet.runtime.service import load_services

ID = "a" * 20


@pytest.mark.parametrize(
    ("target", "headers", "expected"),
    [
        ("/sandboxes/x/80", {}, Address("x", 80, "/", "/sandboxes/x/80")),
        ("/sandboxes/x/80?a=/b", {}, Address("x", 80, "/?a=/b", "/sandboxes/x/80")),
        ("/sandboxes/x/80/a/", {"Host": "8-ball.example"}, Address("x", 80, "/a/", "/sandboxes/x/80")),
        ("/sandboxes/x/80", {"Host": f"9-{ID.upper()}.localhost:8080"}, Address(ID, 9, "/sandboxes/x/80")),
        ("/", {"E2b-Sandbox-Id": "x", "E2b-Sandbox-Port": "65535"}, Address("x", 65535, "/")),
    ],
)
def test_gateway_addresses(target, headers, expected):
    assert address_of(target, headers) == expected


@pytest.mark.parametrize(
    "target", ["/", "/sandboxes/x", "/sandboxes/x/0/", "/sandboxes/x/65536", "/sandboxes/x/80@h/"]
)
def test_a_request_with_no_usable_address_is_a_400(target):
    with pytest.raises(Refusal) as refusal:
        address_of(target, {})
    assert refusal.value.status == 400


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("1.5s", 1.5), (" 1H 30m ", 5400), ("2d", 172800), ("250ms", 0.25)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "m", "-5s", "10 minutes", "1h30", "1,5h", "1.2.3"])
def test_what_is_no_duration(text):
    with pytest.raises(typer.BadParameter):
        parse_duration(text)


def test_text_cannot_steer_the_terminal():
    assert printable("é\x1b[2J\n\u202e") == "é\\x1b[2J\\n\\u202e"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("nats://u:p@a:1,nats://token@b:2", "nats://a:1,nats://b:2"),
        ("u:p@a", "a"),
        ("nats://u:p/q@r@a", "nats://a"),
    ],
)
def test_g8_a_nats_url_is_shown_without_its_password(url, shown):
    assert redacted(url) == shown


def test_retries_slow_down_to_one_a_minute():
    assert [delay_after(attempts) for attempts in (1, 2, 3, 9, 10_000)] == [0.25, 0.5, 1, 60, 60]


def test_every_metric_is_in_the_docs():
    load_services()
    page = (Path(__file__).parents[2] / "docs/reference/metrics.md").read_text()
    exported = {family.name for family in REGISTRY.collect() if family.name.startswith("sand")}
    assert len(exported) > 20
    assert [name for name in exported if not re.search(f"`{name}(_total)?`", page)] == []
