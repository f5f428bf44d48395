"""Commands that outlive connections, on a bare agent: through the E2B SDK, the wire, and our client."""

import asyncio
import base64
import contextlib
import io
import itertools
import os
import secrets
import signal
import subprocess
import tarfile
from pathlib import Path

import pytest
from e2b import CommandExitException, PtySize, TimeoutException

from sandfleet.agent.processes.table import MAX_ENDED, SHARED_MEMORY
from sandfleet.client import Code, CommandResult, OutputLost, SandfleetError
from sandfleet.client.agent_link import AgentLink, Http
from sandfleet.client.claiming import ClaimedSandbox
from sandfleet.client.commands import Commands
from sandfleet.envd.pod import VOLUMES_VARIABLE
from tests.support.agents import HOST, SDKS, TOKEN, done, initialised_agent, process_status
from tests.support.waiting import eventually

START, CONNECT = "process.Process/Start", "process.Process/Connect"
MEBIBYTE = 2**20


@contextlib.contextmanager
def tidy_agent(directory, **env):
    with initialised_agent(directory, **env) as agent:
        yield agent
    for ids in agent.home.glob(".sandfleet/command-ids-*"):
        (SHARED_MEMORY / ids.name).unlink(missing_ok=True)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with tidy_agent(tmp_path_factory.mktemp("agent")) as agent:
        yield agent


@pytest.fixture
def name():
    """For an id or a file. Bare agents share the machine's /dev/shm."""
    return f"n{secrets.token_hex(6)}"


class Direct(ClaimedSandbox):
    def url_for(self, port, path="/"):
        return f"{self.url}/{path}"


class Link:
    """Our client, through a relay that cuts a connection in place of each answer that `cuts` picks."""

    def __init__(self, port):
        self.port, self.cuts, self.is_down, self.cut_count = port, lambda request, answer: False, False, 0

    async def relay(self, from_client, to_client):
        with contextlib.closing(to_client), contextlib.suppress(OSError):
            if self.is_down:
                return
            from_agent, to_agent = await asyncio.open_connection(HOST, self.port)
            path = b""

            async def send():
                nonlocal path
                with contextlib.closing(to_agent), contextlib.suppress(OSError):
                    while data := await from_client.read(MEBIBYTE):
                        path = data.split()[1] if data.startswith((b"POST /", b"GET /")) else path
                        to_agent.write(data)

            sending = asyncio.create_task(send())
            while data := await from_agent.read(MEBIBYTE):
                if self.cuts(path.decode(), data):
                    self.cut_count += 1
                    break
                to_client.write(data)
            sending.cancel()


@contextlib.asynccontextmanager
async def linked(agent):
    link, http = Link(agent.port), Http()
    async with await asyncio.start_server(link.relay, HOST, 0) as server:
        url = f"http://{HOST}:{server.sockets[0].getsockname()[1]}"
        sandbox = Direct.model_construct(id="box", url=url, token=TOKEN, features=["agent"])
        link.commands = Commands(AgentLink(http, sandbox), "box", {})
        try:
            yield link
        finally:
            await http.close()


@pytest.fixture
async def link(agent):
    async with linked(agent) as link:
        yield link


def shell(script, **fields):
    return {"process": {"cmd": "sh", "args": ["-c", script]}, **fields}


def gate(name):
    return f"until [ -e {name} ]; do sleep 0.02; done"


def is_alive(pid):
    return process_status(pid).get("State", "Z")[0] != "Z"


async def read_number(path):
    return int(await eventually(lambda: path.exists() and path.read_text()))


async def events_of(agent, method, message):
    """All events, or the error."""
    async with agent.stream(method, message) as next_frame:
        events = []
        while "event" in (frame := await next_frame()):
            events.append(frame["event"])
        return frame.get("error", events)


async def fails(call, code, words=None):
    with pytest.raises(SandfleetError, match=words) as failed:
        await call
    assert failed.value.code == code, failed.value
    return failed.value


