"""The unmodified E2B SDKs, sync and async, through the API, a claim, the gateway and the agent."""

import asyncio
import io
import os
import re
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import aiohttp
import e2b
import pytest
from e2b import SandboxQuery, SandboxState
from yarl import URL

from tests.support.agent_pools import SERVER, agent_spec, api_key
from tests.support.agents import SDKS, done
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
OLD_SDK = Path(sys.prefix, "e2b-2.25")
METADATA = {"a b": "c&d=%2F+", "": "", "sandfleet.io/owner": "mallory", "é\0\n": "☃" * 5000}


@pytest.fixture
async def world(e2b_world):
    await e2b_world.apply_pool(0, "base", **agent_spec())
    return e2b_world


@pytest.fixture(params=["sync", "async"])
def sdk(request):
    return {"sync": e2b.Sandbox, "async": e2b.AsyncSandbox}[request.param]


async def listed(sdk, **options):
    """The ids on each page."""
    paginator, pages = sdk.list(**options), []
    while paginator.has_next:
        pages.append([each.sandbox_id for each in await done(paginator.next_items())])
    return pages


async def seconds_left(sandbox):
    return (await done(sandbox.get_info())).end_at.timestamp() - time.time()


async def test_a_sandboxs_life_from_create_through_pause_to_kill(world, sdk):
    sandbox = await done(sdk.create(envs={"KEY": "value"}, metadata=METADATA))
    info = await done(sandbox.get_info())
    assert (info.template_id, info.state, info.metadata) == ("base", SandboxState.RUNNING, METADATA)
    assert (info.cpu_count, info.memory_mb, info.lifecycle["on_timeout"]) == (2, 512, "kill")
    assert 240 < await seconds_left(sandbox) <= 301
    assert (await done(sandbox.get_metrics()))[-1].mem_total > 0
    assert await done(sandbox.get_metrics(end=datetime.now(UTC) - timedelta(days=1))) == []

    await done(sandbox.set_timeout(1000))
    await done(sdk.connect(sandbox.sandbox_id, timeout=500))
    assert await seconds_left(sandbox) > 900
    await done(sandbox.set_timeout(200))
    assert await seconds_left(sandbox) <= 201

    await done(sandbox.files.write("kept", "on the volume"))
    assert [await done(sandbox.pause()) for _ in range(2)] == [True, False]
    assert await listed(sdk, query=SandboxQuery(state=[SandboxState.PAUSED])) == [[sandbox.sandbox_id]]
    assert await listed(sdk, query=SandboxQuery(state=[SandboxState.RUNNING])) == [[]]
    assert await seconds_left(sandbox) > 29 * 86400
    assert await done(sandbox.get_metrics()) == []
    with pytest.raises(e2b.SandboxNotRunningException, match="it is paused"):
        await done(sandbox.files.read("kept"))

    resumed = await done(sdk.connect(sandbox.sandbox_id, timeout=100))
    assert (await done(resumed.commands.run("echo $KEY; cat kept"))).stdout == "value\non the volume"
    assert await seconds_left(resumed) <= 101

    assert await done(sandbox.is_running())
    assert await done(sandbox.kill())
    assert not await done(sandbox.is_running())
    assert not await done(sandbox.kill())
    with pytest.raises(e2b.SandboxNotRunningException):
        await done(sandbox.commands.run("true"))
    for call in (sandbox.get_info, sandbox.connect, sandbox.pause, lambda: sandbox.set_timeout(9)):
        with pytest.raises(e2b.SandboxNotFoundException):
            await done(call())


