"""The agent saves what changed in a sandbox's files, and restores it into another."""

import asyncio
import os
import shutil
import signal
import stat
import tempfile
import uuid
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from random import Random

import pytest
from aiohttp import web
from e2b import PtySize

from sandfleet.agent.snapshots import records
from sandfleet.devstack.programs import NOBODY
from sandfleet.envd import caller, frames, snapshots
from sandfleet.envd.caller import AgentRefused, AgentTooOld, AgentUnavailable
from sandfleet.envd.identity import Identity
from sandfleet.envd.signing import SIGNATURE_HEADER
from tests.support import file_trees
from tests.support.agents import HOST, POD_UID, SECRET, SIGNER, TOKEN, process_status, running_agent
from tests.support.file_trees import describe
from tests.support.intermediaries import serving
from tests.support.snapshot_agents import UNPRIVILEGED, Box
from tests.support.waiting import eventually, eventually_equal

SEED = int(os.environ.get("SANDFLEET_TEST_SEED", 0))
system = pytest.mark.system


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    with Box(tmp_path_factory.mktemp("target")) as box:
        yield box


@pytest.fixture
async def box(tmp_path):
    with Box(tmp_path / "source") as box:
        await box.agent.initialise()
        yield await box.ready()


@pytest.mark.parametrize("seed", [SEED, pytest.param(SEED + 1, marks=system)])
async def test_g12_random_edits_are_restored_whole_and_saved_again_from_there(tmp_path, seed):
    launcher = () if seed % 2 else UNPRIVILEGED

    def fill(root):
        for number in range(8):
            (top := root / f"image-{number}").mkdir()
            file_trees.edit(top, Random(f"image {seed} {number}"), 40)
        file_trees.give_attributes(root)

    def change(tops, random):
        for top in tops:
            file_trees.edit(top, random, random.choice([3, 10, 40]))
            file_trees.edit_attributes(top, random, owners=os.geteuid() == 0 and not launcher)

    first, second, third = (Box(tmp_path / name, fill, launcher) for name in "123")
    random = Random(seed)
    with first, second, third:
        await asyncio.gather(first.ready(), second.ready())
        change([first.home, first.tmp, *(first.root / f"image-{n}" for n in range(5))], random)
        expected = describe(first.root)
        snapshot = await first.save()
        assert describe(first.root) == expected
        for _ in range(2):  # A repeat is harmless.
            await second.restore(snapshot)
            assert describe(second.root) == expected

        change([second.root / "image-5", second.root / "image-6"], random)
        await third.restore(await second.save())
        assert describe(third.root) == describe(second.root)


@system
async def test_a_restarted_agent_saves_only_changes_and_knows_a_moved_folder(tmp_path):
    def fill(root):
        for name in ("one", "two"):
            (root / name / "inner").mkdir(parents=True)
            (root / name / "inner/file").write_text(name)
        (root / "large").write_bytes(Random(0).randbytes(2**20))
        file_trees.give_attributes(root)

    with Box(tmp_path / "1", fill) as source, Box(tmp_path / "2", fill) as fresh:
        await source.ready()
        for old, new in (("one", "between"), ("two", "one"), ("between", "two")):
            (source.root / old).rename(source.root / new)
        source.agent.process.kill()
        source.start()
        snapshot = await source.save()
        assert len(snapshot) < 2000
        await fresh.restore(snapshot)
        assert describe(fresh.root) == describe(source.root)

        (fresh.root / "large").unlink()
        with pytest.raises(AgentRefused, match=r"builds on '.*/large', which this sandbox lacks"):
            await fresh.restore(snapshot)
        shutil.rmtree(source.state)  # Without the record of the folders, those that changed are saved whole.
        (fresh.root / "large").write_bytes((source.root / "large").read_bytes())
        (source.root / "one").rename(source.root / "three")
        await fresh.restore(await source.save())
        assert describe(fresh.root / "three") == describe(source.root / "three") != {}
        source.marker.unlink()
        with pytest.raises(AgentRefused, match="the baseline is lost"):
            await source.save()


