"""Snapshots beside `tar` with `zstd -1`, forks beside snapshots, and resumes beside warm creates.

The sides take turns. A restore is a whole claim from warm stock, which is not refilled while it is timed.
"""

import asyncio
import os
import shlex
import statistics
import subprocess
import tempfile
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import e2b

from sandfleet.envd.pod import POD_UID_VARIABLE
from sandfleet.kube.resource import PODS, VOLUMES
from tests.bench.e2b import point_sdks_at
from tests.bench.report import resident_megabytes, timed, verdict
from tests.support.agent_pools import agent_spec, claim, pod_home
from tests.support.waiting import eventually, eventually_equal

SIZES = ((1000, 50), (20_000, 500))  # Files, and megabytes in all.
ROWS = ("resume", "tar", "fork", "memory")
CHILDREN = 8
RESUMES_PER_ROUND = 5
KEEPER = "snapshot-keeper"
SAMPLE_SECONDS = 0.01
# A quarter of each file is random, and the rest is text.
FILL = """
import os, sys
count, size = map(int, sys.argv[1:])
for number in range(count):
    os.makedirs(folder := f"data/{number // 100}", exist_ok=True)
    text = b"line of file %d\\n" % number * size
    with open(f"{folder}/{number}", "wb") as file:
        file.write(os.urandom(size // 4) + text[: size - size // 4])
"""


@asynccontextmanager
async def stock(world, count):
    """Yields a list for the sandboxes that are claimed. They are gone afterwards, with their files."""

    async def leftovers():
        return [len([each async for each in world.kube.items(kind)]) for kind in (PODS, VOLUMES)]

    before, claimed = await leftovers(), []
    await world.full_pool(count, **agent_spec())
    await world.stop("pool-scaler")
    await asyncio.to_thread(os.sync)
    yield claimed
    await world.apply_pool(0, **agent_spec())
    await world.start("pool-scaler")
    await asyncio.gather(*(sandbox.release() for sandbox in claimed))
    await eventually_equal(leftovers, before)


async def filled_sandbox(world, files, megabytes):
    sandbox = await claim(world, "source")
    done = await sandbox.run(f"python3 -c {shlex.quote(FILL)} {files} {int(megabytes * 10**6 / files)}")
    assert done.exit_code == 0, done.stderr
    return sandbox


def tar(*arguments):
    return asyncio.to_thread(subprocess.run, ["tar", "-I", "zstd -1", *arguments], check=True)


async def save_and_restore(world, source, claimed):
    """The seconds of each."""
    taken = []

    async def save():
        taken.append(await source.take_snapshot())

    async def restore():
        claimed.append(await claim(world, snapshot=taken[0].id))

    return await timed(save()), await timed(restore())


async def beside_tar(world, source, rounds):
    home, samples = await pod_home(world, source.name) / "home/user", []
    with tempfile.TemporaryDirectory(dir=world.stack.directory) as scratch:
        async with stock(world, rounds) as claimed:
            for number in range(rounds):
                (copy := Path(scratch, str(number))).mkdir()
                archive = f"{copy}.tar.zst"
                packed = await timed(tar("-C", home, "-cf", archive, "data"))
                unpacked = await timed(tar("-C", copy, "-xpf", archive))
                await asyncio.to_thread(os.sync)  # Or one side would wait for the other's writes.
                samples.append((packed, unpacked, *await save_and_restore(world, source, claimed)))
                await asyncio.to_thread(os.sync)
    return [*map(statistics.median, zip(*samples, strict=True))]


async def forks(world, source, rounds):
    samples = []
    for _ in range(rounds):
        async with stock(world, 1 + CHILDREN) as claimed:

            async def fork():
                claimed.extend((await source.fork(CHILDREN)).sandboxes)

            samples.append((sum(await save_and_restore(world, source, claimed)), await timed(fork())))
            assert len(claimed) == 1 + CHILDREN
    return [*map(statistics.median, zip(*samples, strict=True))]


async def agent_pid(world, name):
    variable = f"{POD_UID_VARIABLE}={(await world.pod(name))['metadata']['uid']}".encode()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            words = (process / "cmdline").read_bytes().split(b"\0")
            if b"sandfleet.agent" in words[:4] and variable in (process / "environ").read_bytes():
                return int(process.name)
    raise LookupError(f"{name} has no agent")