async def test_commands_terminals_files_and_signed_urls_pass_the_gateway(world, sdk):
    sandbox, is_async = await done(sdk.create()), sdk is e2b.AsyncSandbox
    commands, files, pty = sandbox.commands, sandbox.files, sandbox.pty

    with pytest.raises(e2b.CommandExitException) as failed:
        await done(commands.run("echo $A; pwd >&2; exit 3", envs={"A": "b"}, cwd="/usr"))
    assert (failed.value.exit_code, failed.value.stdout, failed.value.stderr) == (3, "b\n", "/usr\n")
    with pytest.raises(e2b.TimeoutException):
        await done(commands.run("sleep 60", timeout=0.2))
    cat, idle = [await done(commands.run(text, background=True, stdin=True)) for text in ("cat", "sleep 60")]
    await done(cat.disconnect())
    assert {cat.pid, idle.pid} <= {each.pid for each in await done(commands.list())}
    cat = await done(commands.connect(cat.pid))
    await done(commands.send_stdin(cat.pid, "echoed"))
    if is_async:
        async with await done(commands.stream_input(cat.pid)) as writer:
            await writer.send(b" twice")
    else:
        commands.stream_input(cat.pid, iter([b" twice"]))
    await done(commands.close_stdin(cat.pid))
    assert (await done(cat.wait())).stdout == "echoed twice"
    assert await done(commands.kill(idle.pid))
    await done(idle.disconnect())

    shown = []
    terminal = await done(pty.create(e2b.PtySize(24, 80), **({"on_data": shown.append} if is_async else {})))
    await done(pty.resize(terminal.pid, e2b.PtySize(31, 91)))
    await done(pty.send_stdin(terminal.pid, b"stty size; exit\n"))
    await (terminal.wait() if is_async else done(terminal.wait(on_pty=shown.append)))
    assert b"31 91" in b"".join(shown)

    events = []
    assert await done(files.make_dir("folder"))
    watch = await done(files.watch_dir("folder", *([events.append] if is_async else [])))
    await done(files.write_files([{"path": f"folder/{name}", "data": name * 100_000} for name in "ab"]))
    await done(files.rename("folder/a", "folder/c"))
    await done(files.remove("folder/b"))
    assert [(each.name, each.size) for each in await done(files.list("folder"))] == [("c", 100_000)]
    assert not await done(files.exists("folder/a"))
    with pytest.raises(e2b.FileNotFoundException):
        await done(files.read("folder/a"))

    def has_seen_the_removal():
        events.extend([] if is_async else watch.get_new_events())
        return ("b", e2b.FilesystemEventType.REMOVE) in [(event.name, event.type) for event in events]

    await eventually(has_seen_the_removal)
    await done(watch.stop())

    async def answer(method, url, **options):
        async with world.http.request(method, URL(url, encoded=True), **options) as response:
            return response.status, await response.text()

    form = aiohttp.FormData({"file": io.BytesIO(b"signed")})
    assert (await answer("POST", sandbox.upload_url("a b&c"), data=form))[0] == 200
    download = sandbox.download_url("a b&c", use_signature_expiration=600)
    assert await answer("GET", download) == (200, "signed")
    assert await answer("GET", download, headers={"Host": sandbox.get_host(49983)}) == (200, "signed")
    assert (await answer("GET", download.replace("path=", "path=x")))[0] == 401
    assert (await answer("POST", download, data=b"x"))[0] == 401
    status, text = await answer("GET", sandbox.download_url("a b&c", use_signature_expiration=-10))
    assert (status, "signature is already expired" in text) == (401, True)


@pytest.mark.parametrize("kind", SDKS)
@pytest.mark.system
async def test_run_code_keeps_state_in_contexts(world, kind):
    await world.apply_pool(0, "code-interpreter-v1", **agent_spec("code-interpreter-v1"))
    sandbox = await done(SDKS[kind].create(envs={"KEY": "value"}))

    await done(sandbox.run_code("import os; kept = os.environ['KEY']"))
    assert (await done(sandbox.run_code("print('out'); kept"))).text.strip("'") == "value"
    assert (await done(sandbox.run_code("1 / 0"))).error.name == "ZeroDivisionError"
    [table] = (await done(sandbox.run_code("import pandas; pandas.DataFrame({'a': [1, 2]})"))).results
    assert table.data == {"a": [1, 2]}
    context = await done(sandbox.create_code_context())
    assert context.id in [each.id for each in await done(sandbox.list_code_contexts())]
    assert (await done(sandbox.run_code("kept", context=context))).error.name == "NameError"
    await done(sandbox.restart_code_context(context))
    await done(sandbox.remove_code_context(context))
    assert context.id not in [each.id for each in await done(sandbox.list_code_contexts())]


@pytest.mark.system
async def test_lists_filter_order_and_page_and_one_key_never_sees_anothers(world, sdk):
    await world.apply_pool(0, "other", **agent_spec())
    kinds = [("base", METADATA), ("other", {"a b": "c"}), ("base", {"a b": METADATA["a b"]})]
    ids = [(await done(sdk.create(pool, metadata=metadata))).sandbox_id for pool, metadata in kinds]
    first, second, third = ids

    assert await listed(sdk, limit=2) == [[third, second], [first]]
    assert await listed(sdk, limit=1, order="asc") == [[first], [second], [third]]
    assert await listed(sdk, query=SandboxQuery({"a b": METADATA["a b"]})) == [[third, first]]
    assert await listed(sdk, query=SandboxQuery(template="other")) == [[second]]
    since = (await done(sdk.get_info(second))).started_at
    assert await listed(sdk, query=SandboxQuery(started_after=since)) == [[third, second]]

    for key in (await api_key(world, owner="somebody-else"), await api_key(world, namespace="elsewhere")):
        assert await listed(sdk, api_key=key) == [[]]
        assert not await done(sdk.kill(first, api_key=key))
        for call in (sdk.get_info, sdk.connect, sdk.pause, sdk.get_metrics):
            with pytest.raises(e2b.SandboxNotFoundException):
                await done(call(first, api_key=key))
    with pytest.raises(e2b.AuthenticationException):
        await listed(sdk, api_key=f"e2b_{'0' * 40}")
    assert await listed(sdk) == [[third, second, first]]


