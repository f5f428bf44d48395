import asyncio
import gzip
import io
import os
import random
import subprocess
import sys
import tarfile
from types import SimpleNamespace

import pytest

from sandfleet.agent.building import unpacking
from sandfleet.agent.building.handlers import UNPACKER
from sandfleet.kube import HUB, Key
from sandfleet.messages.errors import SandfleetError
from sandfleet.resources.schemas.template_models import Environment, Recipe, Step
from sandfleet.snapshot_keeper.references import References
from sandfleet.template_builder.building import run
from sandfleet.template_builder.building.hashes import commands_of, first_forced, step_hashes
from sandfleet.template_builder.building.layers import Note, furthest, is_worth_saving
from sandfleet.template_builder.building.variables import expand
from tests.support.builds import archive, entry

BASE = Environment(image="python:3")


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("/opt/x:$PATH", "/opt/x:/bin"),
        ("${PATH}s $PATHs.", "/bins ."),
        ("${NONE:-$PATH} ${EMPTY:-a} ${EMPTY-a} ${PATH:-a}", "/bin a  /bin"),
        ("x${PATH:+:${PATH}}${EMPTY:+a}${EMPTY+b}${NONE+c}", "x:/binb"),
        (r"$(id) `id` \$PATH 'q' $ $1 a\b ${", r"$(id) `id` $PATH 'q' $ $1 a\b ${"),
        ("$REFERS", "$PATH"),
    ],
)
def test_variables_are_expanded_once_and_nothing_else_is(text, expanded):
    assert expand(text, {"PATH": "/bin", "EMPTY": "", "REFERS": "$PATH"}) == expanded


def test_an_expansion_is_bounded():
    with pytest.raises(SandfleetError, match="96 KiB"):
        expand("$A" * 100_000, {"A": "a" * 90_000})


def test_a_steps_hash_covers_the_owner_the_base_and_all_steps_so_far():
    def steps(*commands, **fields):
        return [Step(type="RUN", args=command.split(), **fields) for command in commands]

    first, second = step_hashes("o", BASE, steps("a", "b c"))
    assert step_hashes("o", BASE, steps("a", "x"))[0] == first
    with_login = BASE.model_copy(update={"pull_secrets": ["s"], "start_command": "x"})
    assert step_hashes("o", with_login, steps("a", "b c", force=True)) == [first, second]
    changes = {"image": "x", "snapshot": "s", "user": "u", "workdir": "/", "env": {"A": ""}}
    others = [
        step_hashes("p", BASE, steps("a", "b c")),
        step_hashes("o", BASE, steps("x", "b c")),
        step_hashes("o", BASE, steps("a", "bc")),
        step_hashes("o", BASE, steps("a", "b c", files_hash="0" * 64)),
        *(
            step_hashes("o", BASE.model_copy(update={name: value}), steps("a", "b c"))
            for name, value in changes.items()
        ),
    ]
    assert len({second, *(hashes[1] for hashes in others)}) == len(others) + 1
    assert first_forced(Recipe(steps=[*steps("a"), *steps("b", force=True)])) == 1
    parent = BASE.model_copy(update={"start_command": "s", "ready_command": "r"})
    assert [*commands_of(Recipe(), parent).values()] == ["s", "r"]
    assert [*commands_of(Recipe(ready_command="x"), parent).values()] == [None, "x"]


def test_the_furthest_layer_is_neither_forced_nor_built_on_one_that_was_replaced():
    def skipped(times, forced=None, log="other"):
        notes = [[Note(environment=BASE, log=f"at-{time}", saved_at=time) for time in each] for each in times]
        found = furthest(notes, forced, log)
        return found and (found[0], found[1].saved_at)

    assert skipped([[], []]) is None
    assert skipped([[1], [], [3], []]) == (3, 3)
    assert skipped([[1, 5], [2, 6], [3]]) == (2, 6)
    assert skipped([[1], [2], [3]], forced=1) == (1, 1)
    assert skipped([[1], [2]], forced=0) is None
    assert skipped([[1, 5], [2]], forced=0, log="at-5") == (1, 5)
    assert [is_worth_saving(*each) for each in ((0, 9, 1), (1, 9, 2**30), (10, 9, 2**30))] == [
        True,
        False,
        True,
    ]


