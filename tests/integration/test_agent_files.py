"""Files, signed URLs and watching, through the real SDK."""

import gzip
import io
import os
import tempfile
from pathlib import Path

import aiohttp
import pytest
from e2b import FileNotFoundException, FileType, InvalidArgumentException

from tests.support.agents import SDKS, done, initialised_agent
from tests.support.waiting import eventually

CREATE_WATCHER = "filesystem.Filesystem/CreateWatcher"


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with initialised_agent(tmp_path_factory.mktemp("agent")) as agent:
        yield agent


@pytest.fixture(params=SDKS)
def kind(request):
    return request.param


@pytest.fixture
async def files(agent, kind):
    return agent.sdk(kind).files


async def test_what_is_written_in_any_form_is_read_in_any_form(agent, files, kind):
    data = os.urandom(300_000)
    written = await done(files.write(f"~/{kind}/deep/é.bin", data))
    assert (written.name, written.path) == ("é.bin", f"{agent.home}/{kind}/deep/é.bin")
    assert await done(files.read(f"{kind}/deep/é.bin", format="bytes")) == data
    stream = await done(files.read(written.path, format="stream"))
    assert b"".join([chunk async for chunk in stream] if kind == "async" else stream) == data

    await done(files.write(written.path, io.BytesIO(b"from a file")))
    assert await done(files.read(written.path)) == "from a file"
    await done(files.write(written.path, "zipped", gzip=True))
    assert await done(files.read(written.path, gzip=True)) == "zipped"
    await done(files.write(written.path, ""))
    assert await done(files.read(written.path)) == ""
    assert (await done(files.read("/proc/self/status"))).startswith("Name:")


async def test_many_files_keep_their_names(files, tmp_path):
    names = ["plain", 'a "quote"; x=y', "back\\slash", "new\nline", "100%20 ü", "frame%04d%10"]
    await done(files.write_files([{"path": f"{tmp_path}/{name}", "data": name} for name in names]))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: name for name in names}


async def test_an_upload_replaces_metadata_and_keeps_the_mode(files, tmp_path):
    path = tmp_path / "file"
    written = await done(files.write(str(path), "x", metadata={"Kind": "a b", "old": "1"}))
    assert written.metadata == {"kind": "a b", "old": "1"}
    path.chmod(0o750)
    await done(files.write(str(path), "y", metadata={"kind": "c"}))
    info = await done(files.get_info(str(path)))
    assert (info.metadata, info.mode, info.permissions) == ({"kind": "c"}, 0o750, "-rwxr-x---")


async def test_folders_are_made_listed_moved_and_removed(files, tmp_path):
    assert await done(files.make_dir(f"{tmp_path}/a/b"))
    assert not await done(files.make_dir(f"{tmp_path}/a/b"))
    (tmp_path / "a/file").write_text("12345")
    (tmp_path / "a-link").symlink_to("a")
    (tmp_path / "broken").symlink_to("nowhere")
    (tmp_path / os.fsdecode(b"not-utf8-\xff")).touch()

    listed = await done(files.list(str(tmp_path), depth=2))
    assert [(entry.path.removeprefix(f"{tmp_path}/"), entry.type) for entry in listed] == [
        ("a", FileType.DIR),
        ("a/b", FileType.DIR),
        ("a/file", FileType.FILE),
        ("a-link", FileType.SYMLINK),
        ("broken", FileType.SYMLINK),
        ("not-utf8-?", FileType.FILE),
    ]
    assert (listed[2].size, listed[2].owner) == (5, tmp_path.owner())
    assert listed[2].modified_time.timestamp() == pytest.approx(
        (tmp_path / "a/file").stat().st_mtime, abs=0.01
    )
    assert (listed[3].symlink_target, listed[3].symlink_target_type) == (f"{tmp_path}/a", FileType.DIR)
    assert len(await done(files.list(str(tmp_path)))) == 4

    await done(files.remove(f"{tmp_path}/a-link"))
    moved = await done(files.rename(f"{tmp_path}/a", f"{tmp_path}/new/place"))
    assert moved.path == f"{tmp_path}/new/place" and await done(files.exists(f"{moved.path}/file"))
    assert not await done(files.exists(f"{moved.path}/file/below"))
    for _ in range(2):
        await done(files.remove(f"{tmp_path}/new"))
    assert not await done(files.exists(f"{tmp_path}/new"))


async def test_a_long_listing_is_whole(agent, tmp_path):
    names = [f"{number:04}" for number in range(1000)]
    for name in names:
        (tmp_path / name).touch()
    assert [entry.name for entry in await agent.sdk().files.list(str(tmp_path))] == names


