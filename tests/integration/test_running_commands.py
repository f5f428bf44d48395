"""Commands and files through our own clients, and `sandfleet exec`, `shell` and `cp`."""

import asyncio
import fcntl
import os
import pty
import struct
import termios

import pytest

from sandfleet.client import Client, Code, CommandResult, SandfleetError
from tests.support.agent_pools import agent_spec, claim
from tests.support.agents import done
from tests.support.waiting import eventually


@pytest.fixture
async def world(live_world):
    await live_world.apply_pool(0, **agent_spec())
    return live_world


@pytest.fixture
async def sandbox(world):
    return await claim(world, id="job")


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_the_client_runs_commands_and_moves_files(world, sandbox, kind, tmp_path):
    with Client(world.stack.nats_url, owner=world.owner) as client:
        box = client.get(sandbox.id) if kind == "sync" else sandbox
        files, big, chunks = box.files, os.urandom(3 << 20), []

        ran = await done(box.run("echo $A; pwd >&2; exit 3", env={"A": "b"}, cwd="/usr"))
        assert ran == CommandResult(3, "b\n", "/usr\n")
        assert (await done(box.run(["echo", "$A; *"]))).stdout == "$A; *\n"
        assert (await done(box.run(["cat"], stdin=big, on_stdout=chunks.append))).stdout == ""
        assert b"".join(chunks) == big
        assert (await done(box.run(["true"], stdin=big))).exit_code == 0

        await done(files.write("a b/é&c", big))
        await done(files.download("a b/é&c", tmp_path / "copy"))
        await done(files.upload(tmp_path / "copy", "a b/again"))
        await done(files.move("a b/again", "moved"))
        assert await done(files.read("moved")) == big
        assert [(each.name, each.size) for each in await done(files.list("a b"))] == [("é&c", len(big))]
        assert [await done(files.make_directory("new")) for _ in range(2)] == [True, False]
        assert (await done(files.stat("new"))).is_directory
        await done(files.remove("a b"))
        assert not await done(files.exists("a b"))

        for code, call in [
            (Code.TIMEOUT, lambda: box.run("sleep 60", timeout_seconds=0.2)),
            (Code.INVALID, lambda: box.run("true", cwd="/no/such")),
            (Code.INVALID, lambda: box.run("true", timeout=1)),
            (Code.INVALID, lambda: files.write("moved\udcff", "")),
            (Code.NOT_FOUND, lambda: files.download("missing", tmp_path / "copy")),
        ]:
            with pytest.raises(SandfleetError) as failed:
                await done(call())
            assert failed.value.code == code, failed.value
        assert [path.read_bytes() for path in tmp_path.iterdir()] == [big]

        await done(box.release())
        with pytest.raises(SandfleetError, match=r"wrong_state.*it has ended"):
            await done(box.run("true"))


@pytest.mark.system
async def test_exec_passes_streams_and_the_exit_code_and_an_interrupt_kills_the_command(world, sandbox):
    script = 'cat; echo "$A $1" >&2; exit 7'
    command = ("exec", "-i", "-e", "A=b", "--claim", "job", "--", "sh", "-c", script, "sh", "-x *")
    piped = await world.spawn("sandfleet", *command, stdin=asyncio.subprocess.PIPE)
    waiting = await world.spawn("sandfleet", "exec", sandbox.id, "--", "sh", "-c", "echo $$; exec sleep 600")
    bare = ("exec", sandbox.id, "-e", "A=b", "sh", "-c", 'echo "$A $*"', "sh", "-i", "--", "--help")

    assert await world.run("sandfleet", *bare) == "b -i -- --help\n"
    assert (*await piped.communicate(b"\xff\0in"), piped.returncode) == (b"\xff\0in", b"b -x *\n", 7)
    pid = int(await waiting.stdout.readline())
    waiting.terminate()
    assert await waiting.wait() == 130

    async def is_gone():
        return (await sandbox.run(f"kill -0 {pid}")).exit_code

    await eventually(is_gone)


@pytest.mark.system
async def test_shell_has_the_terminals_size_and_the_images_path_and_gives_the_terminal_back(world, sandbox):
    ours, theirs = pty.openpty()
    try:
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 31, 91, 0, 0))
        before, shown = termios.tcgetattr(theirs), bytearray()
        asyncio.get_running_loop().add_reader(ours, lambda: shown.extend(os.read(ours, 4096)))
        shell = await world.spawn("sandfleet", "shell", sandbox.id, stdin=theirs, stdout=theirs)
        await eventually(lambda: termios.tcgetattr(theirs) != before)

        os.write(
            ours, b'stty size; [ -z "$SANDFLEET_PATH" ] && python3 -c "import sandfleet"; exit $((5 + $?))\r'
        )

        assert await shell.wait() == 5, await shell.stderr.read()
        await eventually(lambda: b"31 91" in shown)
        assert termios.tcgetattr(theirs) == before
    finally:
        asyncio.get_running_loop().remove_reader(ours)
        os.close(ours)
        os.close(theirs)


async def test_cp_copies_a_tree_both_ways_and_follows_no_link(world, sandbox, tmp_path):
    tree, back = tmp_path / "tree", tmp_path / "back"
    (tree / "empty").mkdir(parents=True)
    back.mkdir()
    (tree / "-run me").write_text("#!/bin/sh\necho ran")
    (tree / "-run me").chmod(0o755)
    (tree / "link").symlink_to(tmp_path)

    await world.run("sandfleet", "cp", str(tree), f"{sandbox.id}:")
    assert (await sandbox.run("ln -s /usr tree/theirs; chmod -R go= tree; tree/-run*")).stdout == "ran\n"
    _, missing = await asyncio.gather(
        world.run("sandfleet", "cp", "--claim", "job", ":tree", str(back)),
        world.run("sandfleet", "cp", f"{sandbox.id}:missing", str(back), expect=1),
    )

    assert {str(path.relative_to(back)) for path in back.rglob("*")} == {"tree", "tree/empty", "tree/-run me"}
    assert os.access(back / "tree" / "-run me", os.X_OK)
    assert [path for path in back.rglob("*") if path.stat().st_mode & 0o077] == []
    assert "not_found" in missing
