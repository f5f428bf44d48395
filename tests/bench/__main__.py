"""Runs the benchmarks, each on a fresh local stack."""

import argparse
import tempfile

import uvloop

from sandfleet.runtime.discovery import service_names
from tests.bench import (
    agent_claims,
    announced,
    autoscaling,
    builds,
    claims,
    connector,
    console_table,
    cycle,
    e2b,
    fill,
    firewall,
    fleet,
    hundred,
    hundred_members,
    idle_templates,
    inventory,
    refill,
    reflection,
    scale,
    search_watch,
    sharding,
    snapshots,
    template_claims,
    waiting_claims,
    watcher,
)
from tests.support.backends import running_stack
from tests.support.options import up_to
from tests.support.world import Fleet, World

MAX_POOL_SIZE = 10_000
MAX_ROUNDS = 20
MAX_OBJECTS = 1_000_000
ON_PROCESS_NODE = ("agent-claims", "builds", "e2b", "template-claims", "snapshots", "firewall", "connector")
STACK_OPTIONS = {
    "inventory": {"members": 1, "postgres": True, "services": inventory.SERVICES},
    "search-watch": {"members": 1, "postgres": True},
    "reflection": {"members": 1},
    "fleet": {"members": 2},
    "hundred": {"members": 1, "services": hundred.SERVICES},
    "connector": {"members": 2, "connectors": [connector.BEHIND]},
    "console-table": {"services": console_table.SERVICES},
    "idle-templates": {"services": service_names()},
}


async def in_world(kind, handles, measure):
    world = await kind(*handles).__aenter__()
    try:
        await measure(world)
    finally:
        await world.close()


def sizes(text):
    numbers = sorted(map(int, text.split(",")))
    if not all(100 <= number <= MAX_OBJECTS for number in numbers):
        raise argparse.ArgumentTypeError(f"each must be from 100 to {MAX_OBJECTS}")
    return numbers


