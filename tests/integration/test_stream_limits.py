"""Limits that come to a stream which holds messages already, as in an upgrade."""

import asyncio
from dataclasses import replace

import orjson
import pytest

from sandfleet.bus import Bus, Refused, StreamSpec
from sandfleet.bus.streams import SPARE_BYTES, delete_stream, ensure_stream, purge, stream_info
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.state.record_store import RecordStore
from sandfleet.cli.observe.doctor.limits import judge_storage
from sandfleet.messages.subjects import RECORDS_STREAM
from tests.support.nats_servers import NatsServer
from tests.support.waiting import eventually, eventually_equal


@pytest.fixture
async def bus(tmp_path):
    with NatsServer(tmp_path, f'jetstream {{ store_dir: "{tmp_path}", max_file_store: 4GB }}') as server:
        await eventually(server.is_listening)
        connected = await Bus(f"nats://127.0.0.1:{server.port}").connect("test")
        yield connected
        await connected.close()


async def test_a_queue_keeps_all_that_it_holds_and_reaches_its_limits_as_it_drains(bus):
    unlimited = StreamSpec(name="Q", subjects=("q.>",), work_queue=True, refuses_when_full=True)
    limited = replace(unlimited, max_per_subject=3, max_bytes=1000, max_message_bytes=50)
    await ensure_stream(bus, unlimited)
    for _ in range(10):
        await bus.publish_acked("q.flood", bytes(200))

    info = await ensure_stream(bus, limited)

    assert (info.messages, limited.describes(info)) == (10, False)
    await purge(bus, "Q", "q.flood", 9)
    assert limited.describes(await ensure_stream(bus, limited))
    for _ in range(2):
        await bus.publish_acked("q.flood", b"")
    with pytest.raises(Refused, match="per subject"):
        await bus.publish_acked("q.flood", b"")
    await bus.publish_acked("q.other", b"")


async def test_records_that_dropped_their_oldest_keep_all_and_refuse_instead(bus):
    dropping = StreamSpec(name="R", subjects=("r.>",), latest_only=True, max_bytes=2000)
    await ensure_stream(bus, dropping)
    for number in range(20):
        await bus.publish_acked(f"r.{number}", bytes(200))
    held = (await ensure_stream(bus, dropping)).messages

    info = await ensure_stream(bus, replace(dropping, refuses_when_full=True, max_bytes=1000))

    assert info.messages == held
    with pytest.raises(Refused, match="maximum bytes"):
        await bus.publish_acked("r.new", bytes(200))


async def test_a_stream_grows_only_once_that_leaves_room_for_others(bus):
    small = StreamSpec(name="R", subjects=("r.>",), latest_only=True, max_bytes=1 << 20)
    large = replace(small, refuses_when_full=True, first_bytes=1 << 20, max_bytes=1 << 30)
    await ensure_stream(bus, small)
    await bus.publish_acked("r.kept", b"")
    await ensure_stream(bus, StreamSpec(name="O", subjects=("o",), max_bytes=(3 << 30) - SPARE_BYTES + 1))

    info = await ensure_stream(bus, large)

    assert (info.messages, info.config["max_bytes"], info.config["discard"]) == (1, 1 << 20, "new")
    await delete_stream(bus, "O")
    assert large.describes(await ensure_stream(bus, large))


async def test_records_open_on_a_small_nats_and_keep_their_limits_through_a_rollout(bus):
    async def limits():
        config = (await stream_info(bus, RECORDS_STREAM)).config
        return config["max_bytes"] >> 20, config["discard"]

    await ensure_stream(bus, StreamSpec(name="O", subjects=("o",), max_bytes=3500 << 20))
    records, ready = RecordStore(bus, ClaimerSettings.model_construct(), lambda: True), asyncio.Event()
    keeping = asyncio.create_task(records.keep(lambda: asyncio.sleep(0), ready.set))
    try:
        await eventually(ready.is_set)
        assert await limits() == (256, "new")
        small = await bus.jetstream_request(f"$JS.API.STREAM.INFO.{RECORDS_STREAM}")
        finding = judge_storage(await bus.jetstream_request("$JS.API.INFO"), [small], [], ["claimer"]).plain()
        assert (finding["verdict"], RECORDS_STREAM in finding["found"]) == ("warning", True)

        await delete_stream(bus, "O")
        await eventually_equal(limits, (1024, "new"))

        released = small["config"] | {"discard": "old"}
        await bus.jetstream_request(f"$JS.API.STREAM.UPDATE.{RECORDS_STREAM}", orjson.dumps(released))
        await eventually_equal(limits, (1024, "new"))
    finally:
        keeping.cancel()
        await asyncio.gather(keeping, return_exceptions=True)
