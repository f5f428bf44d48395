"""Storing several messages at once in the real server."""

import pytest

from sandfleet.bus import NoResponders, SequenceConflict
from sandfleet.bus.streams import last_message

STREAM = "SANDFLEET_EVENTS"


def event(world, number):
    return f"sandfleet.events.{world.owner}.test.n{number}", b'{"data": {"number": %d}}' % number


async def test_each_message_gets_the_sequence_at_which_it_is_stored(world):
    events = [event(world, number) for number in range(64)]

    sequences = await world.bus.publish_all_acked([(subject, body, 0) for subject, body in events])

    stored = [await last_message(world.bus, STREAM, subject) for subject, _ in events]
    assert [each.sequence for each in stored] == sequences
    assert [each.body for each in stored] == [body for _, body in events]


async def test_a_message_whose_subject_has_moved_on_fails_the_call_and_overwrites_nothing(world):
    subject, body = event(world, 1)
    await world.bus.publish_acked(subject, body)

    with pytest.raises(SequenceConflict, match=subject):
        await world.bus.publish_all_acked([(*event(world, 0), 0), (subject, b"{}", 0), (*event(world, 2), 0)])

    assert (await last_message(world.bus, STREAM, subject)).body == body


async def test_a_subject_that_no_stream_takes_is_named(world):
    with pytest.raises(NoResponders, match="nothing listens on nowhere"):
        await world.bus.publish_all_acked([(*event(world, 0), 0), ("nowhere", b"{}", 0)])
