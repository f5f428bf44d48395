"""Runs the benchmarks, each on a fresh local stack with the simulated node."""

import argparse
import tempfile

import uvloop

from tests.bench import claims, fill
from tests.support.backends import running_stack
from tests.support.world import World

MAX_POOL_SIZE = 10_000


async def in_world(handles, measure):
    world = await World(*handles).__aenter__()
    try:
        await measure(world)
    finally:
        await world.close()


def main():
    parts = {
        "fill": lambda world: fill.measure(world, options.pool_size),
        "claims": lambda world: claims.measure(world, options.rounds),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="by default all")
    parser.add_argument("--pool-size", type=int, default=1000, help="fill: sandboxes in the pool")
    parser.add_argument("--rounds", type=int, default=3, help="claims: bursts of each kind")
    options = parser.parse_args()
    if not 1 <= options.pool_size <= MAX_POOL_SIZE:
        parser.error(f"--pool-size must be from 1 to {MAX_POOL_SIZE}")
    for part in [options.part] if options.part else parts:
        with (
            tempfile.TemporaryDirectory() as directory,
            running_stack(directory, node="simulated") as handles,
        ):
            uvloop.run(in_world(handles, parts[part]))
        print()


main()
