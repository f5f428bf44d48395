"""G7, G8, G10 and G11, with real traffic."""

import asyncio
import base64
import contextlib
import json
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from sandfleet.bus import NoResponders
from tests.support.backends import uses_containers
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import SECRETS, SERVING


@pytest.fixture
def world(live_world):
    return live_world


@pytest.fixture
async def sandbox(world):
    await world.full_pool(1, template=SERVING)
    sandbox = await world.client.claim("pool", namespace=world.namespace, id="job")
    await world.wait_until_full(1)
    return sandbox


@contextlib.asynccontextmanager
async def unbroken_traffic(world, sandbox):
    answers, done = [], False

    async def fetch_until_done():
        while not done:
            answers.append(await world.fetch(sandbox))
            await asyncio.sleep(0.02)

    fetching = asyncio.create_task(fetch_until_done())
    try:
        yield
    finally:
        done = True
        await fetching
    assert set(answers) == {(200, sandbox.ip)}


async def assert_unchanged_and_working(world, sandbox, members):
    repeated = await world.client.claim("pool", namespace=world.namespace, id="job")
    assert (repeated.id, repeated.token, repeated.url) == (sandbox.id, sandbox.token, sandbox.url)
    assert await world.fetch(sandbox) == (200, sandbox.ip)
    assert await world.warm_names() == members
    async with world.client.claim("pool", namespace=world.namespace) as new:
        assert await world.fetch(new) == (200, new.ip)
    await world.wait_until_full(1)
    assert await world.locks() == {sandbox.name: "job"}


@pytest.mark.system
async def test_g7_nats_restarted_with_an_empty_disk(world, sandbox):
    members = await world.warm_names()
    await world.apply_pool(0, "empty", template=SERVING)
    waiting = asyncio.create_task(world.client.claim("empty", namespace=world.namespace))
    await world.wait_until_waiting(1, "empty")

    async with unbroken_traffic(world, sandbox):
        await world.wipe_nats()
        await world.wait_until_healthy()
        await world.scale(1, "empty")
        async with await waiting as late:
            assert await world.fetch(late) == (200, late.ip)

    await world.restart("gateway")
    await assert_unchanged_and_working(world, sandbox, members)

    async def claims_told():  # Events wait in an outbox until the watcher has made their stream again.
        with contextlib.suppress(NoResponders):
            return await world.events("claimed")

    await eventually(claims_told)


@pytest.mark.system
async def test_g7_every_service_killed_and_started_in_the_worst_order(world, sandbox):
    members = await world.warm_names()
    for service in world.stack.services:
        await world.kill(service)
    await world.wipe_nats()

    waits_for = await asyncio.gather(*(world.start(service) for service in ("gateway", "claimer")))
    assert "SANDFLEET_ROUTES" in str(waits_for[0])
    assert "no watcher is active" in str(waits_for[1])
    await asyncio.gather(*(world.start(service) for service in world.stack.services))

    await world.wait_until_healthy()
    await assert_unchanged_and_working(world, sandbox, members)


@pytest.mark.system
async def test_g10_while_the_hub_is_down_sandboxes_stay_reachable_and_claims_wait(world, sandbox):
    async with unbroken_traffic(world, sandbox):
        await world.kill("hub-apiserver")
        waiting = asyncio.create_task(
            world.client.claim("pool", namespace=world.namespace, timeout_seconds=200)
        )
        await eventually_equal(lambda: world.metric("route-keeper", "sandfleet_leader"), 0)
    await world.restart("gateway")
    assert await world.fetch(sandbox) == (200, sandbox.ip)
    assert (await world.client.get(sandbox.id)).state == "running"
    assert not waiting.done()

    await world.start("hub-apiserver")

    late = await waiting
    assert await world.fetch(late) == (200, late.ip)
    await world.wait_until_full(1)


@pytest.mark.system
async def test_g11_a_key_rotation_breaks_no_claimed_sandbox(world, sandbox):
    members = await world.warm_names()
    keys = f"k2:{'n' * 32},{world.stack.service_env('claimer')['SANDFLEET_SIGNING_KEYS']}"

    await asyncio.gather(*(world.restart(service, signing_keys=keys) for service in ("gateway", "claimer")))

    await assert_unchanged_and_working(world, sandbox, members)


async def test_g8_tokens_and_credentials_are_only_where_they_belong(world):
    everything = []

    async def record(message):
        everything.append((message.subject, message.data))

    await world.nats.subscribe(">", cb=record)
    secret = "hunter2-hunter2"
    await world.apply(SECRETS, "Secret", "secret", stringData={"key": secret})
    container = SERVING["spec"]["containers"][0] | {"envFrom": [{"secretRef": {"name": "secret"}}]}
    await world.full_pool(1, template={"spec": {"containers": [container]}})
    sandbox = await world.client.claim("pool", namespace=world.namespace)
    await world.fetch(sandbox)
    in_kubernetes = json.dumps(await world.sandbox(sandbox.name))
    await world.client.list()
    await sandbox.release()
    await eventually(lambda: world.events("released"))

    mac = sandbox.token.rpartition(".")[2]
    carriers = {subject.rpartition(".")[0] for subject, body in everything if mac.encode() in body}
    assert {subject for subject in carriers if not subject.startswith("_INBOX.")} == {
        f"sandfleet.claims.result.{world.owner}"
    }
    claimer = world.stack.service_env("claimer")
    cluster_token = yaml.safe_load(Path(claimer["SANDFLEET_KUBECONFIG"]).read_text())["users"][0]["user"][
        "token"
    ]
    nats_passwords = [] if uses_containers() else [urlsplit(claimer["SANDFLEET_NATS_URL"]).password]
    credentials = [
        secret,
        base64.b64encode(secret.encode()).decode(),
        cluster_token,
        *nats_passwords,
        claimer["SANDFLEET_SIGNING_KEYS"][3:],
    ]
    logs = "".join(world.stack.log_path(service).read_text() for service in world.stack.services)
    on_nats = b"".join(body for _, body in everything).decode(errors="replace")
    for text in credentials:
        assert text not in on_nats
    for text in [mac, *credentials]:
        assert text not in logs + in_kubernetes + repr(sandbox)
    assert not any("KUBECONFIG" in name for name in world.stack.service_env("gateway"))
