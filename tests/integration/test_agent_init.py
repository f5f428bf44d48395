"""What the agent serves to whom, how it starts and ends, and how its callers find the right one."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from aiohttp import web

from sandfleet.envd import caller
from sandfleet.envd.caller import AgentRefused, AgentUnavailable
from sandfleet.envd.identity import Identity
from sandfleet.envd.signing import SIGNATURE_HEADER, Signer
from sandfleet.resources.keys.signing import Keyring
from tests.support.agents import (
    HOST,
    INIT,
    KEYS,
    POD_UID,
    SECRET,
    SIGNER,
    TOKEN,
    TRAFFIC_TOKEN,
    initialised_agent,
    process_status,
    running_agent,
)
from tests.support.waiting import eventually

GUARDED = [
    ("POST", "/process.Process/Start"),
    ("POST", "/process.Process/List"),
    ("POST", "/filesystem.Filesystem/Stat"),
    ("GET", "/files?path=x"),
    ("POST", "/files?path=x"),
    ("GET", "/envs"),
    ("GET", "/metrics"),
    ("POST", "/execute"),
    ("POST", "/mount"),
    ("GET", "/unknown"),
]
CONTEXTS = [
    ("GET", "/contexts"),
    ("POST", "/contexts"),
    ("POST", "/contexts/default/restart"),
    ("DELETE", "/contexts/default"),
]


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with initialised_agent(tmp_path_factory.mktemp("agent")) as agent:
        yield agent


async def statuses(agent, routes, **headers):
    async with agent.http(token=None) as http:
        return {(await http.request(method, path, headers=headers)).status for method, path in routes}


async def test_only_health_and_a_rightly_signed_init_are_served_before_init(tmp_path):
    with running_agent(tmp_path) as agent:
        assert await statuses(agent, GUARDED + CONTEXTS, **{"X-Access-Token": TOKEN}) == {503}
        body = json.dumps(INIT).encode()
        wrong = [
            "",
            "k1:not base64",
            SIGNER.sign("/init", "another-pod", body),
            SIGNER.sign("/mount", POD_UID, body),
            SIGNER.sign("/init", POD_UID, body.replace(b"keep", b"lose")),
            Signer(Keyring(f"k1:{'b' * 32}")).sign("/init", POD_UID, body),
        ]
        async with agent.http(token=None) as http:
            for signature in wrong:
                answer = await http.post("/init", data=body, headers={SIGNATURE_HEADER: signature})
                assert (answer.status, Identity.from_headers(answer.headers).initialised) == (401, False)
        async with agent.connect() as connection:
            with pytest.raises(AgentRefused, match="a name in envVars is empty or holds '='"):
                await connection.init(SIGNER, INIT | {"envVars": {"A=B": SECRET}})
            await connection.init(SIGNER, INIT)
        async with agent.http() as http, http.get("/envs") as answer:
            assert await answer.json() == {"SECRET": SECRET, "E2B_SANDBOX": "true", "E2B_SANDBOX_ID": "box"}


async def test_a_repeat_of_init_is_harmless_and_another_init_is_refused(agent):
    async with agent.connect() as connection:
        await connection.init(SIGNER, dict(reversed(INIT.items())))
        with pytest.raises(AgentRefused, match=r"409.*different init"):
            await connection.init(SIGNER, INIT | {"accessToken": "other"})
    assert await statuses(agent, [("GET", "/envs")], **{"X-Access-Token": TOKEN}) == {200}


async def test_g11_a_pod_takes_init_while_one_of_its_keys_is_in_the_keyring(agent):
    new_key = f"k2:{'b' * 32}"
    async with agent.connect() as connection:
        await connection.init(Signer(Keyring(f"{new_key},{KEYS}")), INIT)
        with pytest.raises(AgentRefused, match="by any of its keys: k1"):
            await connection.init(Signer(Keyring(new_key)), INIT)


async def test_each_token_opens_only_its_own_routes(agent):
    for token in ("", "wrong", TRAFFIC_TOKEN, "é"):
        assert await statuses(agent, GUARDED + CONTEXTS, **{"X-Access-Token": token}) == {401}
    assert await statuses(agent, CONTEXTS, **{"E2B-Traffic-Access-Token": "wrong"}) == {401}
    assert await statuses(agent, GUARDED, **{"E2B-Traffic-Access-Token": TRAFFIC_TOKEN}) == {401}
    assert await statuses(agent, [("POST", "/mount")], **{"X-Access-Token": TOKEN}) == {401}

    assert await statuses(agent, CONTEXTS, **{"E2B-Traffic-Access-Token": TRAFFIC_TOKEN}) == {200, 204}
    pid = agent.process.pid
    started = [
        path for path in Path("/proc").glob("[0-9]*") if process_status(path.name).get("PPid") == str(pid)
    ]
    assert started == []


async def test_a_restart_shows_and_a_caller_never_moves_to_a_new_connection(tmp_path):
    with running_agent(tmp_path) as first:
        await first.initialise()
        async with first.connect() as connection:
            assert connection.identity.initialised
            assert first.stop() == 0
            with running_agent(tmp_path, "--port", str(first.port)) as second:
                for _ in range(2):
                    with pytest.raises(AgentUnavailable):
                        await connection.init(SIGNER, INIT)
                async with second.connect() as fresh:
                    assert not fresh.identity.initialised
                    assert fresh.identity.boot != connection.identity.boot


async def test_a_caller_sends_nothing_to_another_pod_or_to_what_is_no_agent(agent):
    with pytest.raises(AgentUnavailable, match="not the agent of Pod another-pod"):
        async with agent.connect("another-pod"):
            pass

    async def healthy(_):
        return web.Response(status=204)

    runner = web.ServerRunner(web.Server(healthy))
    await runner.setup()
    await web.TCPSite(runner, HOST, 0).start()
    try:
        with pytest.raises(AgentUnavailable, match="not the agent"):
            async with caller.connect(HOST, POD_UID, port=runner.addresses[0][1]):
                pass
    finally:
        await runner.cleanup()


async def test_metrics_are_a_series_that_can_be_cut(agent):
    async with agent.connect() as connection:
        samples = await connection.metrics(TOKEN)
        last = samples[-1]
        assert 0 < last["memUsed"] < last["memTotal"] and 0 < last["diskUsed"] < last["diskTotal"]
        assert last["cpuCount"] >= 1 and 0 <= last["cpuUsedPct"] <= 100
        second = last["timestampUnix"]
        assert await connection.metrics(TOKEN, start=second, end=second) == [last]
        assert await connection.metrics(TOKEN, end=samples[0]["timestampUnix"] - 1) == []


async def test_a_users_modules_do_not_replace_the_agents(tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/random.py").write_text("raise SystemExit('the wrong random')")
    with initialised_agent(tmp_path) as agent:
        assert (await agent.sdk().run_code("1 + 1")).text == "2"


async def test_orphans_are_reaped(agent):
    sandbox = agent.sdk()
    orphan = int((await sandbox.commands.run("sleep 60 >/dev/null 2>&1 & echo $!")).stdout)
    assert process_status(orphan)["PPid"] == str(agent.process.pid)
    os.kill(orphan, signal.SIGKILL)
    await eventually(lambda: not process_status(orphan))


async def test_an_entrypoint_runs_beside_the_agent_and_gives_it_its_signals_and_exit_code(tmp_path):
    script = 'trap "exit 7" TERM; env > ~/env.new; mv ~/env.new ~/env; sleep 60 & wait'
    with running_agent(tmp_path, "--", "sh", "-c", script, FROM_IMAGE="yes") as agent:
        await eventually((agent.home / "env").exists)
        seen = (agent.home / "env").read_text()
        assert "FROM_IMAGE=yes" in seen and "SANDFLEET_AGENT" not in seen and "SSL_CERT_FILE" not in seen
        await agent.initialise()
        command = await agent.sdk().commands.run("sleep 60", background=True)
        await command.disconnect()
        assert await asyncio.to_thread(agent.stop) == 7
        assert not process_status(command.pid)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "SANDFLEET_AGENT_POD_UID"),
        (["--pod-uid", "p", "--public-keys", KEYS], "Ed25519 public keys"),
        (["--pod-uid", "p", "--public-keys", SIGNER.public_keys, "--user", "no-such"], "no user 'no-such'"),
    ],
)
def test_a_bad_setting_is_named(arguments, complaint):
    (entry,) = entry_points(group="sandfleet.sidecars", name="agent")
    code = f"import sys, {entry.module}; {entry.module}.{entry.attr}(sys.argv[1:])"
    command = [sys.executable, "-c", code, "--host", HOST, "--port", "0", *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode != 0
    assert complaint in ended.stderr.splitlines()[-1] and "Traceback" not in ended.stderr
