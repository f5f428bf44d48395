"""Which runs an outage puts in doubt, and which losses of reports show."""

from types import SimpleNamespace

import pytest

from sandfleet.bus import NoResponders
from sandfleet.claimer.reports import losses
from sandfleet.claimer.reports.calls import CallRecorder
from sandfleet.claimer.reports.gateways import GatewayWatch
from sandfleet.claimer.reports.service_times import ServiceTimes
from sandfleet.messages.errors import Code, SandfleetError


@pytest.mark.parametrize(
    ("checks", "run", "is_in_doubt"),
    [
        ("+" * 30, {"is_e2b": True}, False),
        ("+++...+++", {"is_e2b": True}, False),
        ("+++......+++", {}, True),
        ("+++......", {}, True),
        ("+++......" + "+" * 20, {}, False),
        ("+++......" + "+" * 20, {"unheard_since": 0}, True),
        ("+++......" + "+" * 20, {"unheard_since": 12}, False),
        ("+++" + "." * 60 + "+" * 100, {}, True),
        ("+" + "." * 100 + "+++", {"claimed_at": 99, "is_e2b": True}, False),
        ("+++e+++", {"is_e2b": True}, True),
        ("+++eeeeeeee+++", {}, False),
        ("+++eeee+++", {"claimed_at": 7, "is_e2b": True}, False),
        ("e" * 100, {"is_e2b": True}, False),
    ],
)
def test_a_run_that_ends_after_these_seconds(checks, run, is_in_doubt):
    """In each, all is well (+), no claimer checks (.), or one finds no e2b-api (e)."""
    times = ServiceTimes()
    for now, check in enumerate(checks):
        if check != ".":
            times.note(now, has_e2b_api=check == "+")
            times = ServiceTimes.model_validate_json(times.encode())
    assert bool(times.doubt(**{"claimed_at": 0, "now": len(checks), "is_e2b": False} | run)) is is_in_doubt


def test_the_last_outcome_of_each_verb_stands():
    holder, stored = SimpleNamespace(claim=("me", "c")), {}
    sandbox = SimpleNamespace(
        id="s", batch="run", owner="me", claim="c", holder=holder, handed_out=True, home_namespace="n"
    )
    journal = SimpleNamespace(note=lambda _, __, part, fact, *___, replace: stored.update({part: fact.what}))
    calls = CallRecorder(journal, SimpleNamespace(by_id=SimpleNamespace(first={"s": sandbox}.get)), float)

    def after(verb, code=None):
        calls.watch(verb, "me", b'{"sandbox": "s"}')(code and SandfleetError(code, "no").info)
        return list(stored.values()).count("call_failed")

    assert (after("get"), after("pause", Code.WRONG_STATE), stored) == (0, 0, {})
    assert [after("pause", Code.TIMEOUT), after("extend"), after("get", Code.OVERLOADED)] == [1, 1, 2]
    assert [after("get"), after("pause")] == [1, 0]
    assert calls.watch("pause", "stranger", b'{"sandbox": "s"}') is None
    assert calls.watch("release", "me", b'{"sandbox": "s"}') is None
    assert calls.watch("pause", "me", b"[") is None


async def test_no_gateway_is_missing_until_one_has_answered():
    answers = iter([False, True, False])

    async def request(*_, **__):
        if not next(answers):
            raise NoResponders("nobody")

    watch = GatewayWatch(SimpleNamespace(request=request), None, None, bool, float)
    assert [await watch.is_missing() for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize(
    ("kept", "last", "expected"),
    [
        ({1: "fact", 2: "checkpoint", 3: "fact", 4: "checkpoint"}, 4, None),
        ({1: "fact", 2: "checkpoint"}, 2, 500),
        ({1: "fact", 2: "checkpoint", 9: "fact"}, 9, 500),
        ({1: "fact", 9: "fact"}, 9, 500),
        ({9: "fact"}, 9, None),
        ({}, 4, None),
    ],
)
async def test_a_stream_that_has_gone_back_behind_its_checkpoint(kept, last, expected, monkeypatch):
    created = "1970-01-01T00:01:00Z"
    data = {"firstStreamCreatedAt": created, "checkpoint": f"{created} 4"}

    def reading(value):
        async def read(*_):
            return value

        return read

    async def patch(*args):
        data.update({key: value or "" for key, value in args[-1]["data"].items()})

    checkpoint = max((sequence for sequence, kind in kept.items() if kind == "checkpoint"), default=0)
    monkeypatch.setattr(losses, "stream_info", reading(SimpleNamespace(created=created, last_sequence=last)))
    monkeypatch.setattr(losses, "last_message", reading(checkpoint and SimpleNamespace(sequence=checkpoint)))
    monkeypatch.setattr(
        losses, "next_message", reading(SimpleNamespace(sequence=min(kept)) if kept else None)
    )
    hub = SimpleNamespace(get=reading({"data": data}), patch=patch)

    assert await losses.StreamLosses(None, hub, "n", lambda: 500).lost_at() == expected
    assert await losses.StreamLosses(None, hub, "n", lambda: 600).lost_at() == expected