async def test_what_belongs_to_the_agent_or_the_claim_is_left_out(box, target):
    async with box.agent.stream(
        "process.Process/Start", {"process": {"cmd": "true"}, "id": uuid.uuid4().hex}
    ) as read:
        await read()
    assert list(box.home.glob(".sandfleet/command-ids-*"))
    for folder in (box.root / "csi/driver", box.tmp / ".sandfleet-kabcd_123"):
        folder.mkdir(parents=True)
    for file in (
        "etc/sudo-rule",
        "csi/driver/data",
        "tmp/.sandfleet-0123456789ab.new",
        "tmp/mine",
        "home/mine",
    ):
        (box.root / file).touch()
    (box.home / "mounted").symlink_to(box.root / "csi/driver")
    os.mknod(box.tmp / "server", stat.S_IFSOCK)
    (target.root / "etc/sudo-rule").write_text("its own")

    def names():
        return {str(path.relative_to(target.root)) for path in file_trees.entries(target.root)}

    await target.restore(await box.save(volumes=False))
    assert names() == {"etc", "etc/sudo-rule", "home", "tmp", "tmp/mine"}
    await target.restore(snapshot := await box.save())
    in_home = {"home/mine", "home/.sandfleet", "home/.sandfleet/.gitignore"}
    assert names() == {"etc", "etc/sudo-rule", "home", "tmp", "tmp/mine", *in_home}
    assert (target.root / "etc/sudo-rule").read_text() == "its own"
    plain = records.zstd.decompress(snapshot)
    assert TOKEN.encode() not in plain and SECRET.encode() not in plain


@system
async def test_folders_deeper_than_a_path_can_be_are_saved_up_to_the_limit(box, tmp_path):
    deepen = "import os\nfor _ in range({}): os.makedirs('deep', exist_ok=True); os.chdir('deep')"
    commands = box.agent.sdk().commands
    try:
        await commands.run(f'python3 -c "{deepen.format(records.MAX_DEPTH)}"')
        with Box(tmp_path / "fresh") as fresh:
            await fresh.restore(await box.save())
            found = await commands.run(f"find {fresh.home} -name deep -printf x")
            assert len(found.stdout) == records.MAX_DEPTH
        await commands.run(f'python3 -c "{deepen.format(records.MAX_DEPTH + 1)}"')
        with pytest.raises(AgentRefused, match=f"is over {records.MAX_DEPTH} folders deep"):
            await box.save()
    finally:
        await commands.run(f"rm -rf deep {tmp_path}/fresh/root/home/deep")


@system
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's files")
async def test_g12_an_agent_without_privilege_restores_all_that_it_saves(tmp_path):
    def fill(root):
        (root / "closed").mkdir(0o700)
        for folder in ("package", "team", "home/cache", "volume.mount"):
            (root / folder).mkdir(parents=True)
        grouped = ("profile", "rc", "edited", "package/module", "home/cache/old")
        theirs = ("etc/shared", "etc/fixed", "tool", "package/theirs")
        for name in (*grouped, *theirs, "file.mount"):
            (root / name).write_text(name)
        # As in the stock images, whose user is not in the group of its own files.
        for name in (*grouped, "package", "team", "home/cache"):
            os.chown(root / name, -1, NOBODY)
        for name in (*theirs, "closed", "etc", "volume.mount"):
            os.chown(root / name, NOBODY, NOBODY)
        for name, mode in {"etc/shared": 0o666, "tool": 0o6755, "team": 0o2775}.items():
            (root / name).chmod(mode)

    def contents(root):
        return {each.relative_to(root): each.is_file() and each.read_text() for each in root.rglob("*")}

    with Box(tmp_path / "1", fill, UNPRIVILEGED) as source, Box(tmp_path / "2", fill, UNPRIVILEGED) as fresh:
        await source.ready()
        root = source.root
        for old in ("rc", "edited", "tool", "package"):
            (root / old).rename(root / f"{old}.moved")
        for name in ("etc/shared", "profile", "edited.moved", "file.mount"):
            (root / name).write_text("edit")
        (root / "team/new").mkdir()
        shutil.rmtree(fresh.home / "cache")  # The source's volume is older than its container.
        (fresh.root / "volume.mount").chmod(0o775)  # As in another cluster.
        for _ in range(2):
            await fresh.restore(await source.save())
            assert contents(fresh.root) == contents(root)
        assert describe(fresh.root)["profile"] == describe(root)["profile"]
        assert stat.S_IMODE((fresh.root / "tool.moved").stat().st_mode) == 0o755
        await fresh.save()

        (root / "etc/fixed").write_text("by its owner")
        with pytest.raises(AgentRefused, match="/fixed' belongs to user"):
            await source.save()
        (root / "etc/fixed").unlink()
        (root / "closed/new").touch()
        with pytest.raises(AgentRefused, match=r"cannot read '.*/closed': Permission denied"):
            await source.save()


