"""The E2B API's keys, repeated and dropped creates, and bad requests."""

import asyncio
import json
import os

import pytest
from e2b import AsyncSandbox, SandboxException, ServiceBusyException

from sandfleet.kube.resource import PODS, SECRETS, VOLUME_CLAIMS
from sandfleet.resources.names import SANDBOXES, SYSTEM_NAMESPACE
from tests.support.agent_pools import agent_spec, claim, container_of
from tests.support.waiting import eventually, eventually_equal

DECODED = "go-template={{range .items}}{{.metadata}}{{range .data}}{{base64decode .}}{{end}}{{end}}"
FLOODING_AGENT = """
import os
from aiohttp import web
from sandfleet.envd.identity import Identity
from sandfleet.envd.listener import listener_from_node

async def answer(request):
    headers = Identity(os.environ["SANDFLEET_AGENT_POD_UID"], "boot", True).headers()
    if request.path == "/health":
        return web.Response(status=204, headers=headers)
    body = [0] * 500_000 if request.path == "/metrics" else []
    return web.json_response(body, status=int(request.query.get("start", 200)), headers=headers)

app = web.Application()
app.router.add_route("*", "/{path}", answer)
web.run_app(app, host=os.environ["POD_IP"], port=49983, sock=listener_from_node())
"""


@pytest.fixture
async def world(e2b_world):
    await e2b_world.apply_pool(0, "base", **agent_spec(claimDefaults=None))
    return e2b_world


async def ask(world, method, path, key=None, **options):
    headers = {"X-API-KEY": os.environ["E2B_API_KEY"] if key is None else key}
    async with world.http.request(
        method, os.environ["E2B_API_URL"] + path, headers=headers, **options
    ) as answer:
        return answer.status, await answer.json()


@pytest.mark.system
async def test_a_dropped_create_cancels_its_claim_and_its_key_then_gets_one_sandbox(world):
    for options in ({}, {"idempotency_key": "once"}):
        creating = asyncio.create_task(AsyncSandbox.create(**options))
        await world.wait_until_waiting(1, "base")
        creating.cancel()
        await world.wait_until_waiting(0, "base")

    await world.scale(2, "base")
    copies = await asyncio.gather(*(AsyncSandbox.create(idempotency_key="once") for _ in range(3)))
    copies.append(await AsyncSandbox.create(idempotency_key="once"))

    assert len({sandbox.sandbox_id for sandbox in copies}) == len(await world.locks()) == 1
    with pytest.raises(SandboxException, match=r"409.*with another body"):
        await AsyncSandbox.create(idempotency_key="once", envs={"A": "b"})
    await copies[0].kill()
    with pytest.raises(SandboxException, match=r"409.*has ended"):
        await AsyncSandbox.create(idempotency_key="once")


@pytest.mark.system
async def test_a_create_whose_replica_was_killed_keeps_no_sandbox_beside_its_repeat(world):
    cut_off = asyncio.create_task(ask(world, "POST", "/sandboxes", json={"templateID": "base"}))
    await world.wait_until_waiting(1, "base")
    await world.kill("e2b-api")
    await asyncio.gather(cut_off, return_exceptions=True)
    await world.start("e2b-api")
    repeat = asyncio.create_task(AsyncSandbox.create())
    await world.wait_until_waiting(2, "base")

    await world.scale(2, "base")

    sandbox = await repeat
    [failed] = await eventually(lambda: world.events("claim_failed"))
    assert failed["reason"] == "cancelled"

    async def held():
        return [each.id for each in await world.client.list()]

    await eventually_equal(held, [sandbox.sandbox_id])


@pytest.mark.system
async def test_a_create_gives_up_with_the_reason_and_is_not_retried(world):
    await world.restart("e2b-api", create_seconds=1)

    with pytest.raises(ServiceBusyException, match="no_stock: pool base is empty"):
        await AsyncSandbox.create()

    assert await world.metric("e2b-api", "sandfleet_e2b_requests_total", call="create") == 1


async def test_metrics_that_no_honest_agent_would_send_are_cut_off(world):
    spec = agent_spec()
    container_of(spec)["command"] = ["python3", "-c", FLOODING_AGENT]
    await world.apply_pool(0, "flooding", **spec)
    sandbox = await AsyncSandbox.create("flooding")

    for status in (200, 500):
        got, body = await ask(world, "GET", f"/sandboxes/{sandbox.sandbox_id}/metrics?start={status}")
        assert (got, body["message"]) == (400, "invalid: the answer is over 1 MiB")


async def test_a_list_keeps_its_order_over_several_of_the_claimers_pages(world):
    await world.apply_pool(0, agent={})
    options = {"create_on_no_stock": True, "skip_init_runtime": True, "annotations": {"a": "x" * 200_000}}
    held = await asyncio.gather(*(claim(world, **options) for _ in range(5)))

    paginator, ids = AsyncSandbox.list(limit=1, order="asc"), []
    while paginator.has_next:
        ids += [each.sandbox_id for each in await paginator.next_items()]

    assert ids == [each.id for each in sorted(held, key=lambda each: (each.claimed_at, each.id))]


