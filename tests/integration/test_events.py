"""Events by severity, at the client and in `sandfleet tail`."""

import asyncio
import json

import pytest

from sandfleet.bus.streams import stream_info
from sandfleet.client import Client, SandfleetError
from sandfleet.runtime.telemetry.event_stream import Events


def as_released(owner, number, kind):
    """An event as it was stored before events had a severity."""
    return {
        "specversion": "1.0",
        "id": f"{owner}-{number}",
        "source": "sandfleet/claimer",
        "type": f"io.sandfleet.{kind}",
        "time": "2026-12-25T10:04:47.120000Z",
        "datacontenttype": "application/json",
        "data": {"message": str(number), "owner": owner, "sandbox": f"box{number % 3}"},
    }


async def test_events_are_read_by_severity_from_either_end_and_only_by_their_owner(world):
    owner, count = world.owner, 1500
    for number in range(count):
        kind = {7: "state_lost", 1400: "claim_failed"}.get(number, "extended")
        body = json.dumps(as_released(owner, number, kind)).encode()
        await world.bus.publish(f"sandfleet.events.{owner}.claimer.{kind}", body)
    await world.bus.publish_acked(f"sandfleet.events.{owner}.claimer.unreadable", b"[")
    events = world.client.events

    async def numbers(source=events, **options):
        return [int(event.data.message) for event in await source.list(**options)]

    try:
        assert await numbers(limit=3) == [1499, 1498, 1497]
        assert await numbers(limit=2000) == list(reversed(range(count)))
        assert await numbers(limit=2000, oldest_first=True, since_seconds=600) == list(range(count))
        assert await numbers(sandbox="box1", limit=2) == [1498, 1495]
        assert await numbers(severity="warning") == [1400, 7]
        assert await numbers(world.client.admin.events, owner=owner, severity="error") == [7]
        assert await numbers(world.client.admin.events, owner=f"{owner}-b") == []
        assert await numbers(since_seconds=0) == []
        with pytest.raises(SandfleetError, match="severity"):
            await events.list(severity="loud")
        with pytest.raises(SandfleetError, match="owner"):
            await events.list(owner="bob")

        live = events.follow(severity="error", since_seconds=600)
        assert (await anext(live)).kind == "state_lost"
        own = Events(world.bus, "mine")
        await own.emit_now("pool_limited", "plain", owner=owner)
        await own.emit_now("pool_broken", "chosen", owner=owner, severity="error")
        assert (await anext(live)).data.message == "chosen"
        await live.aclose()

        def blocking():
            with Client(world.stack.nats_url, owner=owner) as client:
                return [event.severity for event in client.events.list(service="mine")]

        assert await asyncio.to_thread(blocking) == ["error", "info"]
        tail = ("sandfleet", "tail", "--since", "10m", "--owner", owner, "--service", "claimer", "--severity")
        lines, as_json = await asyncio.gather(
            world.run(*tail, "warning"), world.run(*tail, "error", "-o", "json")
        )
        assert [line.split()[2:4] for line in lines.splitlines() if "unreadable" not in line] == [
            ["state_lost", "[error]"],
            ["claim_failed", "[warning]"],
        ]
        assert json.loads(as_json) == as_released(owner, 7, "state_lost") | {"severity": "error"}
    finally:
        mine = json.dumps({"filter": f"sandfleet.events.{owner}.>"}).encode()
        await world.bus.jetstream_request("$JS.API.STREAM.PURGE.SANDFLEET_EVENTS", mine)


@pytest.mark.system
async def test_another_retention_applies_to_the_existing_stream_and_keeps_its_events(world):
    await Events(world.bus, "mine").emit_now("noted", "before", owner=world.owner)

    await world.restart("watcher", event_hours=100, event_megabytes=300)

    config = (await stream_info(world.bus, "SANDFLEET_EVENTS")).config
    assert (config["max_age"], config["max_bytes"]) == (100 * 3600 * 10**9, 300 << 20)
    assert [event.data.message for event in await world.client.events.list()] == ["before"]
