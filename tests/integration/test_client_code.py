"""Code, contexts and the further calls on files, through our own clients and the command."""

import asyncio
import io
import json
import time
from itertools import islice

import aiohttp
import pytest

from sandfleet.client import Client, Code, SandfleetError
from tests.support.agent_pools import agent_spec, claim
from tests.support.agents import done

PLOT = "import matplotlib.pyplot as plt; plt.bar(['a'], [2]); plt.show()"


@pytest.fixture
async def world(live_world):
    await live_world.apply_pool(0, **agent_spec())
    return live_world


@pytest.fixture
async def boxes(world):
    """One sandbox, through both clients."""
    sandbox = await claim(world, id="job")
    with Client(world.stack.nats_url, owner=world.owner) as client:
        yield sandbox, client.get(sandbox.id)


async def refusal(call, *arguments, **options):
    with pytest.raises(SandfleetError) as failed:
        await done(call(*arguments, **options))
    return failed.value.code


async def test_both_clients_run_code_in_contexts(boxes):
    for box in boxes:
        context = await done(box.contexts.create(language="bash", cwd="/usr"))
        assert (await done(box.contexts.list()))[-1] == context
        ran = await done(
            box.run_code("kept=1; echo $A $PWD; echo b >&2; exit 3", context=context, env={"A": "a"})
        )
        assert (ran.stdout, ran.stderr, ran.error.value, ran.execution_count) == ("a /usr\n", "b\n", "3", 1)

        assert await refusal(box.run_code, "sleep 600", context=context, timeout_seconds=0.2) == Code.TIMEOUT
        seen = []
        ran = await done(
            box.run_code("echo $kept; false", context=context.id, on_stdout=seen.append, on_error=seen.append)
        )
        assert (ran.stdout, seen) == ("", ["1\n", ran.error])

        await done(box.contexts.restart(context))
        assert (await done(box.run_code("echo $kept", context=context))).stdout == "\n"
        await done(box.contexts.remove(context.id))
        assert await refusal(box.contexts.restart, context) == Code.NOT_FOUND
        assert await refusal(box.contexts.remove, "a/../default") == Code.NOT_FOUND
        for options in (
            {"language": "cobol"},
            {"timeout": 1},
            {"timeout_seconds": 0},
            {"context": ""},
            {"env": {"A": 1}},
        ):
            assert await refusal(box.run_code, "1", **options) == Code.INVALID, options


@pytest.mark.system
async def test_both_clients_stream_watch_and_share_files(boxes):
    sandbox, blocking = boxes
    for name, box in zip(("async", "sync"), boxes, strict=True):
        files, contents = box.files, {f"{name}/{number}": str(number) for number in range(10)}
        await done(files.write_many(contents, metadata={"run": "4 2"}))
        assert {each.name: each.metadata for each in await done(files.list(name))} == {
            text: {"run": "4 2"} for text in contents.values()
        }
        assert await refusal(files.write_many, {f"{name}/0/below": ""}) in (Code.INVALID, Code.CONFLICT)
        assert await refusal(files.write, "a", "", metadata={"run": "a\r\nb: c"}) == Code.INVALID
        assert await refusal(files.as_user("nobody-here").stat, ".") == Code.FORBIDDEN
        assert await refusal(files.as_user("nobody-here").write, "a", "") == Code.FORBIDDEN

    big = bytes(range(256)) * 8192
    blocking.files.upload(io.BytesIO(big), "big")
    assert b"".join(blocking.files.read_chunks("big")) == big
    assert b"".join([chunk async for chunk in sandbox.files.read_chunks("big")]) == big

    async with sandbox.files.watch(recursive=True) as events:
        with blocking.files.watch("sync") as same:
            await sandbox.files.move("sync/1", "sync/new")
            assert [(each.type, each.name) for each in islice(same, 2)] == [
                ("rename", "1"),
                ("create", "new"),
            ]
        gone, made = await anext(events), await anext(events)
        assert (gone.name, gone.info, made.name, made.info.size) == ("sync/1", None, "sync/new", 1)
    with blocking.files.watch("async", timeout_seconds=0.1) as events:
        assert list(events) == []
    with pytest.raises(SandfleetError, match="not_found"), blocking.files.watch("absent"):
        pass

    path, files = "a b+é&%20", blocking.files.as_user("user")
    async with aiohttp.ClientSession() as http:
        assert (await http.post(files.upload_url(path), data=b"shared")).status == 200
        assert await (await http.get(url := files.download_url(path))).read() == b"shared"
        assert (await http.post(url, data=b"other")).status == 401
    assert 3500 < int(url.rpartition("=")[2]) - time.time() < 3602