@pytest.mark.system
async def test_what_sandfleet_cannot_do_is_refused_by_name(world, sdk):
    await world.apply_pool(0, "agentless")
    sandbox = await done(sdk.create())
    prefix = sdk.__name__.removesuffix("Sandbox")
    volume = getattr(e2b, prefix + "Volume")

    for words, call in {
        "does not run the agent": lambda: sdk.create("agentless"),
        "did you mean base": lambda: sdk.create("bas"),
        "network.egressProxy": lambda: sdk.create(network={"egress_proxy": {"address": "proxy.test:1080"}}),
        "cpuCount": lambda: sdk.create(cpu_count=4),
        "not among the allowedVolumes": lambda: sdk.create(volume_mounts={"/data": "mine"}),
        "over the limit of 100 KiB": lambda: sdk.create(metadata={"big": "x" * 110_000}),
        "pausedRetentionSeconds": lambda: sandbox.set_paused_retention(60),
        "neither memory nor processes": lambda: sandbox.create_snapshot(mode="full"),
        "deleting a pool's template": lambda: sdk.delete_snapshot("base"),
        "the volumes API": lambda: volume.create("mine"),
    }.items():
        with pytest.raises(Exception, match=re.escape(words)):
            await done(call())
    assert await listed(sdk) == [[sandbox.sandbox_id]]
    assert len(await world.locks()) == 1


@pytest.mark.system
async def test_previews_are_public_or_private_and_their_token_runs_no_commands(world):
    public, private = await asyncio.gather(
        e2b.AsyncSandbox.create(), e2b.AsyncSandbox.create(network={"allow_public_traffic": False})
    )
    gateway = world.stack.gateway_url()
    for sandbox in (public, private):
        await sandbox.files.write("server.py", SERVER.read_text())
        await sandbox.commands.run("python3 server.py >/dev/null 2>&1 &")

    def headers(sandbox, port=8000, token=None, name="E2B-Traffic-Access-Token"):
        return {"Host": sandbox.get_host(port)} | ({name: token} if token else {})

    async def status(path, sent, method="GET"):
        async with world.http.request(method, gateway + path, headers=sent) as response:
            return response.status

    token = private.traffic_access_token
    for sent in (headers(public), headers(private, token=token)):

        async def is_served(sent=sent):
            return await status("/", sent) == 200

        await eventually(is_served)
        async with world.http.ws_connect(f"{gateway}/ws", headers=sent) as socket:
            await socket.send_str("hello")
            assert await socket.receive_str() == "hello"
    both = headers(private, token=token) | {"X-Access-Token": private._envd_access_token}
    async with world.http.get(gateway, headers=both) as response:
        passed_on = (await response.json())["headers"]
    assert not {name.lower() for name in passed_on} & {"x-access-token", "e2b-traffic-access-token"}

    assert await status("/", headers(private)) == 403
    assert await status("/", headers(private, token=public.traffic_access_token)) == 403
    for port, method, path in [
        (49983, "GET", "/envs"),
        (49999, "POST", "/execute"),
        (49983, "GET", "/health"),
    ]:
        assert await status(path, headers(public, port), method) == 401
        assert await status(path, headers(private, port, token), method) == 401
        assert await status(path, headers(private, port, token, "X-Access-Token"), method) == 401
    assert await status("/contexts", headers(public, 49999)) == 401

    await public.kill()
    assert await status("/", headers(public)) == 502


@pytest.mark.system
async def test_an_older_sdk_and_the_readmes_script_work(world, tmp_path):
    assert OLD_SDK.is_dir(), "`make test` installs it"
    await world.apply_pool(0, "code-interpreter-v1", **agent_spec("code-interpreter-v1"))
    readme = re.search(r"```python\n(from e2b.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]

    async def output_of(*arguments, **variables):
        process = await world.spawn(sys.executable, *arguments, env=os.environ | variables, cwd=tmp_path)
        out, err = await process.communicate()
        assert process.returncode == 0, err.decode()
        return out.decode()

    assert await asyncio.gather(
        output_of("-P", ROOT / "tests" / "support" / "old_sdk_smoke.py", PYTHONPATH=str(OLD_SDK)),
        output_of("-c", readme),
    ) == ["passed\n", "Hello, world\n\n6\n"]