async def test_a_key_is_stored_hashed_listed_and_revoked(world):
    name, keys = f"{world.owner}-ci", ("sandfleet", "keys")
    key = (await world.run(*keys, "create", name, "-n", world.namespace)).strip()

    assert await ask(world, "GET", "/sandboxes", key) == (200, [])
    sharing, again, shown = await asyncio.gather(
        world.run(*keys, "create", world.owner, "-n", world.namespace, expect=1),
        world.run(*keys, "create", name, expect=1),
        world.run(*keys, "list", "-o", "json"),
    )
    assert f"to share its sandboxes, give --owner {world.owner}" in sharing
    assert f"a key named {name} exists" in again
    [listed] = [each for each in json.loads(shown)["keys"] if each["name"] == name]
    assert (listed["owner"], listed["namespace"]) == (name, world.namespace)
    stored = await world.run("kubectl", "-n", SYSTEM_NAMESPACE, "get", str(SECRETS), "-o", DECODED)
    assert name in stored and key[4:] not in stored + shown

    as_service = ("kubectl", "--kubeconfig", world.stack.service_env("e2b-api")["SANDFLEET_KUBECONFIG"])
    other = ("get", "secret", "-n", SYSTEM_NAMESPACE, "sandfleet-nats-tenants")
    assert "Forbidden" in await world.run(*as_service, *other, expect=1)

    await world.run(*keys, "revoke", name, "--keep-tokens")

    async def status():
        return (await ask(world, "GET", "/sandboxes", key))[0]

    await eventually_equal(status, 401)


async def test_a_bad_request_gets_an_error_object_that_names_the_cause(world):
    base = {"templateID": "base"}
    for method, path, options, status, words in [
        ("GET", "/v2/sandboxes", {"key": ""}, 401, "X-API-KEY"),
        ("POST", "/v2/sandboxes", {"data": b"{"}, 400, "not JSON"),
        ("POST", "/v2/sandboxes", {"json": []}, 400, "body"),
        ("POST", "/v2/sandboxes", {"data": bytes(1_048_577)}, 413, "1 MiB"),
        ("POST", "/sandboxes", {"json": {}}, 400, "templateID"),
        ("POST", "/sandboxes", {"json": {"templateID": "a.>"}}, 404, "'a.>' does not exist"),
        ("POST", "/sandboxes", {"json": base | {"timeout": -1}}, 400, "timeout"),
        ("POST", "/sandboxes", {"json": base | {"envVars": {"A": "\ud800"}}}, 400, "surrogate"),
        ("POST", "/sandboxes", {"json": base | {"mcp": {}}}, 400, "does not support 'mcp'"),
        ("POST", "/sandboxes", {"json": base | {"gpus": 1}}, 400, "does not support 'gpus'"),
        ("GET", "/v2/sandboxes?limit=101", {}, 400, "limit"),
        ("GET", "/v2/sandboxes?nextToken=x", {}, 400, "nextToken"),
        ("GET", "/v2/sandboxes?state=gone", {}, 400, "state"),
        ("GET", "/v2/sandboxes?startedAfter=soon", {}, 400, "startedAfter"),
        ("GET", "/sandboxes/a.%3E", {}, 404, "was not found"),
        ("GET", "/sandboxes/metrics", {}, 400, "sandbox_ids: must be from 1 to 100"),
        ("GET", "/sandboxes/a/logs?level=info", {}, 400, "does not support the logs parameter 'level'"),
        ("GET", "/v2/sandboxes/a/logs", {}, 404, "was not found"),
        ("GET", "/teams/a/metrics/max", {}, 400, "does not support teams or team metrics"),
        ("GET", "/unstable/sandboxes/a/record", {}, 400, "does not support a sandbox's record"),
        ("GET", "/nodes", {}, 400, "does not support GET '/nodes'"),
    ]:
        got, body = await ask(world, method, path, **options)
        assert (got, body["code"], words in body["message"]) == (status, status, True), (path, body)

    await world.scale(1, "base")
    odd = {"\ud800": "\\ud800\udfff"}
    _, made = await ask(world, "POST", "/sandboxes", json=base | {"metadata": odd})
    assert (await ask(world, "GET", f"/sandboxes/{made['sandboxID']}"))[1]["metadata"] == odd


async def test_a_pause_keeps_a_sandbox_no_longer_than_its_owner_may(world):
    await world.apply_owner(maxLifetimeSeconds=1000)
    await world.scale(1, "base")
    sandbox = await AsyncSandbox.create()

    await sandbox.pause()

    info = await sandbox.get_info()
    assert 999 <= (info.end_at - info.started_at).total_seconds() <= 1000
    with pytest.raises(SandboxException, match=r"403.*for 1000 s from its claim"):
        await sandbox.connect(timeout=2000)


async def test_kill_removes_a_sandbox_that_has_failed_with_its_volumes(world):
    await world.scale(1, "base")
    sandbox = await AsyncSandbox.create()
    name = (await world.client.get(sandbox.sandbox_id)).name
    await world.delete(PODS, name)
    await world.wait_for_state(sandbox.sandbox_id, "ended", "pod_lost")

    assert [await sandbox.kill() for _ in range(2)] == [True, False]

    await world.wait_until_gone(SANDBOXES, name)
    await world.wait_until_gone(VOLUME_CLAIMS, f"home-{name}")


@pytest.mark.system
async def test_g10_a_key_that_worked_goes_on_working_while_kubernetes_is_silent(world):
    proxy = await world.start_behind_proxy("e2b-api")
    assert await ask(world, "GET", "/sandboxes") == (200, [])
    proxy.requests_flow.clear()

    async def has_tried_to_check_it():
        status, _ = await ask(world, "GET", "/sandboxes")
        return proxy.held and [status]

    assert await eventually(has_tried_to_check_it) == [200]