def unpack(data, source, destination, mode="", owner=str(os.getuid())):  # noqa: B008
    copy = {"source": source, "destination": str(destination), "owner": owner, "mode": mode}
    unpacking.unpack(io.BufferedReader(io.BytesIO(data)), copy)


def tree(folder):
    return sorted(str(each.relative_to(folder)) for each in folder.rglob("*") if not each.is_dir())


@pytest.mark.parametrize(
    ("source", "destination", "files"),
    [
        ("src/a.py", "x/b.py", ["x/b.py"]),
        ("./src/a.py", "x/", ["x/a.py"]),
        ("src/a.py", "there", ["there/a.py"]),
        ("src/", "there", ["there/a.py", "there/deep/link"]),
        ("src/*.py", "x", ["x/a.py", "x/deep/link"]),
        ("src/deep/link", "x", ["x"]),
        (".", "x", ["x/src.txt", "x/src/a.py", "x/src/deep/link"]),
    ],
)
def test_a_copy_puts_its_source_where_a_dockerfile_would(tmp_path, source, destination, files):
    (tmp_path / "there").mkdir()
    link = entry("src/deep/link", tarfile.SYMTYPE, linkname="nowhere")
    unpack(archive({"src/a.py": "a", "src.txt": "b"}, link), source, f"{tmp_path}/{destination}")
    assert tree(tmp_path) == files


def test_a_copy_keeps_modes_and_links_and_leaves_existing_folders_alone(tmp_path):
    (tmp_path / "real").mkdir(0o700)
    (tmp_path / "bin").symlink_to("real")
    (tmp_path / "old").symlink_to("real/victim")
    entries = (
        *(entry(name, tarfile.DIRTYPE, mode=0o555) for name in ("bin", "closed")),
        entry("closed/tool", mode=0o4755),
        entry("bin/same", tarfile.LNKTYPE, linkname="closed/tool"),
    )
    data = gzip.decompress(archive({"old": "new"}, *entries))
    unpack(data, ".", tmp_path)
    modes = [(tmp_path / name).stat().st_mode & 0o7777 for name in ("real", "closed", "real/same")]
    assert (modes, tree(tmp_path)) == ([0o700, 0o555, 0o4755], ["closed/tool", "old", "real/same"])
    unpack(data, ".", tmp_path / "x", mode="0640")
    assert [(tmp_path / name).stat().st_mode & 0o7777 for name in ("x/closed", "x/old")] == [0o750, 0o640]


@pytest.mark.parametrize(
    ("entries", "options", "cause"),
    [
        ([entry("../out")], {}, "leads outside"),
        ([entry("/out")], {}, "leads outside"),
        ([entry("up", tarfile.SYMTYPE, linkname=".."), entry("up/out")], {}, "behind one of its symbolic"),
        ([entry("h", tarfile.LNKTYPE, linkname="../kept")], {}, "leads outside"),
        (
            [entry("s", tarfile.SYMTYPE, linkname="../kept"), entry("h", tarfile.LNKTYPE, linkname="s")],
            {},
            "hard link to no file",
        ),
        ([entry("pipe", tarfile.FIFOTYPE)], {}, "neither a file"),
        ([entry("bomb", size=2**40)], {}, "over 10 GiB"),
        ([entry("a"), entry("a/b")], {}, "is not a folder"),
        ([], {}, "has nothing at"),
        ([entry("a")], {"mode": "rwx"}, "not octal"),
        ([entry("a")], {"owner": "no-such-user"}, "no such user"),
    ],
)
def test_a_hostile_archive_is_refused_by_name(tmp_path, entries, options, cause):
    (tmp_path / "kept").touch()
    data = b"".join(each.tobuf() for each in entries) + bytes(1024)
    with pytest.raises(unpacking.Refused, match=cause):
        unpack(data, ".", tmp_path / "in", **options)
    assert [name for name in tree(tmp_path) if not name.startswith("in/")] == ["kept"]


