"""The agent's kept output and its memory of ids."""

import asyncio
import contextlib
import os
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from sandfleet.agent.http.errors import Failure
from sandfleet.agent.http.json_fields import Fields
from sandfleet.agent.processes.ids import ChosenIds, GeneratedIds, digest, lasting_folder
from sandfleet.agent.processes.output import BLOCK_BYTES, LEAD_BLOCKS, STREAMS, Output, OutputStore
from sandfleet.agent.processes.sandbox_log import SandboxLog
from sandfleet.agent.processes.table import CommandTable
from sandfleet.agent.system.activity import Activity
from sandfleet.agent.system.clock import RunClock
from sandfleet.agent.system.users import User
from sandfleet.cli.shared.output import printable_lines
from tests.support.waiting import eventually

BLOCK, PER_COMMAND, PER_SANDBOX = 32, 8, 20
COMMAND = digest(b"a command")


@pytest.fixture
def store():
    made = OutputStore(BLOCK, PER_COMMAND, PER_SANDBOX)
    yield made
    os.close(made.file)


def kept(output):
    with output.attach(0) as reader:
        return b"".join(iter(lambda: reader.read()[1], b""))


@pytest.mark.parametrize("seed", range(10))
def test_g13_every_reader_gets_each_byte_once_and_in_order_within_the_bounds(store, seed):
    draw, written, readers, gaps = random.Random(seed), {}, [], 0

    def read(output, reader):
        offset = reader.offset
        stream, data = reader.read()
        assert [(stream, byte) for byte in data] == written[output][offset : offset + len(data)]
        assert reader.offset == offset + len(data) and bool(data) == (offset < output.end)
        return data

    live = []
    for _ in range(2500):
        if len(live) < 5:
            live.append(output := Output(store))
            written[output] = []
        output, luck = draw.choice(live), draw.random()
        if luck < 0.55 and not output.has_ended and not output.is_ahead:
            stream, data = draw.choice(STREAMS), draw.randbytes(draw.choice((1, 1, 2, 29, 30, BLOCK)))
            before, was_unread = store.used_blocks, not readers
            output.append(stream, data)
            written[output] += [(stream, byte) for byte in data]
            assert len(output.blocks) <= PER_COMMAND
            assert not was_unread or store.used_blocks <= max(PER_SANDBOX, before)
        elif 0.55 <= luck < 0.6 and len(readers) < 3:
            wanted, attachment = draw.randint(0, output.end), contextlib.ExitStack()
            reader = attachment.enter_context(output.attach(wanted))
            assert reader.offset == max(wanted, output.start)
            gaps += reader.offset > wanted
            readers.append((output, reader, attachment))
        elif 0.6 <= luck < 0.92 and readers:
            read(*draw.choice(readers)[:2])
        elif 0.92 <= luck < 0.98 and readers:
            readers.pop(draw.randrange(len(readers)))[2].close()
        elif luck >= 0.98 and output.has_ended:
            live.remove(output)
            output.discard()
        elif luck >= 0.98:
            output.finish()
        assert store.used_blocks == sum(len(each.blocks) for each in written)
        assert os.fstat(store.file).st_size <= (PER_SANDBOX + 3 * (LEAD_BLOCKS + 2)) * BLOCK

    for output in live:
        output.discard()
    for output, reader, attachment in readers:
        while read(output, reader):
            pass
        attachment.close()
    assert gaps and (store.used_blocks, os.fstat(store.file).st_size) == (0, 0)


def test_g13_tiny_writes_take_one_object_for_each_block():
    output = Output(OutputStore())
    for number in range(20_000):
        output.append(STREAMS[number % 2], b"x")
    assert len(output.blocks) == 1 + 20_000 * 4 // BLOCK_BYTES
    os.close(output.store.file)


def test_g13_busy_commands_push_out_neither_a_small_result_nor_each_other(store):
    small, *busy = (Output(store) for _ in range(5))
    small.append("stdout", b"passed")
    small.finish()
    for output in busy * 50:
        output.append("stdout", bytes(BLOCK))
    assert kept(small) == b"passed"
    assert store.used_blocks == PER_SANDBOX and min(len(output.blocks) for output in busy) >= 3