@pytest.mark.system
async def test_results_have_their_pictures_charts_and_data(world, boxes, tmp_path):
    sandbox, blocking = boxes
    ran = blocking.run_code(f"{PLOT}; import pandas; pandas.DataFrame({{'n': [1]}})")
    plot, table = ran.results
    assert plot.png.startswith(b"\x89PNG") and plot.chart["elements"][0]["value"] == 2
    assert (table.data, table.is_main, ran.text) == ({"n": [1]}, True, table.text)
    (odd,) = (await sandbox.run_code("display({'image/png': 5, 'a/b': 'c'}, raw=True)")).results
    assert (odd.png, odd.extra) == (None, {"a/b": "c"})

    (tmp_path / "result-1.png").write_text("older")
    shown = json.loads(
        await world.run("sandfleet", "code", "--claim", "job", PLOT, "--save", str(tmp_path), "-o", "json")
    )
    (result,) = shown["results"]
    assert result["saved"] == [str(tmp_path / name) for name in ("result-2.png", "result-2.chart.json")]
    assert json.loads((tmp_path / "result-2.chart.json").read_text()) == result["chart"] == plot.chart


@pytest.mark.system
async def test_the_command_runs_code_and_manages_files(world, boxes, tmp_path):
    sandbox, _ = boxes
    (script := tmp_path / "job.sh").write_text("mkdir out; echo $A > out/a; echo done")
    assert await world.run("sandfleet", "code", sandbox.id, "-f", str(script), "-e", "A=b") == "done\n"
    context = (await world.run("sandfleet", "contexts", "create", sandbox.id, "--language", "js")).strip()
    piped = await world.spawn(
        "sandfleet", "code", sandbox.id, "--context", context, stdin=asyncio.subprocess.PIPE
    )
    out, err = await piped.communicate(b"console.log('a'); null.x")
    assert (out, err.split(b":")[0], piped.returncode) == (b"a\n", b"TypeError", 1)
    await world.run("sandfleet", "contexts", "remove", "--claim", "job", context)
    assert context not in [each.id for each in await sandbox.contexts.list()]

    watching = await world.spawn("sandfleet", "files", "watch", f"{sandbox.id}:out", "-o", "json")
    await watching.stderr.readline()
    await world.run("sandfleet", "files", "move", "--claim", "job", ":out/a", ":out/b")
    assert json.loads(await watching.stdout.readline()) == {"type": "rename", "name": "a"}
    watching.terminate()
    (listed,) = json.loads(await world.run("sandfleet", "files", "list", f"{sandbox.id}:out", "-o", "json"))[
        "files"
    ]
    assert (listed["name"], listed["size"], listed["isDirectory"]) == ("b", 2, False)
    url = await world.run("sandfleet", "files", "url", f"{sandbox.id}:out/b")
    async with aiohttp.ClientSession() as http:
        assert await (await http.get(url.strip())).read() == b"b\n"
    await world.run("sandfleet", "cp", "--user", "root", str(script), f"{sandbox.id}:job.sh")
    assert await sandbox.files.as_user("root").read("job.sh") == script.read_bytes()
    assert (await sandbox.run("cat /root/job.sh", user="root")).stdout == script.read_text()
    await world.run("sandfleet", "files", "remove", f"{sandbox.id}:out")
    assert not await sandbox.files.exists("out")