@pytest.mark.parametrize("kind", SDKS)
async def test_g13_the_sdk_gets_all_output_and_the_exit_by_connecting_before_or_after_the_end(
    agent, kind, name
):
    commands = agent.sdk(kind).commands
    script = f"echo one; echo two >&2; touch {name}-a; {gate(name)}; echo three; exit 3"
    first = await done(commands.run(script, background=True))
    await eventually((agent.home / f"{name}-a").exists)
    await done(first.disconnect())
    handle = await done(commands.connect(first.pid))
    (agent.home / name).touch()
    for _ in ("running", "ended"):
        with pytest.raises(CommandExitException) as ended:
            await done(handle.wait())
        assert (ended.value.stdout, ended.value.stderr, ended.value.exit_code) == ("one\nthree\n", "two\n", 3)
        handle = await done(commands.connect(first.pid))
    await done(handle.disconnect())
    assert first.pid not in [each.pid for each in await done(commands.list())]
    assert not await done(commands.kill(first.pid))


@pytest.mark.system
async def test_g13_a_command_with_no_reader_never_blocks_and_every_reader_is_told_of_the_gap(agent, link):
    process = await link.commands.start(["head", "-c", str(200 * MEBIBYTE), "/dev/zero"], {})
    await eventually(lambda: not process_status(process.pid))

    lost = await fails(process.wait(), Code.DATA_LOSS, "exit code 0, but .* bytes of its output are lost")
    assert isinstance(lost, OutputLost) and 7.9 * MEBIBYTE < len(lost.result.stdout) <= 8 * MEBIBYTE
    assert process.lost_bytes + len(lost.result.stdout) == 200 * MEBIBYTE
    result = await (await agent.sdk().commands.connect(process.pid)).wait()
    assert (
        result.stderr == f"[sandfleet: the first {process.lost_bytes} bytes of output are no longer kept]\n"
    )
    assert result.stdout == lost.result.stdout
    assert agent.peak_mebibytes() < 50


async def test_g13_a_reader_goes_on_from_its_offset(agent, name):
    start, *_ = await events_of(agent, START, shell("printf 0123456789", id=name))
    selector = {"process": {"id": name}}
    again, data, end = await events_of(agent, CONNECT, selector | {"offset": 7})
    assert (again["start"]["pid"], again["start"]["offset"]) == (start["start"]["pid"], 7)
    assert (base64.b64decode(data["data"]["stdout"]), end["end"]["exitCode"]) == (b"789", 0)
    for method, message, complaint in [
        (CONNECT, selector | {"offset": 11}, "beyond the 10 bytes"),
        (CONNECT, selector | {"offset": -1}, "offset must be from 0"),
        (CONNECT, selector | {"until": "dawn"}, "until must be"),
        (START, shell("true", id="123"), "id must be"),
        (START, shell("true", id="a\nb"), "id must be"),
        (START, shell("true", id="a", generatedId=True), "epoch must be"),
    ]:
        assert complaint in (await events_of(agent, method, message))["message"]


async def test_g13_concurrent_repeats_run_once_and_a_different_command_is_refused(agent, link, name):
    command, options = ["sh", "-c", f"echo ran >> {name}; cat; exit 2"], {"id": name, "stdin": "input"}
    await fails(link.commands.run(command, options | {"cwd": "/missing"}), Code.INVALID)
    results = await asyncio.gather(*(link.commands.run(command, options) for _ in range(5)))
    assert [*results, await link.commands.run(command, options)] == [CommandResult(2, "input", "")] * 6
    await fails(link.commands.run(["true"], options), Code.CONFLICT)
    for change in ({"env": {"A": "b"}}, {"stdin": "other"}):
        await fails(link.commands.run(command, options | change), Code.CONFLICT)
    assert (agent.home / name).read_text() == "ran\n"


async def test_g13_lost_answers_double_or_lose_no_start_input_or_output(agent, link, name):
    seen, data, chunks = {}, os.urandom(MEBIBYTE), []

    def cuts(path, _):
        """The first answer of each kind, and some later ones."""
        return next(seen.setdefault(path, itertools.count())) in (0, 2, 5)

    link.cuts = cuts
    options = {"stdin": data, "on_stdout": chunks.append}
    result = await link.commands.run(["sh", "-c", f"echo ran >> {name}; cat; exit 4"], options)
    assert (result.exit_code, (agent.home / name).read_text()) == (4, "ran\n")
    assert b"".join(chunks) == data and link.cut_count >= 6


