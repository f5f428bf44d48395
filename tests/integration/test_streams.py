"""Making streams, and losing them, on a server of the test's own."""

import asyncio
import json
import shutil
from dataclasses import replace

import pytest

from sandfleet.bus import Bus, BusError, NoResponders, StreamReader, StreamSpec, stream_reader, streams
from sandfleet.bus.streams import create_if_missing, delete_stream, ensure_stream, stream_info
from tests.support.nats_servers import NatsServer
from tests.support.waiting import eventually, eventually_equal

SPEC = StreamSpec(name="TEST", subjects=("test.>",), latest_only=True)


@pytest.fixture
async def server(tmp_path):
    with NatsServer(tmp_path, f'jetstream {{ store_dir: "{tmp_path}" }}') as running:
        await eventually(running.is_listening)
        yield running


@pytest.fixture
async def buses(server):
    """A stream's owner, and an administrator."""
    connected = [await Bus(f"nats://127.0.0.1:{server.port}").connect("test") for _ in range(2)]
    yield connected
    for bus in connected:
        await bus.close()


def folder_of(server, spec):
    return server.directory / "jetstream/$G/streams" / spec.name


async def until_missing(bus, spec):
    """Without a pause, to notice while the deletion is still going on."""
    with pytest.raises(NoResponders):
        while True:
            await stream_info(bus, spec.name)


@pytest.mark.parametrize("make", [ensure_stream, create_if_missing])
@pytest.mark.system
async def test_a_stream_that_is_made_again_does_not_lose_its_files_to_the_deletion(server, buses, make):
    owner, administrator = buses
    specs = [StreamSpec(name=f"TEST_{number}", subjects=(f"test.{number}",)) for number in range(5)]

    async def make_again(spec, noticed):
        await until_missing(owner, spec)
        noticed.set()
        await make(owner, spec)

    async with asyncio.TaskGroup() as tasks:
        for spec in specs:
            await make(administrator, spec)
            await stream_info(owner, spec.name)  # As a standby would, which has only read it.
            consumer = {"stream_name": spec.name, "config": {"mem_storage": True}}
            for _ in range(400):  # Each makes the deletion longer.
                await owner.jetstream_request(
                    f"$JS.API.CONSUMER.CREATE.{spec.name}", json.dumps(consumer).encode()
                )
            tasks.create_task(make_again(spec, noticed := asyncio.Event()))
            await delete_stream(administrator, spec.name)
            await noticed.wait()

    assert [spec.name for spec in specs if not (folder_of(server, spec) / "meta.inf").exists()] == []


async def test_a_stream_is_made_at_once_when_no_deletion_can_be_under_way(server, buses, monkeypatch):
    monkeypatch.setattr(streams, "DELETION_SECONDS", 3600)
    owner, _ = buses
    first = await ensure_stream(owner, SPEC)

    await delete_stream(owner, SPEC.name)
    after_its_own_deletion = await ensure_stream(owner, SPEC)

    interrupted = owner.interrupted
    server.kill()
    await interrupted
    shutil.rmtree(server.directory / "jetstream")
    server.start()
    await eventually(lambda: owner.connected)
    after_a_loss = await ensure_stream(owner, SPEC)

    assert len({first.created, after_its_own_deletion.created, after_a_loss.created}) == 3


async def test_a_stream_is_updated_only_when_its_configuration_differs(buses):
    owner, _ = buses
    await ensure_stream(owner, SPEC)
    await owner.publish_acked("test.kept", b"{}")
    bounded, sizes = replace(SPEC, max_bytes=1 << 20, max_age_seconds=600), []

    async def note(request):
        sizes.append(json.loads(request.data)["max_bytes"])

    async with owner.subscription(f"$JS.API.STREAM.UPDATE.{SPEC.name}", note):
        for spec in (SPEC, bounded, bounded, SPEC):
            info = await ensure_stream(owner, spec)
            assert (info.config["max_bytes"], info.messages) == (spec.max_bytes, 1)
        await eventually_equal(lambda: sizes, [1 << 20, -1])


@pytest.mark.parametrize("limit", ["max_msgs", "max_msg_size", "max_bytes"])
async def test_a_limit_that_was_set_by_hand_is_taken_back(buses, limit):
    owner, administrator = buses
    limited = (await ensure_stream(owner, SPEC)).config | {limit: 5000}
    await administrator.jetstream_request(f"$JS.API.STREAM.UPDATE.{SPEC.name}", json.dumps(limited).encode())

    assert (await ensure_stream(owner, SPEC)).config[limit] == -1


async def test_a_stream_without_its_files_is_named_and_mended_by_deleting_it(server, buses, monkeypatch):
    monkeypatch.setattr(stream_reader, "STALL_SECONDS", 1)
    owner, administrator = buses
    await ensure_stream(owner, SPEC)
    await owner.publish_acked("test.lost", b"{}")
    shutil.rmtree(folder_of(server, SPEC))

    async def read():
        received = []
        try:
            async with StreamReader(owner, SPEC.name, "test.>", received.append) as reading:
                await reading.catch_up()
        except BusError as error:
            return str(error)
        return [delivery.subject for delivery in received]

    # NATS may still have the message in memory.
    assert await read() in ("NATS holds messages of TEST that it does not deliver", ["test.lost"])

    await delete_stream(administrator, SPEC.name)
    await ensure_stream(owner, SPEC)
    await owner.publish_acked("test.new", b"{}")
    assert await read() == ["test.new"]


async def test_a_reader_that_takes_its_time_is_not_stalled(buses, monkeypatch):
    monkeypatch.setattr(stream_reader, "STALL_SECONDS", 0)
    owner, _ = buses
    await ensure_stream(owner, SPEC)
    await owner.publish_acked("test.waiting", b"{}")
    received, may_read = [], asyncio.Event()

    async with StreamReader(owner, SPEC.name, "test.>", received.append, room=may_read.wait) as reading:
        assert [await reading.is_caught_up() for _ in range(3)] == [False] * 3
        may_read.set()
        await reading.catch_up()

    assert len(received) == 1