def record(ids, *names):
    for name in names:
        with ids.recording(name, COMMAND):
            pass


def test_g13_a_generated_id_that_may_be_forgotten_is_refused():
    ids = GeneratedIds("b007", kept=2)
    first = ids.epoch
    record(ids, "a")
    second = ids.epoch
    record(ids, "b", "c")
    assert [ids.find(name) for name in "abc"] == [None, COMMAND, COMMAND]
    ids.check_remembers(second)
    for epoch, why in ((first, "2 commands have started since"), ("0bad-9", "restarted"), ("", "epoch must")):
        with pytest.raises(Failure, match=why):
            ids.check_remembers(epoch)


def test_g13_a_chosen_id_needs_one_of_its_files_and_is_refused_rather_than_forgotten(tmp_path):
    home, memory, nowhere = tmp_path / "home", tmp_path / "memory", tmp_path / "no" / "such" / "place"
    record(ChosenIds([home, nowhere]), "a")
    record(ChosenIds([nowhere, memory]), "b")
    ids = ChosenIds([home, memory], limit=3)
    with pytest.raises(KeyError), ids.recording("unstarted", COMMAND):
        raise KeyError
    record(ids, "c")
    for each in (ids, ChosenIds([home, memory])):
        assert [each.find(name) for name in ("a", "b", "c", "unstarted")] == [*[COMMAND] * 3, None]
    with pytest.raises(Failure, match="3 commands with an id, which is the limit"):
        record(ids, "d")
    with pytest.raises(Failure, match=r"cannot be recorded.*No such file"):
        record(ChosenIds([nowhere]), "d")


def test_g13_a_file_of_ids_that_was_deleted_gets_them_all_again(tmp_path):
    path = tmp_path / "folder" / "ids"
    record(ids := ChosenIds([path]), "a")
    shutil.rmtree(path.parent)
    record(ids, "b")
    assert [ChosenIds([path]).find(name) for name in "ab"] == [COMMAND] * 2


def test_g13_ids_go_to_the_home_unless_only_another_folder_is_on_a_volume():
    for volumes, wanted in [([], "/home/user"), (["/work", "/home"], "/home/user"), (["/work"], "/work")]:
        assert lasting_folder(Path("/home/user"), list(map(Path, volumes))) == Path(wanted, ".sandfleet")


async def test_g13_an_ended_command_expires_with_its_output_and_is_not_run_again(tmp_path, monkeypatch):
    async def run(output, *_, **__):
        output.append("stdout", b"done")
        return 0

    process = SimpleNamespace(pid=7, run=run, is_timed_out=False)
    monkeypatch.setattr("sandfleet.agent.processes.table.launch", lambda *_: None)
    monkeypatch.setattr("sandfleet.agent.processes.table.Process", lambda *_: process)
    monkeypatch.setattr("sandfleet.agent.processes.table.SHARED_MEMORY", tmp_path)
    monkeypatch.setattr("sandfleet.agent.processes.table.ENDED_SECONDS", 0)
    auth = SimpleNamespace(identity=SimpleNamespace(boot="b007"), variables={"E2B_SANDBOX_ID": "box"})
    start = Fields.parse(b'{"id": "once", "process": {"cmd": "true"}}'), User("user", 1, 1, tmp_path), None
    async with asyncio.TaskGroup() as tasks:
        children = SimpleNamespace(clock=RunClock())
        table = CommandTable(auth, tmp_path / "ids", children, tasks, SandboxLog(), Activity())
        output = table.start(*start).output
    await eventually(lambda: not table.commands)
    assert (output.end, output.store.used_blocks) == (4, 0)
    with pytest.raises(Failure, match="not run again"):
        table.start(*start)
    os.close(output.store.file)


def test_old_output_cannot_steer_a_terminal():
    assert printable_lines("\x1b[31mred\x1b[0m\ta\r\n\x1b]0;é\x07\rb\n") == "red\ta\r\n\\x1b]0;é\\x07\\rb\n"