@pytest.mark.system
async def test_g13_an_id_is_not_run_again_once_its_result_is_dropped_or_the_agent_has_restarted(
    tmp_path, name
):
    def counted(file):
        return ["sh", "-c", f"echo ran >> {file}"]

    with initialised_agent(tmp_path) as agent:
        async with linked(agent) as link:
            await link.commands.run(counted("chosen"), {"id": name})
            awaited = await link.commands.start(["sh", "-c", f"{gate('go')}; echo kept"], {})
            (agent.home / "go").touch()
            for _ in range(MAX_ENDED + 10):
                await link.commands.run(["true"], {})
            assert len(await link.commands.list()) == MAX_ENDED + 1
            assert (await awaited.wait()).stdout == "kept\n"
            await fails(link.commands.run(counted("chosen"), {"id": name}), Code.DATA_LOSS, "not run again")

            def goes_down(_, answer):
                link.is_down |= b'"start"' in answer
                return link.is_down

            link.cuts = goes_down
            unanswered = asyncio.create_task(link.commands.run(counted("generated"), {}))
            await eventually((agent.home / "generated").exists)
            await eventually(lambda: link.is_down)
            agent.process.kill()
            with tidy_agent(tmp_path) as restarted:
                link.port, link.cuts, link.is_down = restarted.port, lambda *_: False, False
                await fails(unanswered, Code.DATA_LOSS, "restarted, and cannot tell")
                assert (await link.commands.run(["echo", "new"], {})).stdout == "new\n"
                await fails(
                    link.commands.run(counted("chosen"), {"id": name}), Code.DATA_LOSS, "not run again"
                )
    assert [(agent.home / file).read_text() for file in ("chosen", "generated")] == ["ran\n"] * 2


@pytest.mark.system
async def test_g13_an_id_outlasts_a_pause_that_keeps_only_a_volume_outside_the_home(tmp_path, name):
    work = tmp_path / "work"
    subprocess.run(["git", "init", "-q", work], check=True)
    command, options = ["git", "status", "--porcelain"], {"id": name, "cwd": str(work)}
    with initialised_agent(tmp_path / "before", **{VOLUMES_VARIABLE: str(work)}) as agent:
        async with linked(agent) as link:
            assert await link.commands.run(command, options) == CommandResult(0, "", "")
    (ids,) = work.glob(".sandfleet/command-ids-*")
    (SHARED_MEMORY / ids.name).unlink()
    with initialised_agent(tmp_path / "after", **{VOLUMES_VARIABLE: str(work)}) as agent:
        async with linked(agent) as link:
            await fails(link.commands.run(command, options), Code.DATA_LOSS, "not run again")


async def test_g13_a_handle_gives_up_on_a_long_outage_and_can_go_on_after_it(link, monkeypatch):
    monkeypatch.setattr("sandfleet.client.process.RECONNECT_SECONDS", 0.1)
    process = await link.commands.start(["echo", "kept"], {})
    link.cuts = lambda *_: True
    await fails(process.wait(), Code.UNAVAILABLE, "lost touch")
    link.cuts = lambda *_: False
    assert await process.wait() == CommandResult(0, "kept\n", "")


@pytest.mark.system
async def test_g13_the_client_works_with_the_released_agent_and_never_repeats_a_command_there(tmp_path):
    root = Path(__file__).parents[2]
    archive = subprocess.check_output(["git", "archive", "f902f58", "libs", "services"], cwd=root)
    with tarfile.open(fileobj=io.BytesIO(archive)) as source:
        source.extractall(tmp_path, filter="data")
    with initialised_agent(tmp_path, PYTHONPATH=f"{tmp_path}/libs:{tmp_path}/services") as agent:
        async with linked(agent) as link:
            commands = link.commands
            assert await commands.run("cat; exit 3", {"stdin": "in"}) == CommandResult(3, "in", "")
            await fails(commands.run(["sleep", "60"], {"timeout_seconds": 0.1}), Code.TIMEOUT)
            await fails(commands.run("true", {"id": "once"}), Code.WRONG_STATE, "release 0.1.0")
            cat = await commands.start(["cat"], {"open_input": True})
            assert (cat.pid, "cat") in [(each.pid, each.command) for each in await commands.list()]
            await cat.write("fed")
            await cat.close_input()
            assert (await cat.wait()).stdout == "fed"

            link.cuts = lambda path, _: path.endswith("Start")
            await fails(commands.run("echo ran >> runs", {}), Code.UNAVAILABLE)
            await eventually((agent.home / "runs").exists)
            assert link.cut_count == 1


