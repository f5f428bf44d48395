"""Servers in sandboxes that run the agent, on whichever address they listen."""

import asyncio
import io
import secrets

import pytest

from tests.support.agent_pools import agent_spec, claim, container_of, pod_home
from tests.support.previews import host_of, serve_command, served, view
from tests.support.waiting import eventually, eventually_equal


@pytest.fixture
def world(live_world):
    return live_world


async def test_a_server_on_loopback_is_previewed_and_sees_a_local_browser(world):
    await world.apply_pool(0, **agent_spec())
    sandbox = await claim(world, previews="public")
    await sandbox.run(serve_command("0.0.0.0:18706", "$POD_IP:18702", "::1:18701", "127.0.0.1:18700"))
    await served(world, sandbox.id, 18700)

    for port, address in [(18700, "127.0.0.1"), (18701, "::1"), (18702, sandbox.ip), (18706, sandbox.ip)] * 2:
        public = host_of(sandbox.id, port)
        host = public if address == sandbox.ip else f"localhost:{port}"
        browser = {"Host": public, "Origin": f"http://{public}"}
        async with world.http.ws_connect(f"{world.stack.gateway_url()}/ws", headers=browser) as socket:
            on_socket = await socket.receive_json()
            await socket.send_str("back")
            assert await socket.receive_str() == "back"
        _, _, posted = await view(
            world, sandbox.id, port, "/", browser, "POST", data=io.BytesIO(bytes(4 << 20))
        )
        assert posted["size"] == 4 << 20
        for seen in (on_socket, posted):
            assert seen["at"] == [address, port]
            assert (seen["headers"]["Host"], seen["headers"]["Origin"]) == (host, f"http://{host}")
        _, headers, _ = await view(world, sandbox.id, port, "/folder")
        assert headers["Location"] == f"http://{public}/folder/"

    status, _, refusal = await view(world, sandbox.id, 18703)
    assert (status, refusal["message"]) == (502, "The sandbox is running but port is not open")
    for path in ("/tunnel?port=18700", "/forward?port=18700", "/envs"):
        assert (await view(world, sandbox.id, 49983, path))[0] == 401


@pytest.mark.system
async def test_previews_need_no_init_and_outlast_a_new_key_the_claimer_and_the_agent(world):
    spec = agent_spec()
    container = container_of(spec)
    agent = [*container.pop("command", ()), *container.pop("args", ())]
    container["command"] = ["sh", "-c", f'{serve_command("127.0.0.1:18704")} exec "$@"', "sh", *agent]
    await world.apply_pool(0, "serving", **spec)
    spec, command = agent_spec(), ["sh", "-c", f"{serve_command('127.0.0.1:18705')} wait"]
    spec["template"]["spec"]["containers"].append({"name": "side", "image": "example:1", "command": command})
    await world.apply_pool(0, **spec)
    skipped, usual = await asyncio.gather(
        claim(world, "serving", previews="public", skip_init_runtime=True), claim(world, previews="public")
    )
    await served(world, usual.id, 18705)
    await usual.run("(until rm die; do sleep 0.05; done; kill -KILL $PPID) >/dev/null 2>&1 &")
    (await pod_home(world, usual.name) / "home" / "user" / "die").touch()

    async def restarts():
        return [each["restartCount"] for each in (await world.pod(usual.name))["status"]["containerStatuses"]]

    await eventually_equal(restarts, [1, 0])
    await served(world, usual.id, 18705)
    await eventually(lambda: usual.run("true"))

    await served(world, skipped.id, 18704)
    keys = world.stack.service_env("gateway")["SANDFLEET_SIGNING_KEYS"]
    await world.restart("gateway", signing_keys=f"k2:{secrets.token_hex(32)},{keys}")
    await served(world, skipped.id, 18704)
    assert (await view(world, skipped.id, 49983, "/envs", skipped.headers))[0] == 502
    await world.stop("claimer")
    await served(world, usual.id, 18705)
    assert (await view(world, skipped.id, 18704))[0] == 200

    # The connection that is kept for one sandbox's port must not serve the other's.
    await served(world, usual.id, 18705)
    assert (await view(world, skipped.id, 18705))[0] == 502
