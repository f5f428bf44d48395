"""Real clients of E2B's API, from their published packages: the JavaScript SDKs, the CLI and frameworks."""

import asyncio
import json
import os
import pty
import shlex
import shutil
import sys
import termios
from functools import partial

import e2b
import pytest

from sandfleet.devstack.host_ports import HOST_NAME
from sandfleet.devstack.which import which
from tests.clients.harness import INSPECT
from tests.support.agent_pools import agent_spec
from tests.support.client_network import SCRIPTS, ClientNetwork, environment_of
from tests.support.sample_project import assert_whole_session, serving_sample_project
from tests.support.waiting import eventually

pytestmark = pytest.mark.system

FRAMEWORKS = sorted(path.parent.name for path in SCRIPTS.glob("*/requirements.in"))
JAVASCRIPT_SUITES = sorted(path.name for path in SCRIPTS.glob("javascript/*.test.mjs"))


@pytest.fixture
async def project(e2b_world):
    with serving_sample_project("127.0.0.1", seen_as=HOST_NAME) as served:
        e2b_world.stack.open_host_ports([served.port])
        yield served


@pytest.fixture
async def world(e2b_world, project):
    for template in ("base", "code-interpreter-v1"):
        await e2b_world.apply_pool(0, template, **agent_spec(template))
    return e2b_world


@pytest.fixture
async def network(world, tmp_path):
    async with ClientNetwork(world, tmp_path) as network:
        yield network


@pytest.fixture(scope="session")
def node():
    return which("node")


@pytest.fixture
def cli(node):
    return node, environment_of("javascript") / "node_modules" / ".bin" / "e2b"


async def sandbox_ids():
    return [each.sandbox_id for each in await e2b.AsyncSandbox.list().next_items()]


async def test_one_script_clones_installs_tests_across_a_restart_previews_and_charts(world, project):
    old, stack = world.stack.pid("gateway"), str(world.stack.directory)
    world.restart_afterwards("gateway")
    stop, start = (
        shlex.join([sys.executable, "-m", "sandfleet.cli", "dev", verb, "gateway", "--dir", stack])
        for verb in ("stop", "start")
    )
    command = project.session_command(f"kill -KILL {old} && {stop} && {start}")

    session = await world.spawn(*command, env=os.environ)
    out, err = await session.communicate()

    assert session.returncode == 0, (out + err).decode()
    assert_whole_session(out.decode())
    assert world.stack.pid("gateway") != old
    assert await sandbox_ids() == []


@pytest.mark.parametrize("framework", FRAMEWORKS)
async def test_a_frameworks_agent_works_in_a_sandbox(network, project, framework):
    for script in (SCRIPTS / "harness.py", SCRIPTS / framework / "agent.py"):
        shutil.copy(script, network.home)
    agent = await network.spawn(
        *(environment_of(framework) / "bin" / "python", "agent.py"),
        variables={"INDEX_URL": project.index_url},
        stdin=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        limit=1 << 24,
    )

    try:
        await agent.stdout.readuntil(f"\n{INSPECT}\n".encode())
    except asyncio.IncompleteReadError as ended:
        pytest.fail(ended.partial.decode(), pytrace=False)
    [sandbox_id] = await sandbox_ids()
    sandbox = await e2b.AsyncSandbox.connect(sandbox_id)
    assert (await sandbox.files.read("/home/user/answer.txt")).strip() == "42"

    output, _ = await agent.communicate(b"\n")
    assert agent.returncode == 0, output.decode()
    assert await sandbox_ids() == []


@pytest.mark.parametrize("suite", JAVASCRIPT_SUITES)
async def test_the_javascript_sdks(network, node, suite):
    for script in SCRIPTS.glob("javascript/*.mjs"):
        shutil.copy(script, network.home)
    (network.home / "node_modules").symlink_to(environment_of("javascript") / "node_modules")

    # After a refused cell, the SDK leaves a timer running for a minute.
    report, _ = await network.outputs(node, "--test", "--test-force-exit", "--test-reporter=spec", suite)

    assert " fail 0\n" in report and " pass 0\n" not in report, report
    assert await sandbox_ids() == []


