"""What caches and the watcher do at rest, and that they still notice whatever goes wrong."""

import asyncio

import pytest

from sandfleet.bus import BusError, StreamReader, StreamSpec, pull
from sandfleet.bus.latest_values import LatestValueWriter, stream_survey
from sandfleet.bus.streams import delete_stream, ensure_stream, remove_message
from sandfleet.messages import subjects
from tests.support.released import source_of
from tests.support.waiting import eventually, until_nats_has_read

pytestmark = pytest.mark.system


async def overhear(world, subject):
    """A list that fills with the messages published from now on."""
    messages = []

    async def receive(message):
        messages.append(message)

    await world.nats.subscribe(subject, cb=receive)
    await until_nats_has_read(world.nats)
    return messages


async def has_new_heartbeats(world, service):
    """Waits until each of its caches has been confirmed by an answer to a question that is asked from now."""
    started = asyncio.get_running_loop().time()

    async def is_confirmed():
        waited = asyncio.get_running_loop().time() - started
        [status] = await world.status(service)
        return status.caches and all(it.fresh and it.heartbeat_seconds_ago < waited for it in status.caches)

    await eventually(is_confirmed)


async def test_g6_one_request_keeps_all_the_caches_of_a_process_fresh(world):
    asked = await overhear(world, f"{subjects.WATCH}.>")

    async def subjects_of_a_round():
        asked.clear()
        await has_new_heartbeats(world, "claimer")
        return {each.subject for each in asked if each.reply.startswith("_INBOX.claimer.")} == {
            subjects.HEARTBEATS
        }

    await eventually(subjects_of_a_round)


async def test_g6_caches_stay_fresh_between_the_released_code_and_todays(world, tmp_path):
    released = source_of(tmp_path)
    for old in ("watcher", "pool-scaler"):
        await world.stop(old)
        await asyncio.to_thread(world.stack.start, old, released)
        for _ in range(2):  # A cache's first heartbeat is always its own.
            await has_new_heartbeats(world, "pool-scaler")
        await world.restart(old)


async def test_g6_a_resting_reader_gets_news_at_once_and_finds_out_when_its_pull_is_lost(world, monkeypatch):
    monkeypatch.setattr(pull, "PULL_SECONDS", 0.05)
    spec, received = StreamSpec(name="TEST_REST", subjects=("test.rest",)), []
    pulls = await overhear(world, f"$JS.API.CONSUMER.MSG.NEXT.{spec.name}.*")
    publish, lose = world.bus.publish, False

    async def lose_long_pulls(subject, body, **options):
        if lose and body.startswith(b'{"batch":1,'):
            subject = f"$JS.API.CONSUMER.MSG.NEXT.{spec.name}.lost"
        await publish(subject, body, **options)

    monkeypatch.setattr(world.bus, "publish", lose_long_pulls)
    await ensure_stream(world.bus, spec)
    try:
        async with StreamReader(world.bus, spec.name, "test.rest", received.append, rests=True) as feed:
            await eventually(lambda: pulls and pulls[-1].data.startswith(b'{"batch":1,'))
            lose = True
            await world.bus.publish_acked("test.rest", b"first")
            await eventually(lambda: received and pulls[-1].subject.endswith(".lost"), 10)
            assert await feed.reach(await world.bus.publish_acked("test.rest", b"second"), 10)
    finally:
        await delete_stream(world.bus, spec.name)
    assert [each.body for each in received] == [b"first", b"second"]


async def test_g7_a_writer_that_shares_the_check_of_streams_notices_a_loss(world, monkeypatch):
    monkeypatch.setattr("sandfleet.bus.latest_values.VERIFY_SECONDS", 0.05)
    spec = StreamSpec(name="TEST_SURVEYED", subjects=("test.surveyed.>",), latest_only=True)
    table, survey = LatestValueWriter(world.bus, spec, "test.surveyed.>", 600), stream_survey(world.bus)
    await table.load(bytes)
    await table.write("test.surveyed.kept", b"{}", "kept")
    assert await table.is_exact()
    own, shared = [await overhear(world, f"$JS.API.STREAM.{verb}") for verb in (f"INFO.{spec.name}", "LIST")]
    surveying, maintaining = asyncio.create_task(survey.run()), asyncio.create_task(table.maintain(survey))
    try:
        await eventually(lambda: len(shared) > 10)
        assert len(own) == 1

        await remove_message(world.bus, spec.name, "test.surveyed.kept", table.sequence)

        with pytest.raises(BusError, match="may have lost messages"):
            await asyncio.wait_for(maintaining, 10)
        assert not await table.is_exact()
    finally:
        surveying.cancel()
        maintaining.cancel()
        await delete_stream(world.bus, spec.name)
