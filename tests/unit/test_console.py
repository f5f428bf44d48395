"""The console's passes, its rules for other origins, and the history that its charts show."""

import random
from dataclasses import replace

import orjson
import pytest

from sandfleet.console.origins import is_from_own_page, is_own_host
from sandfleet.console.routing import encode
from sandfleet.messages.replies import ClaimResult, ListReply, SandboxInfo
from sandfleet.pool_autoscaler.model.history import History
from sandfleet.resources.keys.console import ADMIN, Pass

SIGNING_KEY = ("0123abcd", "secret")
URL = "https://console.example.com"


def test_a_pass_is_good_for_one_purpose_holder_and_time():
    issued = Pass.issue("link", "f" * 64, SIGNING_KEY, 1000)
    assert Pass.parse(str(issued)) == issued and "f" * 17 not in str(issued)
    assert issued.is_valid("link", "secret", 1299)
    assert not issued.is_valid("link", "secret", 1300)
    assert not issued.is_valid("session", "secret", 1000)
    assert not issued.is_valid("link", "another", 1000)
    assert not replace(issued, holder=ADMIN).is_valid("link", "secret", 1000)
    assert not replace(issued, expires=2000).is_valid("link", "secret", 1000)
    assert not replace(issued, purpose="session").is_valid("session", "secret", 1000)
    assert Pass.parse(f"{issued}\n") is None


@pytest.mark.parametrize(
    ("host", "is_ours"),
    [
        *((host, True) for host in ("localhost:3100", "127.0.0.1:3100", "[::1]:1", "console.example.com")),
        *((host, False) for host in ("80-abc.localhost", "console.example.com.test", "example.com", "", "[")),
    ],
)
def test_only_its_own_names_and_addresses_are_served(host, is_ours):
    assert is_own_host(host, URL) == is_ours


def test_only_its_own_pages_may_call_it():
    def may(**headers):
        return is_from_own_page({"Host": "127.0.0.1:3100"} | headers, URL)

    assert may() and may(Origin="http://127.0.0.1:3100") and may(Origin=URL)
    assert not any(
        may(Origin=origin) for origin in ("http://127.0.0.1:8080", "null", "", "https://example.com")
    )
    assert not may(**{"Sec-Fetch-Site": "same-site"})


def test_no_reply_carries_a_sandboxs_tokens():
    names = dict.fromkeys(("id", "cluster", "namespace", "name", "state"), "x")
    sandbox = SandboxInfo(**names, token="hidden", preview_token="hidden", labels={"token": "a label"})
    sent = encode([sandbox, ListReply(sandboxes=[sandbox]), ClaimResult(status="claimed", sandbox=sandbox)])
    assert b"hidden" not in sent and orjson.loads(sent)[0]["labels"] == {"token": "a label"}


def test_a_history_carries_the_stock_on_and_adds_up_the_claimers():
    history = History(1000, available=4, desired=5)
    history.add_claims(1011, "a", warm=4, cold=2, waiting=2)
    history.add_claims(1012, "b", warm=0, cold=1, waiting=1)
    history.add_stock(1012, available=-4, desired=0)
    history.add_stock(1013, available=3, desired=0)
    history.add_claims(1016, "b", warm=0, cold=0, waiting=1)  # The other has died.

    view = history.view(1021, 30)

    assert (view.start.timestamp(), view.step_seconds) == (995, 5)
    assert view.least_available == [None, 4, 4, 0, 3, 3]
    assert view.desired == [None, 5, 5, 5, 5, 5]
    assert (view.warm, view.cold) == ([None, 0, 0, 4, 0, 0], [None, 0, 0, 3, 0, 0])
    assert view.waiting == [None, 0, 0, 3, 1, 0]


@pytest.mark.parametrize("seconds", [1, 300, 901, 3600])
def test_a_history_counts_each_claim_of_its_span_once(seconds):
    dice, history = random.Random(seconds), History(0, available=7, desired=7)
    times = sorted(dice.uniform(0, 9000) for _ in range(2000))
    for time in times:
        history.add_claims(time, "a", warm=1, cold=0, waiting=0)
        history.forget_old(time)

    view = history.view(9000, seconds)

    assert sum(view.warm) == sum(time >= view.start.timestamp() for time in times)
    assert set(view.least_available) == {7} and len(view.warm) <= 90