@pytest.mark.system
async def test_the_sdks_timeout_kills_only_the_commands_own_process_as_in_envd(agent, name):
    sandbox = agent.sdk()
    # It writes more than a pipe holds, after the command's end.
    server = f"sh -c 'echo $$ > $0; {gate(name)}; head -c 1000000 /dev/zero && touch $0.wrote'"
    scripts = {"child": "{}; true", "job": "{} & wait", "nohup": "nohup {} & sleep 30"}
    handles = [
        await sandbox.commands.run(script.format(f"{server} {name}-{kind}"), background=True, timeout=3)
        for kind, script in scripts.items()
    ]
    terminal = await sandbox.pty.create(PtySize(24, 80), on_data=lambda _: None, timeout=3)
    await sandbox.pty.send_stdin(terminal.pid, f"nohup {server} {name}-terminal >/dev/null &\n".encode())
    endless = await sandbox.commands.run("sleep 60", background=True, timeout=0)
    await endless.disconnect()
    await handles[0].disconnect()  # That stops neither the command nor its clock.
    watcher = await sandbox.commands.connect(
        endless.pid, timeout=0.1
    )  # Nor is a reader's timeout the command's.

    for handle in (*handles[1:], terminal, watcher):
        with pytest.raises(TimeoutException):
            await handle.wait()
    for handle in (*handles, terminal):
        with pytest.raises(CommandExitException) as ended:
            await (await sandbox.commands.connect(handle.pid)).wait()
        assert (ended.value.exit_code, ended.value.error) == (-1, "signal: killed")
    (agent.home / name).touch()
    for kind in (*scripts, "terminal"):
        await eventually((agent.home / f"{name}-{kind}.wrote").exists)
    assert await sandbox.commands.kill(endless.pid)


@pytest.mark.parametrize("how", ["cancel", pytest.param("timeout", marks=pytest.mark.system)])
async def test_our_clients_cancel_and_timeout_end_the_whole_tree(agent, link, name, how):
    # With job control, the child is in a process group of its own.
    command = ["bash", "-c", f"set -m; sleep 600 & echo $! > {name}; wait"]
    running = asyncio.create_task(
        link.commands.run(command, {"timeout_seconds": 2 if how == "timeout" else 60})
    )
    child = await read_number(agent.home / name)
    if how == "cancel":
        running.cancel()
        await asyncio.wait([running])
    else:
        await fails(running, Code.TIMEOUT, "ran out of time")
    await eventually(lambda: not is_alive(child))


async def test_a_handle_streams_signals_and_drives_a_terminal(link):
    script = "trap 'echo bye; exit 5' USR1; stty size; read line; stty size; echo $TERM $line; read line"
    first = await link.commands.start(["sh", "-c", script], {"terminal": (91, 31)})
    process, shown = await link.commands.connect(first.pid), bytearray()

    async def has_shown(text):
        shown.extend(b"".join([piece.data async for piece in process.output(follow=False)]))
        return text in shown

    await eventually(lambda: has_shown(b"31 91"))
    await process.resize(50, 10)
    await process.write("typed\n")
    await eventually(lambda: has_shown(b"10 50\r\nxterm-256color typed\r\n"))
    await fails(process.send_signal("NONSENSE"), Code.INVALID)
    assert await process.send_signal(signal.SIGUSR1.name)
    assert await process.wait() == CommandResult(5, "bye\r\n", "")
    assert (await first.wait()).stdout == shown.decode() + "bye\r\n"
    assert not await process.kill()
    await fails(process.write("late"), Code.NOT_FOUND)
