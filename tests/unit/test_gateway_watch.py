"""Which breaks between an owner and its sandbox count in a report."""

from types import SimpleNamespace

import pytest

from sandfleet.claimer.reports.gateways import GatewayWatch
from sandfleet.messages.internal import FailedRequest
from sandfleet.messages.replies import State


def watching(state=State.RUNNING, **fields):
    usual = {"id": "s", "batch": "run", "handed_out": True, "agent_plan": True}
    usual |= {"deleting": False, "outdated": False, "holder": SimpleNamespace(claim=("me", "c"))}
    held, noted = {"s": SimpleNamespace(**usual | fields, state=lambda _: state)}, []
    index = SimpleNamespace(cache=held, by_id=SimpleNamespace(first=held.get))
    return GatewayWatch(None, index, lambda _, what, __: noted.append(what), bool, float), noted


@pytest.mark.parametrize(
    ("checks", "sandbox", "expected"),
    [
        ("+-+-+-", {}, []),
        ("+--+", {}, ["unreachable"]),
        ("+---------+", {}, ["unreachable", "outage"]),
        ("+n--------+", {}, []),
        ("+n" + "-" * 16, {}, ["unreachable", "outage"]),
        ("n" + "+" * 10 + "--", {}, ["unreachable"]),
        ("-------", {"state": State.PAUSED}, []),
        ("-------", {"agent_plan": None}, []),
    ],
)
def test_a_time_without_gateways(checks, sandbox, expected):
    """A check finds a gateway (+) or none (-), or NATS was away (n)."""
    watch, noted = watching(**sandbox)
    for check in checks:
        watch.on_check(is_missing=check == "-", was_cut_off=check == "n")
    assert noted == expected


@pytest.mark.parametrize(
    ("failure", "sandbox", "expected"),
    [
        ({}, {}, ["unreachable"]),
        ({"lacks_route": True}, {}, ["outage"]),
        ({"sandbox": "another"}, {}, []),
        ({}, {"state": State.STARTING}, []),
        ({}, {"state": State.UNREACHABLE, "outdated": True}, []),
        ({"lacks_route": True}, {"state": State.ENDED}, []),
    ],
)
def test_a_request_that_a_gateway_failed(failure, sandbox, expected):
    watch, noted = watching(**sandbox)
    watch.on_failure(FailedRequest(**{"sandbox": "s", "problem": "no way"} | failure))
    assert noted == expected
