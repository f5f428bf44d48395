"""Commands and terminals, through the real SDK."""

import asyncio
import base64
import os
import pwd
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    SandboxException,
    TimeoutException,
)

from sandfleet.envd import frames
from tests.support.agents import OWN_NAME, SDKS, SECRET, done, initialised_agent, process_status, standstill
from tests.support.waiting import eventually

START = "process.Process/Start"


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    path = f"/opt/image/bin:{os.environ['PATH']}:/opt/image/last"
    with initialised_agent(tmp_path_factory.mktemp("agent"), PATH=path) as agent:
        yield agent


@pytest.fixture(params=SDKS)
def kind(request):
    return request.param


@pytest.fixture
async def sandbox(agent, kind):
    return agent.sdk(kind)


def shell(script):
    return {"process": {"cmd": "sh", "args": ["-c", script]}}


async def stream_input(module, kind, pid, chunks):
    if kind == "sync":
        module.stream_input(pid, iter(chunks))
        return
    async with await done(module.stream_input(pid)) as writer:
        for chunk in chunks:
            await writer.send(chunk)


async def test_a_command_has_its_output_exit_code_directory_and_variables(agent, sandbox):
    assert await done(sandbox.is_running())
    seen = []
    script = 'echo "$SECRET|$OWN|$PWD|é"; echo bad >&2'
    result = await done(sandbox.commands.run(script, envs={"OWN": "1"}, on_stdout=seen.append))
    assert (result.stdout, result.stderr, result.exit_code) == (f"{SECRET}|1|{agent.home}|é\n", "bad\n", 0)
    assert "".join(seen) == result.stdout
    result = await done(sandbox.commands.run("echo $SECRET $PWD", envs={"SECRET": "own"}, cwd=".."))
    assert result.stdout == f"own {agent.home.parent}\n"
    with pytest.raises(CommandExitException) as raised:
        await done(sandbox.commands.run("exit 3"))
    assert raised.value.exit_code == 3
    with pytest.raises(InvalidArgumentException, match="cwd /missing does not exist"):
        await done(sandbox.commands.run("true", cwd="/missing"))


@pytest.mark.parametrize("before", ["", "exec ", "cd /tmp && env A=1 "])
async def test_a_command_that_ends_in_setsid_has_the_programs_exit_code(agent, before):
    with pytest.raises(CommandExitException) as raised:
        await agent.sdk().commands.run(f"{before}setsid sh -c 'echo out; exit 3'")
    assert (raised.value.exit_code, raised.value.stdout) == (3, "out\n")


async def test_a_login_shell_keeps_the_images_path_and_sees_nothing_of_the_agents(agent):
    (agent.home / ".bash_profile").write_text("PATH=/from/profile:/usr/bin:/bin\n")
    try:
        lines = (await agent.sdk().commands.run("env")).stdout.splitlines()
    finally:
        (agent.home / ".bash_profile").unlink()
    (path,) = [line.removeprefix("PATH=").split(":") for line in lines if line.startswith("PATH=")]
    assert (path[0], path[-1]) == ("/opt/image/bin", "/opt/image/last") and "/from/profile" in path
    assert [line for line in lines if line.startswith(("SANDFLEET", "BASH_ENV"))] == []


async def test_a_background_command_is_listed_reconnected_to_and_fed(sandbox, kind):
    first = await done(
        sandbox.commands.run("echo $$ > ~/pid; cat", background=True, stdin=True, envs={"A": "b"})
    )
    await done(first.disconnect())
    (listed,) = [process for process in await done(sandbox.commands.list()) if process.pid == first.pid]
    assert (listed.cmd, listed.envs) == ("/bin/bash", {"A": "b"})

    second = await done(sandbox.commands.connect(first.pid))
    await done(sandbox.commands.send_stdin(first.pid, "one "))
    await stream_input(sandbox.commands, kind, first.pid, [b"two ", b"three"])
    await done(sandbox.commands.close_stdin(first.pid))
    assert (await done(second.wait())).stdout == "one two three"
    assert int(await done(sandbox.files.read("pid"))) == first.pid
    with pytest.raises(NotFoundException):
        await done(sandbox.commands.connect(2**22 + 1))