async def test_a_folder_moves_to_another_file_system(agent, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/file").write_text("kept")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        await agent.sdk().files.rename(f"{tmp_path}/folder", f"{other}/moved")
        assert Path(other, "moved/file").read_text() == "kept" and not (tmp_path / "folder").exists()


async def test_a_wrong_path_is_named(files, tmp_path):
    missing, file, pipe = (str(tmp_path / name) for name in ("missing", "file", "pipe"))
    Path(file).touch()
    os.mkfifo(pipe)
    for call in (files.read, files.list, files.get_info, lambda path: files.rename(path, file)):
        with pytest.raises(FileNotFoundException, match=missing):
            await done(call(missing))
    for call, complaint in [
        (lambda: files.read(str(tmp_path)), "is a directory"),
        (lambda: files.read(pipe), "not a regular file"),
        (lambda: files.write(pipe, "x"), pipe),
        (lambda: files.write(f"{file}/below", "x"), "is not a directory"),
        (lambda: files.list(file), "is not a directory"),
        (lambda: files.make_dir(file), "already exists and is not a directory"),
        (lambda: files.remove(""), "path is required"),
        (lambda: files.read("a\0b"), "NUL"),
    ]:
        with pytest.raises(InvalidArgumentException, match=complaint):
            await done(call())


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b"not gzip", {"Content-Encoding": "gzip"}),
        (b"no boundary", {"Content-Type": "multipart/form-data"}),
        (
            b"--b\r\nContent-Disposition: form-data; name=file\r\n\r\ncut",
            {"Content-Type": "multipart/form-data; boundary=b"},
        ),
    ],
)
async def test_a_malformed_upload_is_refused(agent, body, headers):
    async with agent.http() as http, http.post("/files?path=malformed", data=body, headers=headers) as answer:
        assert answer.status == 400


async def test_a_signed_url_opens_one_path_one_way_for_a_time(agent, tmp_path):
    sandbox, path = agent.sdk(), f"{tmp_path}/a b+c"
    form = aiohttp.FormData()
    form.add_field("file", b"signed", filename="ignored")
    async with aiohttp.ClientSession() as http:
        assert (
            await http.post(sandbox.upload_url(path, use_signature_expiration=600), data=form)
        ).status == 200
        url = sandbox.download_url(path, user="user")
        assert await (await http.get(url)).read() == b"signed"

        assert (await http.post(url, data=b"x")).status == 401
        assert (await http.get(url.replace("path=", "path=x"))).status == 401
        assert (await http.get(url.replace("/files", "/envs"))).status == 401
        assert (await http.get(agent.sdk(token="other").download_url(path))).status == 401
        expired = await http.get(sandbox.download_url(path, use_signature_expiration=-10))
        assert await expired.json() == {"code": 401, "message": "signature is already expired"}


@pytest.mark.system
async def test_a_large_file_passes_both_ways_in_little_memory(tmp_path):
    block, blocks = os.urandom(2**20), 200

    async def content():
        for _ in range(blocks):
            yield block

    form = aiohttp.FormData()
    form.add_field("file", content(), filename="large")
    zipped = gzip.compress(bytes(blocks * 2**20), compresslevel=1)
    with initialised_agent(tmp_path) as agent:
        async with agent.http() as http:
            await http.post(
                "/files?path=large", data=io.BytesIO(zipped), headers={"Content-Encoding": "gzip"}
            )
            assert (agent.home / "large").stat().st_size == blocks * 2**20
            await http.post("/files", data=form)
            async with http.get("/files?path=large") as answer:
                for _ in range(blocks):
                    assert await answer.content.readexactly(len(block)) == block
                assert await answer.read() == b""
        (agent.home / "large").unlink()
        assert agent.peak_mebibytes() < 50


async def test_changes_are_watched_also_in_new_folders(files, kind, tmp_path):
    events = []
    callback = {"on_event": events.append} if kind == "async" else {}
    handle = await done(files.watch_dir(str(tmp_path), recursive=True, include_entry=True, **callback))

    async def wait_for(name, change):
        def matching():
            events.extend([] if callback else handle.get_new_events())
            return [event for event in events if (event.name, event.type.value) == (name, change)]

        return (await eventually(matching))[0]

    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/b/file").touch()
    assert (await wait_for("a/b/file", "create")).entry.path == f"{tmp_path}/a/b/file"
    (tmp_path / "a/b/file").write_text("x")
    await wait_for("a/b/file", "write")
    (tmp_path / "a/b/file").chmod(0o600)
    await wait_for("a/b/file", "chmod")
    (tmp_path / "a").rename(tmp_path / "c")
    (tmp_path / "marker").touch()
    await wait_for("a", "rename")
    await wait_for("marker", "create")
    (tmp_path / "c/b/file").unlink()
    assert (await wait_for("c/b/file", "remove")).entry is None
    await done(handle.stop())

    with pytest.raises(FileNotFoundException):
        await done(files.watch_dir(f"{tmp_path}/missing", **callback))


async def test_a_plain_watch_ignores_subfolders_and_ends_with_its_folder(agent, tmp_path):
    (tmp_path / "root/sub").mkdir(parents=True)
    async with agent.stream("filesystem.Filesystem/WatchDir", {"path": f"{tmp_path}/root"}) as next_frame:
        assert await next_frame() == {"start": {}}
        (tmp_path / "root/sub/unseen").touch()
        await agent.sdk().files.remove(f"{tmp_path}/root")
        assert await next_frame() == {"filesystem": {"name": "sub", "type": "EVENT_TYPE_REMOVE"}}
        assert (await next_frame())["error"]["code"] == "not_found"


async def test_watchers_are_limited_and_a_dropped_stream_frees_its_own(tmp_path):
    message = {"path": str(tmp_path / "home")}
    with initialised_agent(tmp_path) as agent:
        async with agent.stream("filesystem.Filesystem/WatchDir", message) as next_frame:
            await next_frame()
            assert {(await agent.call(CREATE_WATCHER, message))[0] for _ in range(63)} == {200}
            assert (await agent.call(CREATE_WATCHER, message))[1]["code"] == "resource_exhausted"

        async def has_room():
            return (await agent.call(CREATE_WATCHER, message))[0] == 200

        await eventually(has_room)
