"""Feeds and work queues on three real NATS servers."""

import asyncio
import contextlib
import json
import secrets

import pytest

from sandfleet.bus import Bus, BusError, StreamReader, StreamSpec, WorkQueue
from sandfleet.bus.streams import ensure_stream
from sandfleet.kube import Key
from sandfleet.runtime.controller import retries
from tests.support.nats_cluster import SERVERS, NatsCluster
from tests.support.waiting import eventually, eventually_equal

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A server that was away catches up one message at a time."""
    running = NatsCluster(tmp_path_factory.mktemp("nats"), jetstream="max_outstanding_catchup: 1")
    try:
        asyncio.run(running.start())
        yield running
    finally:
        running.kill()


@pytest.fixture
async def buses(cluster):
    connected = [await Bus(url).connect("test") for url in cluster.url.split(",")]
    yield connected
    for bus in connected:
        await bus.close()


def new_spec(**options):
    name = f"TEST_{secrets.token_hex(3)}"
    return StreamSpec(name=name, subjects=(f"{name}.>",), replicas=SERVERS, **options)


async def test_replicas_that_start_together_share_one_consumer_of_a_work_queue(buses):
    for _ in range(5):
        spec = new_spec(work_queue=True)
        await ensure_stream(buses[0], spec)
        queues = [WorkQueue(bus, spec, 30) for bus in buses]

        await asyncio.gather(*(queue.open() for queue in queues))

        assert (
            len((await buses[0].jetstream_request(f"$JS.API.CONSUMER.NAMES.{spec.name}"))["consumers"]) == 1
        )


@pytest.fixture
async def retrying(buses, monkeypatch):
    """A service's retries, and the keys that they bring up."""
    monkeypatch.setattr(retries, "delay_after", lambda attempts: 0)
    name, due = new_spec().name, asyncio.Queue()
    waiting = retries.Retries(buses[0], name, name, SERVERS, asyncio.get_running_loop())

    async def is_open():
        with contextlib.suppress(BusError):
            answer = await buses[0].request(f"$JS.API.CONSUMER.LIST.{name}", timeout=1)
            return any(consumer["num_waiting"] for consumer in json.loads(answer).get("consumers") or ())

    with waiting.delivering("pod", retries.Receiver(due.put_nowait)):
        await eventually(is_open)
        yield waiting, due


async def test_each_failure_of_a_key_is_counted_once(retrying):
    (waiting, due), key = retrying, Key("hub", "default", "failing")
    for attempts in range(1, 100):
        assert await waiting.failed("pod", key, "broken") == attempts
        assert await asyncio.wait_for(due.get(), 20) == key

    await waiting.passed("pod", key)
    await eventually_equal(waiting.backlog, (0, []))


async def test_a_retry_for_a_reconciler_that_does_not_run_is_dropped(retrying):
    (waiting, due), key = retrying, Key("hub", "default", "web")
    await waiting.failed("", key._replace(name="pod/web"), "as the first release stored it")
    await waiting.failed("secret", key, "another reconciler's")
    assert await waiting.failed("pod", key, "broken") == 1
    assert await asyncio.wait_for(due.get(), 20) == key

    await waiting.passed("pod", key)
    await eventually_equal(waiting.backlog, (0, []))
    assert due.empty()


async def test_a_key_that_fails_just_after_it_passed_is_retried_and_counted_anew(retrying):
    (waiting, due), key = retrying, Key("hub", "default", "flapping")
    for _ in range(100):
        assert await waiting.failed("pod", key, "broken") == 1
        assert await asyncio.wait_for(due.get(), 20) == key
        await waiting.passed("pod", key)


async def test_g6_a_feed_is_not_caught_up_by_a_replica_that_is_behind(cluster, buses):
    spec = new_spec(latest_only=True)
    await ensure_stream(buses[0], spec)
    leader = (await buses[0].jetstream_request(f"$JS.API.STREAM.INFO.{spec.name}"))["cluster"]["leader"]
    leading = int(leader.removeprefix("n")) - 1
    bus, behind = buses[leading], list(cluster.servers.values())[leading - 1]
    behind.kill()
    for start in range(0, 20_000, 500):
        await bus.publish_all_acked(
            [(f"{spec.name}.other.{n}", b"x" * 1000, 0) for n in range(start, start + 500)]
        )
    wanted = await bus.publish_acked(f"{spec.name}.wanted.object", b"{}")
    behind.start()
    found = []

    async def replay():
        received = []
        with contextlib.suppress(BusError):
            async with StreamReader(bus, spec.name, f"{spec.name}.wanted.>", received.append) as feed:
                await feed.catch_up()
                found.append((len(received), await feed.reach(wanted, 0)))

    async def has_caught_up():
        await asyncio.gather(*(replay() for _ in range(6)))
        replicas = (await bus.jetstream_request(f"$JS.API.STREAM.INFO.{spec.name}"))["cluster"]["replicas"]
        return all(replica["current"] for replica in replicas) and len(found) > 30

    await eventually(has_caught_up, 90)
    assert set(found) == {(1, True)}