def peak_with_children(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    total = resident_megabytes(pid, peak=True)
    for child in children:
        with suppress(OSError, TypeError):  # It has ended.
            # Until a child has started its own program, it shows its parent's memory.
            if b"snapshots" in Path(f"/proc/{child}/cmdline").read_bytes():
                total += resident_megabytes(child, peak=True)
    return total


async def peaks(world, source):
    """Of the agent that saves, the one that restores, and a new keeper."""
    await world.restart(KEEPER)
    async with stock(world, 1) as claimed:
        (warm,) = await eventually(world.warm_names)
        pids = [await agent_pid(world, name) for name in (source.name, warm)]
        work, samples = asyncio.create_task(save_and_restore(world, source, claimed)), []
        while not (await asyncio.wait([work], timeout=SAMPLE_SECONDS))[0]:
            samples.append([*map(peak_with_children, pids)])
        await work
        return [*map(max, zip(*samples, strict=True)), resident_megabytes(world.stack.pid(KEEPER), peak=True)]


def compare(what, ours, theirs, unit, target):
    figures, ratio = f"{ours:8.2f} beside {theirs:8.2f} {unit}", ours / theirs
    print(f"  {what:<16}{figures}  {ratio:.2f}x (target: at most {target}x)  {verdict(ratio <= target)}")


async def create_and_resume_with_client(world):
    """The seconds from each call to a command's output."""

    async def to_output(getting):
        started, heard = time.perf_counter(), []
        sandbox = await getting
        await sandbox.run("echo hello", on_stdout=lambda _: heard.append(time.perf_counter()))
        return sandbox, heard[0] - started

    sandbox, created = await to_output(claim(world))
    await sandbox.pause(mode="memory")
    _, resumed = await to_output(world.client.resume(sandbox.id))
    return created, resumed


async def create_and_resume_with_sdk(_):
    async def to_output(getting):
        started, heard = time.perf_counter(), []
        sandbox = await getting
        await sandbox.commands.run("echo hello", on_stdout=lambda _: heard.append(time.perf_counter()))
        return sandbox, heard[0] - started

    sandbox, created = await to_output(e2b.AsyncSandbox.create("pool"))
    await sandbox.pause(mode="full")
    _, resumed = await to_output(e2b.AsyncSandbox.connect(sandbox.sandbox_id))
    return created, resumed


async def measure_resumes(world, count):
    await point_sdks_at(world)
    print(f"\nResume of a frozen sandbox beside a warm create, to a command's output, medians of {count}")
    for what, turn in ("client", create_and_resume_with_client), ("E2B SDK", create_and_resume_with_sdk):
        async with stock(world, 1 + count) as claimed:
            samples = [await turn(world) for _ in range(1 + count)][1:]  # The first opens the connections.
            claimed += await world.client.list()
        created, resumed = map(statistics.median, zip(*samples, strict=True))
        compare(what, resumed * 1000, created * 1000, "ms", 1)


async def measure_files(world, rounds, divisor, rows):
    await world.apply_pool(0, "source", **agent_spec())
    memory = []
    for index, (files, megabytes) in enumerate(SIZES[:1] if rows == {"fork"} else SIZES):
        files, megabytes = files // divisor, megabytes / divisor
        source, size = await filled_sandbox(world, files, megabytes), f"{files:,} files of {megabytes:g} MB"
        if "memory" in rows:
            memory.append(await peaks(world, source))
        if "tar" in rows:
            packed, unpacked, saved, restored = await beside_tar(world, source, rounds)
            print(f"\n{size}, beside tar with zstd -1")
            compare("save", saved, packed, "s", 1.5)
            compare("restore", restored, unpacked, "s", 1.5)
        if "fork" in rows and not index:
            one, forked = await forks(world, source, rounds)
            print(f"\nA fork of {size} into {CHILDREN} warm sandboxes, beside one save and one restore")
            compare("fork", forked, one, "s", 4)
    if memory:
        print("\nPeak memory at ten times the size. An agent's includes its worker's")
        for what, usual, large in zip(("saving agent", "restoring agent", "keeper"), *memory, strict=True):
            compare(what, large, usual, "MiB", 1.2)


async def measure(world, rounds, divisor, rows):
    print(f"{os.cpu_count()} cores, {rounds} rounds")
    if "resume" in rows:
        await measure_resumes(world, rounds * RESUMES_PER_ROUND)
    if on_files := set(rows) - {"resume"}:
        await measure_files(world, rounds, divisor, on_files)
