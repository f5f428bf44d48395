"""Many claims as one."""

import asyncio
import json
import os
import pty
import signal
import sys

import pytest

from sandfleet.client import Client, SandfleetError
from sandfleet.messages.verbs import subject_of
from tests.support.waiting import eventually, eventually_equal, until_nats_has_read
from tests.support.world import BAD_IMAGE, code


async def test_results_come_as_they_arrive_and_one_call_releases_and_cancels_the_rest(world):
    await world.start("claimer-2")
    await world.full_pool(5)
    await world.stop("pool-scaler")
    outside = await world.client.claim("pool", namespace=world.namespace)
    batch = world.client.claim_batch("pool", 12, namespace=world.namespace)

    early = [await anext(batch) for _ in range(4)]
    listed = await world.client.list(batch=batch.name)
    reply = await world.ask("release", {"batch": batch.name})

    assert {result.sandbox.id for result in early} == {s.id for s in listed} == set(reply["released"])
    late = [result async for result in batch]
    assert [result.error.code for result in late] == ["cancelled"] * 8
    assert {result.claim for result in early + late} == {f"{batch.name}-{n}" for n in range(12)}
    assert await world.locks() == {outside.name: outside.claim}
    assert (await world.claim("later", batch=batch.name, createOnNoStock=True))["status"] == "claimed"


@pytest.mark.system
async def test_a_release_that_is_so_slow_that_it_is_sent_again_names_all_that_it_released(world):
    await world.full_pool(3)
    proxy = await world.start_behind_proxy("claimer")
    held = [(await world.claim(f"job-{n}", batch="run"))["sandbox"]["id"] for n in range(3)]
    sent = await world.nats.subscribe(subject_of("release", world.owner))
    await until_nats_has_read(world.nats)

    proxy.replies_flow.clear()
    releasing = asyncio.create_task(world.client.release(batch="run"))
    await eventually(lambda: sent.pending_msgs > 1)
    proxy.replies_flow.set()

    assert sorted((await releasing).released) == sorted(held)


@pytest.mark.system
async def test_a_batch_that_is_released_while_its_claims_lock_leaves_no_sandbox(world):
    await world.full_pool(10)
    proxy = await world.start_behind_proxy("claimer")
    proxy.requests_flow.clear()
    claims = [asyncio.create_task(world.claim(f"job-{n}", batch="run")) for n in range(10)]
    for number in range(10):
        await world.wait_for_step(f"job-{number}", "locking")

    assert (await world.client.release(batch="run")).released == []
    proxy.requests_flow.set()

    assert {code(result) for result in await asyncio.gather(*claims)} == {"cancelled"}
    await eventually_equal(world.locks, {})


@pytest.mark.system
async def test_a_batch_with_a_bad_image_spends_two_sandboxes_in_all(world):
    await world.full_pool(6, allowedImages=[BAD_IMAGE])
    await world.stop("pool-scaler")

    async with world.client.claim_batch("pool", 6, namespace=world.namespace, image=BAD_IMAGE) as batch:
        assert [result.error.code async for result in batch] == ["setup_failed"] * 6

    assert len(await world.warm_sandboxes()) == 4
    for count, options in ((0, {}), (2, {"id": "a"}), (2, {"batch": "x" * 58})):
        with pytest.raises(SandfleetError, match=r"invalid: (count|id|batch): "):
            world.client.claim_batch("pool", count, **options)


async def test_the_sync_client_has_batches_and_every_other_verb(world):
    await world.full_pool(3, allowedImages=["example:2"])

    def use():
        with (
            Client(world.stack.nats_url, owner=world.owner) as client,
            client.claim_batch("pool", 3, namespace=world.namespace, lifetime_seconds=100) as batch,
        ):
            first, *others = [result.sandbox for result in batch]
            sandbox = client.get(claim=first.claim)
            states = []
            for change in (
                lambda: sandbox.pause(accept_data_loss=True),
                sandbox.resume,
                lambda: sandbox.update(image="example:2"),
            ):
                change()
                states.append(sandbox.state)
            sandbox.extend(900)
            assert (states, sandbox.image) == (["paused", "running", "running"], "example:2")
            assert (sandbox.expires_at - sandbox.claimed_at).total_seconds() >= 900
            assert {found.id for found in client.scan()} == {first.id, *(other.id for other in others)}
            assert client.explain(sandbox.claim).status == "claimed"
            assert client.admin.release(others[0].id).released == [others[0].id]
            assert len(client.admin.list(owner=world.owner, batch=batch.name)) == 2

    await asyncio.to_thread(use)

    assert await world.locks() == {}


@pytest.mark.system
async def test_claim_count_is_safe_to_repeat_reports_failures_and_is_released_by_name(world):
    await world.full_pool(30)
    claim = ("sandfleet", "claim", "pool", "-n", world.namespace, "--batch", "run")

    results = [
        json.loads(line) for line in (await world.run(*claim, "--count", "30", "-o", "json")).splitlines()
    ]
    await world.apply_owner(maxSandboxes=30)
    again = await world.run(*claim, "--count", "32", expect=1)

    assert await world.locks() == {result["sandbox"]["name"]: result["id"] for result in results}
    assert all(f"{result['id']}  claimed  {result['sandbox']['id']}" in again for result in results)
    assert "Claimed 30 of 32 as batch run" in again
    assert "2 x quota_exceeded" in again
    assert len((await world.run("sandfleet", "release", "--batch", "run")).splitlines()) == 30
    assert await world.locks() == {}
    spent = world.client.claim_batch("pool", 3, namespace=world.namespace, batch="run")
    assert [result.error.code async for result in spent] == ["wrong_state"] * 3


@pytest.mark.system
async def test_neither_a_closed_pipe_nor_an_interrupted_top_up_releases_a_batch(world):
    await world.full_pool(3)
    await world.stop("pool-scaler")
    claim = ("claim", "pool", "-n", world.namespace, "--batch", "kept", "--count")
    await world.run("sh", "-c", '"$@" 3 | true', "sh", sys.executable, "-m", "sandfleet.cli", *claim)
    held = await world.locks()
    top_up = await world.spawn("sandfleet", *claim, "5")
    await world.wait_until_waiting(2)

    top_up.send_signal(signal.SIGTERM)

    assert await top_up.wait() == 130
    await world.wait_until_waiting(0)
    assert (len(held), await world.locks()) == (3, held)


@pytest.mark.system
async def test_on_a_terminal_a_bar_shows_progress_and_an_interrupt_releases_the_batch(world):
    await world.full_pool(3)
    await world.stop("pool-scaler")
    ours, theirs = pty.openpty()
    command = (sys.executable, "-m", "sandfleet.cli", "claim", "pool", "-n", world.namespace, "--count", "5")
    environment = world.command_env() | {"TERM": "xterm", "NO_COLOR": "1"}
    process = await asyncio.create_subprocess_exec(*command, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)

    shown = b""
    while b"3/5" not in shown:
        shown += await asyncio.to_thread(os.read, ours, 65536)
    process.send_signal(signal.SIGTERM)

    assert await process.wait() == 130
    os.close(ours)
    assert await world.locks() == {}
    await world.wait_until_waiting(0)
