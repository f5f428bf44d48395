"""Broken transfers, costly requests and repeated creates, through the whole stack."""

import asyncio
import os
import ssl
import subprocess
import tempfile
from pathlib import Path

import pytest

from sandfleet.client import SandfleetError
from sandfleet.kube.resource import PODS
from tests.support.agent_pools import agent_spec, claim
from tests.support.bad_input import DEEP_FOLDER, assert_takes_no_bad_input, make_deep
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import pod_template

JS_TIMEOUT_SECONDS = 60


@pytest.fixture
def world(e2b_world):
    return e2b_world


@pytest.fixture
async def sandbox(world):
    await world.apply_pool(0, **agent_spec())
    return await claim(world)


async def create_as_the_javascript_sdk_does(world, **fields):
    """It takes no notice of Should-Retry. Returns each attempt's status and body."""
    url, key, attempts = f"{os.environ['E2B_API_URL']}/v2/sandboxes", os.environ["E2B_API_KEY"], []
    for _ in range(4):
        async with world.http.post(
            url, json={"templateID": "base", **fields}, headers={"X-API-KEY": key}
        ) as answer:
            attempts.append((answer.status, await answer.json()))
        wait = int(answer.headers.get("Retry-After", 0))
        if answer.status not in ((429, 502, 503) if wait else (502, 503)) or wait >= JS_TIMEOUT_SECONDS:
            break
    return attempts


async def test_a_load_balancers_probe_gets_200(world):
    for url in (os.environ["E2B_API_URL"], world.stack.gateway_url()):
        for method in ("GET", "HEAD"):
            async with world.http.request(method, url) as answer:
                assert answer.status == 200
    async with world.http.get(
        world.stack.gateway_url(), headers={"Host": f"80-{'a' * 20}.example"}
    ) as answer:
        assert answer.status == 401


async def test_a_stranger_costs_no_server_much(world):
    stack = world.stack
    await assert_takes_no_bad_input(os.environ["E2B_API_URL"], stack.pid("e2b-api"))
    await assert_takes_no_bad_input(stack.gateway_url(), stack.pid("gateway"))
    await assert_takes_no_bad_input(stack.health_url("claimer"), stack.pid("claimer"))
    tls = ssl.create_default_context(cafile=stack.search_certificate)
    await assert_takes_no_bad_input(stack.search_url(), stack.pid("search"), tls)

    headers = {"X-API-KEY": os.environ["E2B_API_KEY"], "Content-Encoding": "gzip"}
    async with world.http.post(
        f"{os.environ['E2B_API_URL']}/sandboxes", data=b"x", headers=headers
    ) as answer:
        assert (answer.status, "Content-Encoding" in await answer.text()) == (415, True)


@pytest.mark.system
async def test_the_javascript_sdk_repeats_no_create_that_has_waited(world):
    await world.apply_pool(0, "base", **agent_spec(claimDefaults=None))
    await world.restart("e2b-api", create_seconds=1)

    [(status, body)] = await create_as_the_javascript_sdk_does(world)
    assert (status, "pool base is empty" in body["message"]) == (503, True)

    longer = {"e2b.agents.kruise.io/claim-timeout-seconds": "6"}  # Than any other call may take here.
    [(status, body)] = await create_as_the_javascript_sdk_does(world, metadata=longer)
    assert (status, "pool base is empty" in body["message"]) == (503, True)

    await world.stop("claimer")
    [(status, body)] = await create_as_the_javascript_sdk_does(world)
    assert (status, "claimer" in body["message"]) == (504, True)


@pytest.mark.system
async def test_a_create_that_a_shutdown_cuts_off_leaves_no_claim_beside_its_repeat(world):
    await world.apply_pool(0, "base", **agent_spec(claimDefaults=None))
    creating = asyncio.create_task(create_as_the_javascript_sdk_does(world))
    await world.wait_until_waiting(1, "base")

    await world.stop("e2b-api")

    await asyncio.gather(creating, return_exceptions=True)
    [pool] = await world.client.pools(world.namespace)
    assert pool.waiting == 0


async def test_a_transfer_that_breaks_leaves_the_old_file_at_either_end(world, sandbox):
    async def breaking():
        yield bytes(500_000)
        await eventually(lambda: succeeds("find . -size +100k | grep ."))
        raise OSError("the source cannot be read")

    async def succeeds(command):
        return (await sandbox.run(command)).exit_code == 0

    await sandbox.files.write("folder/file", "old")
    with pytest.raises(SandfleetError, match="lost touch"):
        await sandbox.agent.fetch("POST", "files", params={"path": "folder/file"}, data=breaking())
    await eventually(lambda: succeeds('test "$(ls -A folder)$(cat folder/file)" = fileold'))

    await sandbox.run("truncate -s 10G large")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (here := Path(folder, "file")).write_text("old")
        download = asyncio.create_task(sandbox.files.download("large", here))
        await eventually(lambda: any(path.stat().st_size > 3 for path in here.parent.iterdir()))
        download.cancel()
        await asyncio.wait([download])
        assert [path.read_bytes()[:10] for path in here.parent.iterdir()] == [b"old"]


@pytest.mark.system
async def test_deep_folders_are_refused_by_cp_and_do_not_stop_the_node(world, sandbox, tmp_path):
    make_deep(tmp_path / "deep", 101)
    refusal = await world.run("sandfleet", "cp", str(tmp_path / "deep"), f"{sandbox.id}:", expect=1)
    assert "over 100 folders deep" in refusal and not await sandbox.files.exists("deep")

    node, [pod] = world.stack.pid("hub-node"), await world.objects(PODS)
    files = world.stack.directory / "clusters/hub/pods" / pod["metadata"]["uid"]
    assert (await sandbox.run(["python3", "-c", DEEP_FOLDER])).exit_code == 0
    try:
        await sandbox.release()
        await eventually(lambda: not files.exists())
    finally:
        subprocess.run(["rm", "-rf", files], check=True)

    odd = pod_template(command=["true"], workingDir="/d" * 1500)
    await world.apply(PODS, "Pod", "odd", **odd)

    async def has_been_tried():
        return "containerStatuses" in (await world.pod("odd"))["status"]

    await eventually_equal(has_been_tried, True)
    assert (await (await claim(world)).run("true")).exit_code == 0
    assert world.stack.pid("hub-node") == node
