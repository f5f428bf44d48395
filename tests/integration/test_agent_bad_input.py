"""An upload that fails leaves the old file whole, and no input costs the agent much."""

import gzip
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from e2b import InvalidArgumentException

from tests.support.agents import TOKEN, initialised_agent
from tests.support.bad_input import DEEP_FOLDER, assert_takes_no_bad_input, head, make_deep, raw_connection
from tests.support.waiting import eventually, eventually_equal

FORM = {"Content-Type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="%s"\r\n\r\nnew\r\n'
MAX_FILE_BYTES = 2**20


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with initialised_agent(tmp_path_factory.mktemp("agent")) as agent:
        caps = {
            resource.RLIMIT_DATA: 512 * 2**20,
            resource.RLIMIT_NOFILE: 256,
            resource.RLIMIT_FSIZE: MAX_FILE_BYTES,
        }
        for kind, cap in caps.items():
            resource.prlimit(agent.process.pid, kind, (cap, cap))
        yield agent


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "file").write_text("old")
    return path


@pytest.fixture
def other_file_system():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        yield Path(directory)
        subprocess.run(["rm", "-rf", f"{directory}/moved"], check=True)


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["file", "absent"])
async def test_an_upload_that_breaks_off_changes_nothing(agent, old, name):
    async with raw_connection(agent.url) as (_, writer):
        target = f"/files?path={old.parent}/{name}"
        writer.write(head("POST", target, X_Access_Token=TOKEN, Content_Length=10**6) + b"x" * 500_000)
        await eventually(lambda: any(path.stat().st_size > 3 for path in old.parent.iterdir()))
        assert old.read_text() == "old"

    await eventually_equal(lambda: contents(old.parent), {"file": "old"})


REFUSED = {
    "not gzip": (b"new", {"Content-Encoding": "gzip"}),
    "gzip cut short": (gzip.compress(os.urandom(9000))[:-100], {"Content-Encoding": "gzip"}),
    "unknown encoding": (b"new", {"Content-Encoding": "lzma"}),
    "form cut short": (PART % b"a", FORM),
    "two files for one path": (PART % b"a" + PART % b"b" + b"--b--\r\n", FORM),
    "metadata that does not fit": (b"new", {f"X-Metadata-{'k' * 300}": "v"}),
    "no room": (gzip.compress(bytes(2 * MAX_FILE_BYTES)), {"Content-Encoding": "gzip"}),
}


@pytest.mark.parametrize(("body", "headers"), REFUSED.values(), ids=REFUSED)
async def test_an_upload_that_is_refused_changes_nothing(agent, old, body, headers):
    async with agent.http() as http, http.post(f"/files?path={old}", data=body, headers=headers) as answer:
        assert answer.status in (400, 415)
    assert contents(old.parent) == {"file": "old"}


async def test_one_refused_file_leaves_the_others_of_its_upload_alone(agent, old):
    with pytest.raises(InvalidArgumentException, match="directory"):
        await agent.sdk().files.write_files(
            [{"path": str(path), "data": "new"} for path in (old, old.parent)]
        )
    assert contents(old.parent) == {"file": "old"}


async def test_a_replaced_file_keeps_its_links_owner_and_attributes(agent, old, tmp_path):
    files = agent.sdk().files
    (tmp_path / "soft").symlink_to("file")
    os.setxattr(old, "user.other", b"kept")
    owner = 1234 if os.geteuid() == 0 else os.geteuid()
    os.chown(old, owner, -1)

    await files.write(f"{tmp_path}/soft", "by a link")
    assert (old.read_text(), os.getxattr(old, "user.other"), old.stat().st_uid) == (
        "by a link",
        b"kept",
        owner,
    )


async def test_a_file_with_hard_links_is_replaced_in_one_step_and_never_written_over(agent, old, tmp_path):
    (tmp_path / "hard").hardlink_to(old)
    await agent.sdk().files.write(str(old), "new")
    assert contents(tmp_path) == {"file": "new", "hard": "old"}


async def test_a_file_in_a_folder_that_takes_no_other_is_written(agent):
    await agent.sdk().files.write("/proc/self/comm", "renamed")
    assert Path(f"/proc/{agent.process.pid}/comm").read_text() == "renamed\n"


async def test_gzip_streams_in_a_row_make_one_file(agent, old):
    body = gzip.compress(b"a" * 300_000) + gzip.compress(b"") + gzip.compress(b"b")
    async with agent.http() as http:
        await http.post(f"/files?path={old}", data=body, headers={"Content-Encoding": "gzip"})
    assert old.read_text() == "a" * 300_000 + "b"


async def test_a_watcher_sees_an_upload_as_a_write_to_its_file(agent, old):
    files, events = agent.sdk().files, []
    handle = await files.watch_dir(str(old.parent), events.append)
    for name in ("file", "new"):
        await files.write(f"{old.parent}/{name}", "text")

    expected = [("file", "write"), ("new", "create"), ("new", "write")]
    await eventually_equal(lambda: [(event.name, event.type.value) for event in events], expected)
    await handle.stop()


async def test_a_move_to_another_file_system_that_fails_changes_nothing(agent, old, other_file_system):
    (large := other_file_system / "large").write_bytes(bytes(2 * MAX_FILE_BYTES))
    with pytest.raises(InvalidArgumentException, match="too large"):
        await agent.sdk().files.rename(str(large), str(old))
    assert contents(old.parent) == {"file": "old"} and large.exists()


@pytest.mark.system
async def test_a_deep_folder_is_moved_and_removed(agent, tmp_path, other_file_system):
    files = agent.sdk().files
    try:
        (make_deep(tmp_path / "deep", 1100) / "link").symlink_to(tmp_path)
        await files.rename(f"{tmp_path}/deep", f"{other_file_system}/moved")
        assert (other_file_system / "moved" / ("d/" * 1100) / "link").readlink() == tmp_path

        subprocess.run([sys.executable, "-c", DEEP_FOLDER], cwd=tmp_path, check=True)
        await files.remove(f"{tmp_path}/d")
        assert not list(tmp_path.iterdir())
    finally:
        subprocess.run(["rm", "-rf", tmp_path], check=True)  # pytest could not.


async def test_a_long_chain_of_links_is_listed_and_watched(agent, tmp_path):
    files, events = agent.sdk().files, []
    for folder in ("chain", "watched"):
        (tmp_path / folder).mkdir()
    for number in range(1100):
        (tmp_path / f"chain/{number}").symlink_to(str(number + 1))
    handle = await files.watch_dir(f"{tmp_path}/watched", events.append, include_entry=True)

    (tmp_path / "watched/link").symlink_to(tmp_path / "chain/0")

    [listed] = await files.list(f"{tmp_path}/watched")
    assert listed.symlink_target == (await eventually(lambda: events))[0].entry.symlink_target
    await handle.stop()


async def test_a_path_that_no_file_can_have_is_refused_at_once(agent):
    status, answer = await agent.call("filesystem.Filesystem/MakeDir", {"path": "a/" * 10**6})
    assert (status, answer["message"]) == (400, "a path may have at most 4095 bytes")


async def test_a_stranger_costs_the_agent_little(agent):
    await assert_takes_no_bad_input(agent.url, agent.process.pid)