def test_an_archive_that_is_cut_short_or_damaged_is_never_taken_for_whole(tmp_path):
    draw = random.Random(1)
    packed = archive({name: draw.randbytes(300).hex() for name in "abc"})
    plain = gzip.decompress(packed)
    damaged = [packed[:size] for size in range(0, len(packed), 97)] + [packed[:-6] + bytes(6)]
    damaged += [plain[:size] for size in range(0, 3 * 1536 + 1, 256)] + [plain[:1536] + b"x" + plain[1537:]]
    for data in damaged:
        with pytest.raises(unpacking.Refused, match="not a whole tar archive"):
            unpack(data, ".", tmp_path)


def test_a_header_that_claims_all_memory_fails_only_the_child(tmp_path):
    data = gzip.compress(entry("x", tarfile.GNUTYPE_LONGNAME, size=2**32).tobuf())
    data += gzip.compress(b"a" * 2**20) * 100
    copy = f'{{"source": ".", "destination": "{tmp_path}", "owner": "0", "mode": ""}}'
    code = f"import {UNPACKER} as it; it.MAX_MEMORY_BYTES = 64 << 20; it.main({copy!r})"
    done = subprocess.run([sys.executable, "-c", code], input=data, capture_output=True)
    assert (done.returncode, done.stdout) == (1, b"the upload's headers are too large\n")


def test_the_reason_for_a_refusal_fits_a_pipe_however_long_the_name(tmp_path, capsys, monkeypatch):
    data = io.BufferedReader(io.BytesIO(archive({"../" + "a" * 100_000: ""})))
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=data))
    monkeypatch.setattr(unpacking.resource, "setrlimit", lambda *_: None)
    monkeypatch.setattr(os, "umask", lambda _: None)
    with pytest.raises(SystemExit):
        unpacking.main(f'{{"source": ".", "destination": "{tmp_path}", "owner": "0", "mode": ""}}')
    reason = capsys.readouterr().out
    assert len(reason) < 1000 and reason.endswith("leads outside the upload\n")


async def test_a_build_keeps_its_uploads_in_use_while_it_waits_and_then_has_limited_time(monkeypatch):
    used = asyncio.Queue()
    monkeypatch.setattr(run, "KEEP_UPLOADS_SECONDS", 0)
    monkeypatch.setattr(run, "upload_size", lambda _, *upload: used.put(upload))
    recipe = Recipe(steps=[Step(type="COPY", args=["a", "b"], files_hash="0" * 64)])
    named = {"id": "b", "template": SimpleNamespace(name="app"), "trace": None}
    build, turns = SimpleNamespace(owner="o", base=BASE, recipe=recipe, **named), run.Turns("builds", 1)
    bus = SimpleNamespace(publish_acked=lambda *_: asyncio.sleep(0))
    endless, no_layers = (
        SimpleNamespace(ensure=lambda *_: asyncio.Future()),
        SimpleNamespace(notes=lambda *_: []),
    )
    one = run.Run(run.Means(bus, endless, no_layers, None, turns, 0.01), build, "log", lambda _: None)
    async with turns.turn("other"):
        running = asyncio.create_task(one.run(is_taken_over=False))
        assert await asyncio.wait_for(used.get(), 60) == ("o", "0" * 64)
    await running
    assert one.outcome == run.Failed("starting the image failed: the build took over 0.01 s", "timeout")


async def test_a_burst_of_evictions_lists_each_namespace_once():
    listed = []

    async def items(resource, namespace):
        listed.append((resource.plural, namespace))
        await asyncio.sleep(0)
        yield {"spec": {"preparation": {"snapshot": f"in-{namespace}"}}}

    references = References(
        SimpleNamespace(items=items), [], SimpleNamespace(on_change=lambda _: None, loaded=bool), list
    )
    layers = [SimpleNamespace(key=Key(HUB, each, ""), id="in-a") for each in "abab"]
    assert await asyncio.gather(*map(references.may_exist_to, layers)) == [True, False, True, False]
    assert len(listed) == len(set(listed))