def main():
    parts = {
        "fill": lambda world: fill.measure(world, options.pool_size),
        "claims": lambda world: claims.measure(world, options.rounds, options.singles, options.burst),
        "agent-claims": lambda world: agent_claims.measure(world, options.creates),
        "waiting-claims": waiting_claims.measure,
        "cycle": lambda world: cycle.measure(
            world, options.stock, options.cycles, options.callers, options.beside
        ),
        "refill": refill.measure,
        "scale": lambda world: scale.measure(world, options.churn),
        "announced": lambda world: announced.measure(world, options.pool_size),
        "idle-templates": lambda world: idle_templates.measure(world, options.templates),
        "watcher": lambda world: watcher.measure(world, options.rounds),
        "e2b": lambda world: e2b.measure(world, options.creates),
        "template-claims": lambda world: template_claims.measure(world, options.creates),
        "snapshots": lambda world: snapshots.measure(world, options.rounds, options.shrink, options.rows),
        "firewall": lambda world: firewall.measure(world, options.creates, options.rounds),
        "builds": lambda world: builds.measure(world, options.rounds),
        "inventory": lambda world: inventory.measure(world, options.objects, with_released=options.earlier),
        "search-watch": lambda world: search_watch.measure(world, options.watchers, options.changes),
        "reflection": lambda world: reflection.measure(world, options.rounds),
        "autoscaling": lambda world: autoscaling.measure(world, options.seed, options.start_seconds),
        "sharding": lambda world: sharding.measure(
            world, options.namespaces, options.each, options.cycles, options.services
        ),
        "fleet": fleet.measure,
        "hundred": lambda world: hundred.measure(
            world, options.members, options.sandboxes, options.rest_seconds, with_earlier=options.earlier
        ),
        "console-table": lambda world: console_table.measure(world, options.table_rows),
        "connector": lambda world: connector.measure(world, options.rounds, options.megabytes),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="by default all")
    parser.add_argument(
        "--pool-size", type=up_to(MAX_POOL_SIZE), default=1000, help="fill, announced: sandboxes in the pool"
    )
    parser.add_argument(
        "--rounds",
        type=up_to(MAX_ROUNDS),
        default=3,
        help="claims, watcher, reflection, snapshots, builds, firewall, connector: rounds of each kind",
    )
    parser.add_argument(
        "--churn",
        type=up_to(MAX_OBJECTS, scale.SAMPLES),
        default=50_000,
        help="scale: claims over which memory is followed",
    )
    parser.add_argument(
        "--creates",
        type=up_to(MAX_POOL_SIZE),
        default=30,
        help="agent-claims, e2b, template-claims, firewall: sandboxes of each kind",
    )
    parser.add_argument(
        "--templates", type=up_to(MAX_POOL_SIZE), default=2000, help="idle-templates: how many"
    )
    parser.add_argument(
        "--singles", type=up_to(MAX_POOL_SIZE, 20), default=1000, help="claims: one at a time"
    )
    parser.add_argument("--burst", type=up_to(2500), default=1000, help="claims: at once")
    parser.add_argument("--objects", type=sizes, default="10000,100000", help="inventory: ConfigMaps")
    parser.add_argument("--watchers", type=up_to(500), default=100, help="search-watch: open watches")
    parser.add_argument("--changes", type=up_to(10_000), default=100, help="search-watch: of each kind")
    parser.add_argument("--shrink", type=up_to(100), default=1, help="snapshots: divide the sizes by this")
    parser.add_argument(
        "--rows", nargs="+", choices=snapshots.ROWS, default=snapshots.ROWS, help="snapshots: only these"
    )
    parser.add_argument("--megabytes", type=up_to(4096), default=512, help="connector: of each download")
    parser.add_argument(
        "--table-rows", type=up_to(50_000, 100), default=10_000, help="console-table: sandboxes"
    )
    parser.add_argument("--seed", type=int, default=1, help="autoscaling: of the trace")
    parser.add_argument(
        "--start-seconds", type=up_to(60), default=2, help="autoscaling: how long a sandbox takes to start"
    )
    parser.add_argument("--cycles", type=up_to(MAX_POOL_SIZE), default=1000, help="cycle: on each side")
    parser.add_argument("--callers", type=up_to(1000), default=32, help="cycle: at once")
    parser.add_argument("--stock", type=up_to(MAX_POOL_SIZE), default=200, help="cycle: the pool's size")
    parser.add_argument(
        "--beside", nargs="*", choices=cycle.SIDES, default=cycle.SIDES, help="cycle: only these baselines"
    )
    parser.add_argument(
        "--members", type=up_to(hundred_members.MAX_MEMBERS, 2), default=100, help="hundred: how many"
    )
    parser.add_argument(
        "--sandboxes",
        type=up_to(hundred_members.MAX_SANDBOXES, 20),
        default=1000,
        help="hundred: in each member",
    )
    parser.add_argument(
        "--rest-seconds", type=up_to(600), default=60, help="hundred: over which upkeep is counted"
    )
    parser.add_argument(
        "--earlier",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="hundred, inventory: also measure the earlier commit",
    )
    parser.add_argument("--namespaces", type=up_to(1000), default=200, help="sharding: with a pool each")
    parser.add_argument("--each", type=up_to(1000), default=30, help="sharding: sandboxes in each pool")
    parser.add_argument(
        "--services",
        nargs="+",
        choices=sharding.SERVICES,
        default=sharding.SERVICES,
        help="sharding: only these",
    )
    options = parser.parse_args()
    for part in [options.part] if options.part else parts:
        more = STACK_OPTIONS.get(part, {})
        kind = Fleet if more.get("members") else World
        with (
            tempfile.TemporaryDirectory() as directory,
            running_stack(
                directory, node="process" if part in ON_PROCESS_NODE else "simulated", **more
            ) as handles,
        ):
            uvloop.run(in_world(kind, handles, parts[part]))
        print()


main()