async def test_a_command_without_stdin_reads_nothing_and_takes_no_input(sandbox):
    assert (await done(sandbox.commands.run("cat"))).stdout == ""
    command = await done(sandbox.commands.run("sleep 60", background=True))
    with pytest.raises(SandboxException, match="started without stdin"):
        await done(sandbox.commands.send_stdin(command.pid, "x"))
    await done(command.kill())


async def test_kill_ends_a_command_and_spares_what_it_started_as_envd_does(agent, sandbox, kind):
    pid_file = agent.home / f"child-{kind}"
    command = await done(sandbox.commands.run(f"sleep 60 & echo $! > {pid_file}; wait", background=True))
    child = int(await eventually(lambda: pid_file.exists() and pid_file.read_text()))
    assert await done(sandbox.commands.kill(command.pid))
    with pytest.raises(CommandExitException) as raised:
        await done(command.wait())
    assert raised.value.exit_code == -1
    assert process_status(child)["State"][0] in "RSD"
    os.kill(child, signal.SIGKILL)
    assert not await done(sandbox.commands.kill(command.pid))


async def test_the_timeout_kills_a_command(sandbox):
    command = await done(sandbox.commands.run("sleep 600", background=True, timeout=3))
    with pytest.raises(TimeoutException):
        await done(command.wait())
    await eventually(lambda: not process_status(command.pid))


async def test_a_command_ends_though_what_it_left_behind_holds_its_output(agent):
    script = (
        "(for i in $(seq 600); do [ -e go ] && break; sleep 0.1; done; echo late && touch alive) & echo now"
    )
    assert (await agent.sdk().commands.run(script)).stdout == "now\n"
    (agent.home / "go").touch()
    await eventually((agent.home / "alive").exists)


async def test_a_terminal_is_resized_interrupted_reconnected_to_and_killed(agent, sandbox, kind):
    seen = []
    callback = {"on_data": seen.append} if kind == "async" else {}
    first = await done(sandbox.pty.create(PtySize(rows=10, cols=50), envs={"OWN": kind}, **callback))
    await done(first.disconnect())
    second = await done(sandbox.pty.connect(first.pid, **callback))
    await done(sandbox.pty.send_stdin(first.pid, b"stty size; sh -c 'touch busy-$OWN; exec sleep 600'\n"))
    await eventually((agent.home / f"busy-{kind}").exists)
    await done(sandbox.pty.resize(first.pid, PtySize(rows=30, cols=120)))
    await stream_input(sandbox.pty, kind, first.pid, [b"\x03", b"stty size; echo $PATH; exit 0\n"])
    await done(second.wait(**({} if callback else {"on_pty": seen.append})))
    assert b"30 120" in b"".join(seen) and b"/opt/image/bin:" in b"".join(seen)

    third = await done(sandbox.pty.create(PtySize(rows=10, cols=50), **callback))
    assert await done(sandbox.pty.kill(third.pid))
    with pytest.raises(CommandExitException):
        await done(third.wait())


async def test_a_tag_selects_a_process_for_sigterm_and_an_idle_stream_is_kept_alive(agent):
    message = shell("exec sleep 60") | {"tag": "mine"}
    async with agent.stream(START, message, **{"Keepalive-Ping-Interval": "1"}) as next_frame:
        assert "start" in (await next_frame())["event"]
        assert await next_frame() == {"event": {"keepalive": {}}}
        request = {"process": {"tag": "mine"}, "signal": "SIGNAL_SIGTERM"}
        assert await agent.call("process.Process/SendSignal", request) == (200, {})
        while "end" not in (event := (await next_frame())["event"]):
            pass
        assert (event["end"]["exitCode"], event["end"]["status"]) == (-1, "signal: terminated")
        assert await next_frame() == {}


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (b"", "no frame"),
        (frames.frame({"a": 1})[:-1], "ends inside a frame"),
        (frames.HEADER.pack(0, 2**31), "at most 4194304 bytes"),
        (frames.HEADER.pack(0, 2) + b"[]", "one JSON object"),
        ({}, "process.cmd is required"),
        ({"process": {"cmd": "no-such-program"}}, "cannot start no-such-program"),
        ({"process": {"cmd": "true", "args": ["\0"]}}, "process.args must hold only text"),
        ({"process": {"cmd": "true"}, "pty": {"size": {"cols": 70000}}}, "pty.size.cols must be from 0"),
    ],
)
async def test_a_bad_start_is_refused_with_its_cause(agent, message, complaint):
    async with agent.stream(START, message) as next_frame:
        error = (await next_frame())["error"]
    assert error["code"] == "invalid_argument" and complaint in error["message"]


