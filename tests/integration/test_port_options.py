"""maskRequestHost, httpsPorts and exposeLocalhostPorts at each door, and CORS."""

import asyncio
import json

import e2b
import pytest

from sandfleet.client import SandfleetError
from sandfleet.resources import names
from tests.support.agent_pools import agent_spec, claim
from tests.support.previews import host_of, self_signed_certificate, serve_command, served, view
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import SERVING

PREFLIGHT = {"Origin": "https://app.example.test", "Access-Control-Request-Method": "POST"}


@pytest.mark.system
async def test_e2bs_options_shape_previews_and_outlast_a_pause(e2b_world):
    world = e2b_world
    await world.full_pool(1, "base", **agent_spec())
    network = {
        "mask_request_host": "app.test:${PORT}",
        "https_ports": [18711],
        "expose_localhost_ports": False,
    }
    sandbox = await e2b.AsyncSandbox.create(network=network)
    box = sandbox.sandbox_id

    for is_resumed in (False, True):
        await sandbox.files.write("tls.pem", self_signed_certificate())
        await sandbox.commands.run(serve_command("127.0.0.1:18712", "$POD_IP:18711=tls.pem", "$POD_IP:18710"))
        plain, secure = await served(world, box, 18710), await served(world, box, 18711)
        assert (plain["secure"], plain["headers"]["Host"]) == (False, "app.test:18710")
        assert (secure["secure"], secure["headers"]["Host"]) == (True, "app.test:18711")
        assert plain["headers"]["X-Forwarded-Host"] == host_of(box, 18710)
        assert (await sandbox.get_info()).network == network | {"allow_public_traffic": True}
        if not is_resumed:
            await sandbox.pause()
            await sandbox.connect()

    url = f"{world.stack.gateway_url()}/ws"
    async with world.http.ws_connect(url, headers={"Host": host_of(box, 18711)}) as socket:
        assert (await socket.receive_json())["secure"]
    owner = (await world.client.get(box)).headers
    for status, _, refusal in await asyncio.gather(
        view(world, box, 18712), view(world, box, 18712, "/", owner)
    ):
        assert (status, refusal["port"]) == (502, 18712) and "port is not open" in refusal["message"]
    for field, bad in [
        ("maskRequestHost", {"mask_request_host": "a\r\nb: c"}),
        ("httpsPorts", {"https_ports": [49983]}),
    ]:
        with pytest.raises(Exception, match=f"400.*{field}"):
            await e2b.AsyncSandbox.create(network=bad)


@pytest.mark.system
async def test_previews_that_never_asked_for_loopback_do_not_get_it(live_world):
    world = live_world
    await world.apply_pool(0, **agent_spec())
    sandbox = await claim(world, previews="public", https_ports=[18714])
    await sandbox.run(serve_command("$POD_IP:18714", "127.0.0.1:18713"))
    await served(world, sandbox.id, 18713)
    async with world.http.get(sandbox.url_for(18714), headers=sandbox.headers) as response:
        assert "httpsPorts, but does not speak TLS" in (await response.json())["message"]

    as_released = {"metadata": {"annotations": {names.LOCALHOST_ANNOTATION: None}}}
    await world.kube.patch(names.SANDBOXES, world.namespace, sandbox.name, as_released)

    async def status():
        return (await view(world, sandbox.id, 18713))[0]

    await eventually_equal(status, 502)


@pytest.mark.system
async def test_an_owners_first_request_waits_for_its_options_and_no_other_does(live_world):
    world = live_world
    await world.full_pool(2, template=SERVING)
    warm = len(await world.warm_names())

    async def are_routed():
        routes = [
            json.loads(each.body)
            for each in await world.stored("SANDFLEET_ROUTES", "sandfleet.internal.routes.*")
        ]
        return sum(route.get("namespace") == world.namespace and "ip" in route for route in routes) == warm

    await eventually(are_routed)
    await world.stop("route-keeper")
    masked, usual = await claim(world, mask_request_host="masked.test"), await claim(world)
    assert await world.fetch(usual) == (200, usual.ip)
    assert await world.fetch(masked) == (502, None)
    await world.start("route-keeper")
    assert (await served(world, masked.id, 8000, masked.headers))["headers"]["Host"] == "masked.test"


