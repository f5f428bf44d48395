"""Limits that come to a stream which holds messages already, as in an upgrade."""

from dataclasses import replace

import pytest

from sandfleet.bus import Bus, Refused, StreamSpec
from sandfleet.bus.streams import ensure_stream, purge
from tests.support.nats_servers import NatsServer
from tests.support.waiting import eventually


@pytest.fixture
async def bus(tmp_path):
    with NatsServer(tmp_path, f'jetstream {{ store_dir: "{tmp_path}" }}') as server:
        await eventually(server.is_listening)
        connected = await Bus(f"nats://127.0.0.1:{server.port}").connect("test")
        yield connected
        await connected.close()


async def test_a_queue_keeps_all_that_it_holds_and_reaches_its_limits_as_it_drains(bus):
    unlimited = StreamSpec(name="Q", subjects=("q.>",), work_queue=True, refuses_when_full=True)
    limited = replace(unlimited, max_per_subject=3, max_bytes=1000, max_message_bytes=50)
    await ensure_stream(bus, unlimited)
    for _ in range(10):
        await bus.store("q.flood", bytes(200))

    info = await ensure_stream(bus, limited)

    assert (info.messages, limited.describes(info)) == (10, False)
    await purge(bus, "Q", "q.flood", 9)
    assert limited.describes(await ensure_stream(bus, limited))
    for _ in range(2):
        await bus.store("q.flood", b"")
    with pytest.raises(Refused, match="per subject"):
        await bus.store("q.flood", b"")
    await bus.store("q.other", b"")


async def test_records_that_dropped_their_oldest_keep_all_and_refuse_instead(bus):
    dropping = StreamSpec(name="R", subjects=("r.>",), latest_only=True, max_bytes=2000)
    await ensure_stream(bus, dropping)
    for number in range(20):
        await bus.store(f"r.{number}", bytes(200))
    held = (await ensure_stream(bus, dropping)).messages

    info = await ensure_stream(bus, replace(dropping, refuses_when_full=True, max_bytes=1000))

    assert info.messages == held
    with pytest.raises(Refused, match="maximum bytes"):
        await bus.store("r.new", bytes(200))
