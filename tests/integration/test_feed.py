"""Reading a stream from the real server."""

import json

from sandfleet.bus import Feed, pull
from sandfleet.bus.feed import BATCH


async def publish_numbers(world, subject, count):
    for number in range(count):
        await world.bus.store(subject, b'{"data": {"number": %d}}' % number)


def numbers(deliveries):
    return [json.loads(delivery.body)["data"]["number"] for delivery in deliveries]


async def test_a_replay_of_several_batches_is_whole_and_in_order(world):
    subject = f"sandfleet.events.{world.owner}.test.count"
    await publish_numbers(world, subject, 3 * BATCH)
    assert numbers(await world.stored("SANDFLEET_EVENTS", subject)) == list(range(3 * BATCH))


async def test_a_pull_that_expires_as_a_message_arrives_stalls_nothing(world, monkeypatch):
    monkeypatch.setattr(pull, "PULL_SECONDS", 0.01)
    subject, received = f"sandfleet.events.{world.owner}.test.count", []
    async with Feed(world.bus, "SANDFLEET_EVENTS", subject, received.append) as feed:
        await publish_numbers(world, subject, 5000)
        await feed.catch_up()
    assert numbers(received) == list(range(5000))
