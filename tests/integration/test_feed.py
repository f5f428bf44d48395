"""Reading a stream from the real server."""

import asyncio
import json

import pytest

from sandfleet.bus import StreamReader, StreamSpec, pull
from sandfleet.bus.latest_values import LatestValueWriter
from sandfleet.bus.stream_reader import BATCH
from sandfleet.bus.streams import delete_stream, last_message
from tests.support.waiting import eventually_equal


async def publish_numbers(world, subject, count):
    for number in range(count):
        await world.bus.publish_acked(subject, b'{"data": {"number": %d}}' % number)


def numbers(deliveries):
    return [json.loads(delivery.body)["data"]["number"] for delivery in deliveries]


async def test_a_replay_of_several_batches_is_whole_and_in_order(world):
    subject = f"sandfleet.events.{world.owner}.test.count"
    await publish_numbers(world, subject, 3 * BATCH)
    assert numbers(await world.stored("SANDFLEET_EVENTS", subject)) == list(range(3 * BATCH))


@pytest.mark.system
async def test_a_pull_that_expires_as_a_message_arrives_stalls_nothing(world, monkeypatch):
    monkeypatch.setattr(pull, "PULL_SECONDS", 0.01)
    subject, received = f"sandfleet.events.{world.owner}.test.count", []
    async with StreamReader(world.bus, "SANDFLEET_EVENTS", subject, received.append) as feed:
        await publish_numbers(world, subject, 5000)
        await feed.catch_up()
    assert numbers(received) == list(range(5000))


async def test_a_reader_that_is_behind_misses_nothing_when_old_tombstones_go(world):
    spec = StreamSpec(name="TEST_TABLE", subjects=("test.table.>",), replicas=1, latest_only=True)
    table, received, may_read = LatestValueWriter(world.bus, spec, "test.table.>", 0), [], asyncio.Event()
    await table.load(bytes)
    try:
        async with StreamReader(
            world.bus, spec.name, "test.table.>", received.append, room=may_read.wait
        ) as feed:
            await table.write("test.table.gone", b"{}", None)
            for number in range(3 * BATCH):
                await table.write(f"test.table.{number}", b'{"data": {"number": %d}}' % number, number)
            maintaining = asyncio.create_task(table.maintain())
            await eventually_equal(lambda: last_message(world.bus, spec.name, "test.table.gone"), None)
            maintaining.cancel()
            may_read.set()
            await feed.catch_up()
    finally:
        await delete_stream(world.bus, spec.name)
    assert numbers(each for each in received if each.body != b"{}") == list(range(3 * BATCH))