def state(pid):
    return process_status(pid).get("State", "?")[0]


@asynccontextmanager
async def held_save(box):
    """One that has begun, and cannot end until it is read."""
    (box.tmp / "large").write_bytes(os.urandom(2**20) * 40)
    async with box.agent.connect() as agent, aclosing(agent.save(SIGNER, volumes=True)) as pieces:
        await anext(pieces)
        yield pieces


def worker_of(box):
    pid = box.agent.process.pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return next(int(each) for each in children if b"snapshots" in Path(f"/proc/{each}/cmdline").read_bytes())


@pytest.fixture
async def sleepers(box):
    """One that runs, and one that the user has stopped."""
    started = await box.agent.sdk().commands.run(
        "for _ in 1 2; do setsid sleep 200 &>/dev/null & echo $!; done"
    )
    running, stopped = map(int, started.stdout.split())
    await eventually_equal(lambda: [process_status(pid)["Name"] for pid in (running, stopped)], ["sleep"] * 2)
    os.kill(stopped, signal.SIGSTOP)
    await eventually_equal(lambda: state(stopped), "T")
    yield running, stopped
    for pid in (running, stopped):
        os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize(
    "ending",
    ["read", *(pytest.param(each, marks=system) for each in ("reader gone", "worker", "agent", "both"))],
)
async def test_g12_processes_stand_still_and_go_on_however_the_save_ends(box, sleepers, ending):
    running, stopped = sleepers
    async with held_save(box) as pieces:
        assert state(running) == "T"
        worker = worker_of(box)
        if ending == "read":
            write = asyncio.create_task(box.agent.sdk().files.write("late", "text"))
            await asyncio.wait([write], timeout=0.2)
            assert not (box.home / "late").exists()
            async for _ in pieces:
                pass
            await write
        elif ending != "reader gone":
            if ending == "both":
                box.agent.process.send_signal(signal.SIGSTOP)
            for pid in {"worker": [worker], "agent": [box.agent.process.pid]}.get(
                ending, [worker, box.agent.process.pid]
            ):
                os.kill(pid, signal.SIGKILL)
            with pytest.raises(AgentRefused if ending == "worker" else AgentUnavailable):
                async for _ in pieces:
                    pass
    if ending == "both":
        assert state(running) == "T"
        box.start()
    await eventually_equal(lambda: state(running), "S")
    assert state(stopped) == "T"


@system
async def test_g12_processes_go_on_when_the_reader_stalls(tmp_path):
    with Box(tmp_path, launcher=("env", "SANDFLEET_AGENT_STALL_SECONDS=0.5")) as box:
        await box.agent.initialise()
        sleeper = await box.agent.sdk().commands.run("exec sleep 200", background=True)
        async with held_save(box) as pieces:
            await eventually_equal(lambda: state(sleeper.pid), "S")
            with pytest.raises(AgentUnavailable, match="before the snapshot was whole"):
                async for _ in pieces:
                    pass
        await sleeper.disconnect()


@system
async def test_a_shell_does_not_notice_that_its_job_stood_still(box):
    sandbox, shown = box.agent.sdk(), bytearray()
    terminal = await sandbox.pty.create(PtySize(24, 80), shown.extend)
    await sandbox.pty.send_stdin(
        terminal.pid, b"sh -c 'touch began; read line; echo got-$line'; echo code-$?\n"
    )
    await eventually((box.home / "began").exists)
    for _ in range(3):
        await box.save()
    await sandbox.pty.send_stdin(terminal.pid, b"it\n")
    await eventually(lambda: b"got-it" in shown and b"code-0" in shown)
    assert b"Stopped" not in shown
    await terminal.kill()


def stream(*steps, tree="/tmp"):
    """Each step is a method of the writer, and its arguments."""
    with tempfile.TemporaryFile() as file:
        out = records.Writer(file.fileno())
        for method, *arguments in (
            ("record", records.TREE, tree),
            ("record", records.UNCHANGED_FOLDER),
            *steps,
        ):
            getattr(out, method)(*arguments)
        out.record(records.END)
        out.finish()
        file.seek(0)
        return file.read()


def entry(kind, name):
    return ("record", kind, name), ("attributes", Path(__file__).stat(), {})


def hard_link(target):
    return ("record", records.HARD_LINK, "link"), ("text", target)


