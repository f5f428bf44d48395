"""An unchanged build beside its first run, through E2B's SDK and so with its polling."""

import asyncio
import statistics
import tempfile
from pathlib import Path

import e2b

from tests.bench.e2b import point_sdks_at
from tests.bench.report import timed, verdict

SHORTEST_SECONDS = 10
TARGET = 0.05
REPEATS = 5


async def measure(world, rounds):
    await point_sdks_at(world)
    firsts, repeats = [], []
    with tempfile.TemporaryDirectory() as context:
        Path(context, "task.py").write_text("print(42)\n")
        for number in range(rounds):
            template = (
                e2b.Template(file_context_path=context)
                .from_image("python:3.12")
                .set_envs({"ROUND": str(number)})
                .copy("task.py", "task.py")
                .run_cmd(f"sleep {SHORTEST_SECONDS}; python3 task.py > answer")
            )
            for samples in (firsts, *[repeats] * REPEATS):
                samples.append(await timed(asyncio.to_thread(e2b.Template.build, template, f"task-{number}")))
    first, unchanged = statistics.median(firsts), statistics.median(repeats)
    print(f"An unchanged build, median of {len(repeats)}")
    print(f"  {'first run':<12}{first:7.2f} s")
    print(f"  {'unchanged':<12}{unchanged:7.2f} s, at most {max(repeats):.2f}")
    print(f"  {unchanged / first:.1%} (target: at most {TARGET:.0%})  {verdict(unchanged <= TARGET * first)}")