async def test_e2bs_cli_creates_inspects_uses_pauses_and_kills_a_sandbox(network, cli):
    outputs = partial(network.outputs, *cli, "sandbox")

    async def output(*arguments, **options):
        return (await outputs(*arguments, **options))[0]

    async def lines(*arguments):
        return [
            json.loads(line) for line in (await output(*arguments, "--format", "json")).splitlines() if line
        ]

    sandbox_id = (await output("create", "--detach", "--timeout", "600")).strip()
    assert await sandbox_ids() == [sandbox_id]
    assert sandbox_id in await output("list")
    assert json.loads(await output("info", sandbox_id, "--format", "json"))["templateId"] == "base"

    script = "cat > kept; echo $(id -un) $WORD $(wc -c < kept); echo oops >&2; exit 3"
    out, err = await outputs("exec", "-e", "WORD=a", sandbox_id, script, stdin=bytes(200_000), expect=3)
    assert (out, err.startswith("oops\n")) == ("user a 200000\n", True)
    pid = int((await outputs("exec", "--background", sandbox_id, "sleep", "600"))[1])
    sandbox = await e2b.AsyncSandbox.connect(sandbox_id)
    assert [each.pid for each in await sandbox.commands.list()] == [pid]
    assert any("sleep 600" in json.dumps(entry) for entry in await lines("logs", sandbox_id))
    assert (await lines("metrics", sandbox_id))[-1]["memTotal"] > 0

    assert "Created snapshot snap-" in await output("snapshot", "create", sandbox_id, "--name", "mine")
    (listed,) = json.loads(await output("snapshot", "list", sandbox_id, "--format", "json"))
    assert listed["names"][0].endswith("/mine:default")
    await output("snapshot", "delete", listed["snapshotId"])
    assert await e2b.AsyncSandbox.list_snapshots().next_items() == []

    assert "has been paused" in await output("pause", sandbox_id)
    assert sandbox_id in await output("list", "--state", "paused")
    assert "has been resumed" in await output("resume", sandbox_id)
    assert (await sandbox.files.get_info("kept")).size == 200_000

    follower = await network.spawn(*cli, "sandbox", "logs", "--follow", sandbox_id)
    await sandbox.commands.run("true followed")
    await follower.stdout.readuntil(b"true followed")
    assert "has been killed" in await output("kill", sandbox_id)
    assert await sandbox_ids() == []
    out, err = await follower.communicate()
    assert follower.returncode == 0, (out + err).decode()
    assert "wasn't found" in (await outputs("info", sandbox_id, expect=1))[1]


async def test_e2bs_cli_builds_lists_and_deletes_a_template(network, cli):
    outputs = partial(network.outputs, *cli, "template")
    (network.home / "Dockerfile").write_text("FROM python:3.12\nRUN echo $((6*7))nd step\n")

    assert "42nd step" in (await outputs("create", "mine", "--memory-mb", "512"))[0]

    listed = json.loads((await outputs("list", "--format", "json"))[0])
    assert [each["aliases"] for each in listed] == [["base"], ["code-interpreter-v1"], ["mine"]]
    assert (listed[-1]["memoryMB"], listed[-1]["buildStatus"]) == (512, "ready")
    assert "public templates" in (await outputs("publish", "mine", "--yes", expect=1))[1]
    await outputs("delete", "mine", "--yes")
    assert not await e2b.AsyncTemplate.exists("mine")


async def test_e2bs_cli_opens_a_terminal_in_a_new_sandbox_which_ends_with_it(network, cli):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (31, 91))
    os.set_blocking(ours, False)
    shown = bytearray()

    def shows(text):
        shown.extend(terminal.read() or b"")
        assert text in shown, shown.decode()
        return True

    with os.fdopen(ours, "r+b", 0) as terminal, os.fdopen(theirs, "r+b", 0) as device:
        process = await network.spawn(*cli, "sandbox", "create", stdin=device, stdout=device, stderr=device)
        await eventually(lambda: shows(b"$ "))
        terminal.write(b"echo $(id -un) $(stty size); exit\r")
        await eventually(lambda: shows(b"user 31 91") and shows(b"Closing terminal connection"))
        assert await process.wait() == 0

    async def has_ended():
        return not await sandbox_ids()

    await eventually(has_ended)