async def test_a_slow_reader_holds_back_endless_output_and_loses_none(tmp_path):
    with initialised_agent(tmp_path) as agent:
        async with agent.stream(START, shell("exec seq inf")) as next_frame:
            pid = (await next_frame())["event"]["start"]["pid"]
            await standstill(Path(f"/proc/{pid}/io").read_text)
            output = bytearray()
            while len(output) < 30 * 2**20:
                output += base64.b64decode((await next_frame())["event"]["data"]["stdout"])
        assert output.startswith(b"1\n2\n") and int(output.rsplit(b"\n", 2)[1]) == output.count(b"\n")
        assert agent.peak_mebibytes() < 50


async def test_a_stalled_reader_is_dropped_so_that_the_command_goes_on(tmp_path):
    with initialised_agent(tmp_path, "--stall-seconds", "0.3") as agent:
        async with agent.stream(START, shell("head -c 100000000 /dev/zero && touch finished")):
            await eventually((agent.home / "finished").exists)


async def test_commands_run_side_by_side_and_leave_no_file_open(tmp_path):
    with initialised_agent(tmp_path) as agent:
        before = agent.open_files()

        async def run(number):
            message = shell(f"printf {number}") | ({"pty": {}} if number % 2 else {})
            async with agent.stream(START, message) as next_frame:
                await next_frame()
                (output,) = (await next_frame())["event"]["data"].values()
                assert (await next_frame())["event"]["end"]["exitCode"] == 0
            return int(base64.b64decode(output))

        assert await asyncio.gather(*map(run, range(40))) == list(range(40))
        await eventually(lambda: agent.open_files() <= before)


@pytest.mark.system
async def test_the_number_of_commands_is_limited(tmp_path):
    with initialised_agent(tmp_path) as agent:
        for _ in range(256):
            async with agent.stream(START, shell("exec sleep 60")) as next_frame:
                assert "start" in (await next_frame())["event"]
        async with agent.stream(START, shell("true")) as next_frame:
            assert (await next_frame())["error"]["code"] == "resource_exhausted"


async def test_user_means_the_default_where_there_is_no_such_account(agent, sandbox):
    has_account = any(account.pw_name == "user" for account in pwd.getpwall())
    result = await done(sandbox.commands.run("id -un", user="user"))
    assert result.stdout.strip() == ("user" if has_account and os.geteuid() == 0 else OWN_NAME)
    with pytest.raises(AuthenticationException, match="no user 'no-such'"):
        await done(sandbox.commands.run("true", user="no-such"))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
async def test_root_acts_as_the_named_user(agent):
    sandbox, folder = agent.sdk(), Path(tempfile.mkdtemp())
    try:
        result = await sandbox.commands.run("id -unr; id -G > /dev/stdout", user="nobody")
        assert result.stdout.split() == ["nobody", str(pwd.getpwnam("nobody").pw_gid)]
        await sandbox.files.write(f"{folder}/new/file", "x", user="nobody")
        assert [path.owner() for path in (folder, folder / "new", folder / "new/file")] == [
            "root",
            *["nobody"] * 2,
        ]
    finally:
        shutil.rmtree(folder)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
@pytest.mark.parametrize("confined_by", ["", "runtime"])
async def test_root_runs_what_the_user_installed_only_if_that_user_has_sudo(tmp_path, confined_by):
    os.chown(tmp_path, pwd.getpwnam("nobody").pw_uid, -1)
    path = f"{tmp_path}/bin:.:/usr/bin:/bin"
    settings = {"USER": "nobody", "SUDOERS_FILE": str(tmp_path / "sudoers"), "CONFINED_BY": confined_by}
    env = {f"SANDFLEET_AGENT_{name}": value for name, value in settings.items()}
    with initialised_agent(tmp_path, PATH=path, NODE_PATH=f"{tmp_path}/lib", **env) as agent:
        for user, is_kept in (("nobody", True), ("root", bool(confined_by))):
            found = (await agent.sdk().commands.run("echo :$PATH:$NODE_PATH", user=user, cwd="/")).stdout
            parts = (f"{tmp_path}/bin", f"{tmp_path}/lib", ":.:", ":/usr/bin:")
            assert [part in found for part in parts] == [is_kept, is_kept, is_kept, True], found