async def test_g12_a_damaged_or_hostile_stream_is_refused_and_changes_nothing_outside(target):
    (outside := target.directory / "outside").mkdir()
    (outside / "secret").write_text("kept")
    before = describe(outside)
    good = stream(*entry(records.FILE, "a"), ("pair", 0, 5000), ("data", os.urandom(5000)), ("pair", 5000, 0))
    way_out = (*entry(records.SYMLINK, "out"), ("text", str(outside)))
    cases = [
        (b"", "cut short"),
        (b"not a snapshot" * 10**6, "damaged"),
        (records.zstd.compress(bytes(100)), "no snapshot"),
        (good[:-1], "cut short"),
        (good[:2000] + bytes([good[2000] ^ 1]) + good[2001:], "checksum"),
        (good + b"more", "goes on after its end"),
        (stream(tree=str(outside)), "volume .* which this sandbox lacks"),
        (stream(*entry(records.FOLDER, "..")), "not the name of an entry"),
        (stream(*way_out, *entry(records.FILE, "out/secret")), "not the name of an entry"),
        (stream(*way_out, ("record", records.UNCHANGED_FOLDER, "out")), "which this sandbox lacks"),
        (stream(*way_out, *hard_link("out/secret")), "no folder"),
        (stream(*hard_link("../../outside/secret")), "not the name of an entry"),
        (stream(*entry(records.FOLDER, "csi"), tree="/"), "a mount or the agent's own"),
        (stream(*entry(records.FILE, "n" * 60000)), "File name too long"),
        (stream(*entry(records.SYMLINK, "a"), ("data", b"\xff" * 4)), "has over 1048576 bytes"),
        (stream(*entry(records.FILE, "a"), ("pair", 2**64 - 1, 0)), "out of range"),
        (stream(("record", 99, "a")), "unknown kind"),
    ]
    for snapshot, message in cases:
        with pytest.raises(AgentRefused, match=message):
            await target.restore(snapshot)
    await target.restore(stream(*way_out, *entry(records.FOLDER, "out"), ("record", records.END)))
    assert describe(outside) == before

    async def wrong_at_its_end():
        yield good
        raise LookupError("the digest is wrong")

    with pytest.raises(LookupError):
        await target.restore(wrong_at_its_end())
    await target.restore(good)


async def test_only_a_request_signed_for_this_run_of_this_pod_is_served(box, target):
    async with box.agent.connect() as connection:
        boot = connection.identity.boot

    async def status(agent, path, pod_uid=POD_UID, query="volumes=true"):
        signature = SIGNER.sign(path, pod_uid, snapshots.signed_text(boot, query))
        async with agent.http() as http:
            return (await http.post(f"{path}?volumes=true", headers={SIGNATURE_HEADER: signature})).status

    assert await status(box.agent, snapshots.SAVE_PATH) == 200
    for path in (snapshots.SAVE_PATH, snapshots.RESTORE_PATH):
        assert await status(target.agent, path) == 401
        assert await status(box.agent, path, pod_uid="another") == 401
        assert await status(box.agent, path, query="volumes=false") == 401
        async with box.agent.http() as with_token:
            assert (await with_token.post(path)).status == 401


@system
async def test_an_agent_that_is_not_told_its_sandbox_takes_no_snapshot(tmp_path):
    with running_agent(tmp_path) as agent:
        async with agent.connect() as connection:
            with pytest.raises(AgentRefused, match="has no snapshots: the agent was not told"):
                await anext(connection.save(SIGNER, volumes=True))


@pytest.mark.parametrize(
    ("has_routes", "answer", "error", "message"),
    [
        (False, b"", AgentTooOld, "from a release without snapshots"),
        (
            True,
            frames.HEADER.pack(snapshots.DATA_FLAG, 1) + b"x",
            AgentUnavailable,
            "before the snapshot was",
        ),
        (True, frames.HEADER.pack(snapshots.DATA_FLAG, 2**31), AgentRefused, "is not a snapshot"),
        (True, frames.end_frame("internal", "two\nlines"), AgentRefused, "files: two lines"),
    ],
)
async def test_g12_a_save_fails_unless_the_agent_says_that_it_is_whole(has_routes, answer, error, message):
    async def pretend(_):
        return web.Response(body=answer, headers=Identity(POD_UID, "b", True, snapshots=has_routes).headers())

    async with serving(pretend) as port, caller.connect(HOST, POD_UID, port=port) as agent:
        with pytest.raises(error, match=message):
            async for _ in agent.save(SIGNER, volumes=True):
                pass