async def test_the_command_and_a_sandbox_claim_take_the_options(world):
    await world.full_pool(2)
    flags = ["--previews", "private", "--mask-request-host", "a:${PORT}", "--https-port", "443,8443"]
    command = ["sandfleet", "claim", "pool", "-n", world.namespace, "--owner", world.owner, "-o", "json"]
    by_command = json.loads(await world.run(*command, *flags, "--no-expose-localhost-ports"))["sandbox"]
    wanted = {
        "previews": "private",
        "maskRequestHost": "a:${PORT}",
        "httpsPorts": [443, 8443],
        "exposeLocalhostPorts": False,
    }
    await world.apply(names.SANDBOX_CLAIMS, "SandboxClaim", "mine", spec={"templateName": "pool", **wanted})

    async def declared():
        return (await world.ask("list", {}, f"ns-{world.namespace}"))["sandboxes"]

    for sandbox in (by_command, *await eventually(declared)):
        assert wanted.items() <= sandbox.items()
    sandbox, domain = await world.client.get(by_command["id"]), world.stack.env["E2B_DOMAIN"]
    assert sandbox.preview_url(443, "/a") == f"http://443-{sandbox.id}.{domain}/a"
    with pytest.raises(SandfleetError, match="exposeLocalhostPorts: pool pool does not run the agent"):
        await claim(world, expose_localhost_ports=True)


@pytest.mark.system
async def test_a_browser_may_call_the_api_and_the_agent_and_a_preview_decides_for_itself(e2b_world):
    world = e2b_world
    await world.apply_pool(0, **agent_spec())
    public, private = await asyncio.gather(claim(world, previews="public"), claim(world, previews="private"))
    api, gateway = world.stack.env["E2B_API_URL"], world.stack.gateway_url()

    async def call(method, url, headers):
        async with world.http.request(method, url, headers=headers) as response:
            assert response.headers["Access-Control-Allow-Origin"] == "*"
            assert "Access-Control-Allow-Credentials" not in response.headers
            return response.status, response.headers

    asking = PREFLIGHT | {"Access-Control-Request-Headers": "authorization,e2b-sandbox-id,x-access-token"}
    for url, host in [
        (f"{api}/v2/sandboxes", {}),
        (f"{gateway}/process.Process/Start", {}),
        (f"{gateway}/files?signature=any", {}),
        (f"{gateway}/execute", {"Host": host_of(public.id, 49999)}),
        (f"{gateway}/", {"Host": host_of(private.id, 18715)}),
    ]:
        status, headers = await call("OPTIONS", url, asking | host)
        assert (status, headers["Access-Control-Allow-Headers"]) == (
            204,
            "authorization, e2b-sandbox-id, x-access-token",
        )
    for url, sent, expected in [
        (f"{api}/v2/sandboxes", {}, 401),
        (public.url_for(49983, "/envs"), public.headers, 200),
        (public.url_for(49983, "/files"), public.headers, 400),
        (public.url_for(49983, "/envs"), {}, 401),
        (f"{gateway}/health", {}, 400),
    ]:
        status, headers = await call("GET", url, sent)
        assert (status, headers["Access-Control-Expose-Headers"]) == (expected, "*")

    await public.run(serve_command("127.0.0.1:18715"))
    await served(world, public.id, 18715)
    _, headers, seen = await view(world, public.id, 18715, "/files", asking, "OPTIONS")
    assert (seen["method"], seen["headers"]["Origin"]) == ("OPTIONS", PREFLIGHT["Origin"])
    assert not [name for name in headers if name.lower().startswith("access-control")]
    assert (await view(world, private.id, 18715, "/", PREFLIGHT, "OPTIONS"))[0] == 403
