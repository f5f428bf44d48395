"""The Python clients."""

import asyncio
import signal
import socket
import sys

import pytest

from sandfleet.bus.streams import stream_info
from sandfleet.client import AsyncClient, Client, SandfleetError
from tests.support.waiting import eventually, eventually_equal

WAITING_PROGRAM = """
import signal, sys
from sandfleet.client import Client
signal.signal(signal.SIGINT, signal.default_int_handler)  # A test run in the background inherits "ignore".
with Client() as client, client.claim("pool", namespace=sys.argv[1], id="job"):
    pass
"""
UNTIDY_PROGRAM = """
import asyncio, multiprocessing, sys
from sandfleet.client import AsyncClient, Client

def environment():
    with client, client.claim("pool", namespace=sys.argv[1]) as sandbox:
        yield sandbox

def count(_):
    return len(client.list())

client = Client()
never_finished = environment()
next(never_finished)
with multiprocessing.get_context("fork").Pool(2) as workers:
    assert workers.map(count, range(4)) == [1] * 4
reused = AsyncClient()
assert [len(asyncio.run(reused.list())) for _ in range(2)] == [1, 1]
for _ in range(5):
    assert len(Client().list()) == count(None) == 1
"""


async def test_the_async_client_releases_on_exit_even_after_an_error(world):
    await world.full_pool(2)

    with pytest.raises(ZeroDivisionError):
        async with world.client.claim("pool", namespace=world.namespace, labels={"a": "b"}) as sandbox:
            assert [found.id for found in await world.client.list("a=b")] == [sandbox.id]
            assert sandbox.metrics.lock_type == "update"
            raise ZeroDivisionError
    kept = await world.client.claim("pool", namespace=world.namespace)

    assert await world.locks() == {kept.name: kept.claim}
    await sandbox.release()


async def test_the_sync_client_does_the_same_from_any_thread(world):
    await world.full_pool(4)

    def use(client):
        with client.claim("pool", namespace=world.namespace) as sandbox:
            assert client.get(claim=sandbox.claim).token == sandbox.token
            assert sandbox.id in {found.id for found in client.list()}
        return client.get(sandbox.id).reason

    with Client(world.stack.nats_url, owner=world.owner) as client:
        assert await asyncio.gather(*(asyncio.to_thread(use, client) for _ in range(4))) == ["released"] * 4
        with pytest.raises(SandfleetError) as failure:
            await asyncio.to_thread(client.claim, "nope", namespace=world.namespace)

    assert (failure.value.code, failure.value.retryable) == ("unknown_pool", False)
    assert await world.locks() == {}


@pytest.mark.system
async def test_a_cancelled_wait_cancels_the_claim_at_whatever_moment(world):
    await world.full_pool(30)

    for number in range(30):
        claim = asyncio.create_task(world.client.claim("pool", namespace=world.namespace))
        await asyncio.wait([claim], timeout=number * 0.0005)
        if claim.cancel():
            with pytest.raises(asyncio.CancelledError):
                await claim
        else:
            await claim.result().release()

    await eventually_equal(lambda: world.metric("claimer", "sandfleet_queued"), 0)
    await eventually_equal(world.locks, {})


async def test_ctrl_c_in_the_sync_client_cancels_the_claim(world):
    await world.full_pool(0)
    program = await world.spawn(sys.executable, "-c", WAITING_PROGRAM, world.namespace)
    await world.wait_until_waiting(1)

    program.send_signal(signal.SIGINT)

    assert (await program.communicate())[1].endswith(b"KeyboardInterrupt\n")
    assert (await world.claim("job"))["error"]["code"] == "cancelled"


async def test_a_waiting_client_does_not_take_anothers_conflict_for_its_own(world):
    await world.full_pool(0)
    waiting = asyncio.create_task(world.client.claim("pool", namespace=world.namespace, id="job"))
    await eventually(lambda: world.events("claim_waiting"))

    with pytest.raises(SandfleetError, match="conflict"):
        await world.client.claim("pool", namespace=world.namespace, id="job", lifetime_seconds=5)
    await world.scale(1)

    assert (await waiting).state == "running"


async def test_failures_before_any_request_are_clear_and_keep_the_password(world):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        client = AsyncClient(f"nats://user:hunter2@127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(
            SandfleetError, match=r"unavailable: cannot reach NATS at nats://127\.0\.0\.1:"
        ) as failure:
            await client.list()
    assert "hunter2" not in str(failure.value)
    with pytest.raises(SandfleetError, match=r"timeout: unknown option.* timeout_seconds"):
        await world.client.claim("pool", timeout=5)
    with pytest.raises(SandfleetError, match="invalid: owner"):
        AsyncClient(owner="a.>")


async def test_clients_survive_a_fork_and_a_second_loop_and_release_at_exit(world):
    await world.full_pool(1)
    await world.run(sys.executable, "-c", UNTIDY_PROGRAM, world.namespace)
    await eventually(lambda: world.events("released"))
    assert await world.locks() == {}


async def test_a_wait_that_is_cancelled_while_no_claimer_runs_keeps_no_sandbox(world):
    async def queued():
        return (await stream_info(world.bus, "SANDFLEET_CLAIMS")).messages

    await eventually_equal(queued, 0)  # An earlier test's claims may still be ending.
    await world.full_pool(1)
    await world.stop("claimer")
    claim = asyncio.create_task(world.client.claim("pool", namespace=world.namespace))
    await eventually(queued)
    claim.cancel()
    await asyncio.wait([claim])
    await world.start("claimer")

    await eventually_equal(queued, 0)
    await eventually_equal(world.locks, {})  # A lock that was in flight is removed a moment later.


async def test_a_wait_that_is_cancelled_during_a_reconnect_is_still_cancelled(world):
    await world.full_pool(0)
    claim = asyncio.create_task(world.client.claim("pool", namespace=world.namespace, id="job"))
    await world.wait_until_waiting(1)
    await world.stop("nats")

    claim.cancel()
    await world.start_nats()
    await asyncio.wait([claim])

    await world.wait_until_healthy()
    assert (await world.claim("job"))["error"]["code"] == "cancelled"
