"""One seed: load and faults in a namespace of its own, then time to converge, and the last observations."""

import asyncio
import contextlib
import random
import time

from sandfleet.kube import KubeError
from sandfleet.kube.resource import NAMESPACES
from sandfleet.resources.keys.generated import read_secret
from sandfleet.resources.names import SYSTEM_NAMESPACE
from sandfleet.runtime.discovery import service_names
from tests.chaos import checker, leaks, schedule
from tests.chaos.callers import Callers
from tests.chaos.commands import CommandRunner
from tests.chaos.evidence import Evidence, Pair
from tests.chaos.faults import RECOVERY_SECONDS, inflict
from tests.chaos.history import record_history
from tests.chaos.network import RulesChanger
from tests.chaos.operators import Operators
from tests.chaos.rig import replicas_of
from tests.chaos.shards import ShardMover
from tests.support.fleet_pools import FleetPool
from tests.support.waiting import eventually
from tests.support.world import FLEET_MEMBERS, Fleet

CALLERS = 30
CONVERGE_SECONDS = 120
# For the claims that are still wanted after the last fault.
SECONDS_PER_CLAIM = 2


async def run_seed(rig, seed, *, claims, rounds, converge_seconds=CONVERGE_SECONDS):
    evidence = Evidence()
    async with contextlib.AsyncExitStack() as cleanup:
        world = await Fleet(rig.stack, None).__aenter__()
        cleanup.push_async_callback(world.close)
        pool = FleetPool(world)
        await pool.__aenter__()
        draw = random.Random(seed)
        operators, callers = Operators(pool, draw), Callers(rig, world, draw, evidence, cleanup)
        async with asyncio.TaskGroup() as tasks:
            recorders = await _start_recording(rig, tasks, operators, evidence)
            await operators.set_up()
            await _hold_one(callers, "first")
            async with (
                CommandRunner(world, evidence) as commands,
                RulesChanger(world, rig.internet, random.Random(seed), evidence) as rules,
                ShardMover(world, random.Random(seed), evidence)
                if rig.shards_claimers
                else contextlib.nullcontext() as mover,
                asyncio.TaskGroup() as running,
            ):
                for work in mover.work(lambda: callers.is_over) if mover else ():
                    running.create_task(work)
                running.create_task(rules.keep_changing(lambda: callers.is_over))
                running.create_task(commands.keep_running(lambda: callers.is_over))
                await _load_and_faults(rig, seed, claims, rounds, operators, callers, evidence)
            await _observe_the_end(rig, operators, callers, evidence, converge_seconds)
            for recorder in recorders:
                recorder.cancel()
        await world.kube.call("DELETE", NAMESPACES.path("", world.namespace))
    return evidence


async def _start_recording(rig, tasks, operators, evidence):
    recorders = []
    for cluster, url in rig.etcd_urls.items():
        namespace, watching = operators.namespace_in(cluster), asyncio.Event()
        recorders.append(
            tasks.create_task(record_history(rig.http, url, cluster, namespace, evidence, watching))
        )
        await eventually(watching.is_set)
    return recorders


async def _hold_one(callers, claim):
    sandbox = await callers.claim("spread", claim)
    assert sandbox, f"the claim {claim} was not served, with no fault under way"
    await callers.hold("spread", claim, sandbox)


async def _load_and_faults(rig, seed, claims, rounds, operators, callers, evidence):
    async with asyncio.TaskGroup() as load:
        for work in (
            *(callers.keep_claiming() for _ in range(CALLERS)),
            *(callers.keep_probing(gateway) for gateway in replicas_of("gateway")),
            *(callers.keep_submitting(), operators.keep_editing_the_pool(), operators.keep_editing_pages()),
        ):
            load.create_task(work)
        for faults in schedule.rounds(seed, rounds, service_names()):
            if any(planned.kind == "wipe-nats" for planned in faults):
                await _look_for_leaks(rig, operators, callers, evidence)
            async with asyncio.TaskGroup() as harm:
                for planned in faults:
                    harm.create_task(inflict(rig, planned, evidence))
            served = callers.served
            await eventually(lambda served=served: callers.served > served, RECOVERY_SECONDS)
            await eventually(rig.assert_ready, RECOVERY_SECONDS)
        await eventually(lambda: callers.served >= claims, claims * SECONDS_PER_CLAIM)
        callers.is_over = operators.is_over = True


async def _observe_the_end(rig, operators, callers, evidence, converge_seconds):
    # These two are sure to be in NATS, whatever was wiped before.
    await _hold_one(callers, "last")
    await operators.put_page("last", 0)
    for claim, (pool, _) in callers.held.items():
        await callers.claim(pool, claim)
    deadline = time.monotonic() + converge_seconds
    while True:
        with contextlib.suppress(KubeError):
            await callers.look_for_outcomes()
            evidence.sizes = await operators.sizes()
            evidence.convergence = [
                *await operators.copies(),
                *await operators.pods(),
                *await _routes(callers),
            ]
            if _has_converged(evidence):
                break
        if time.monotonic() > deadline:
            assert evidence.convergence, "Kubernetes did not answer after the last fault"
            break
        await asyncio.sleep(1)
    evidence.bystanders = await operators.bystanders()
    await _look_for_leaks(rig, operators, callers, evidence)


async def _look_for_leaks(rig, operators, callers, evidence):
    credentials = [
        (await read_secret(rig.hub, SYSTEM_NAMESPACE, f"sandfleet-cluster-{member}"))["token"]
        for member in FLEET_MEMBERS
    ]
    marked = {kind: [mark] for kind, mark in operators.marks.items()} | {
        "credential": credentials,
        "token": [callers.held[claim][1].token for claim in ("first", "last") if claim in callers.held],
        "log line": ['"service": "claimer"'],
    }
    for kind, places in (await asyncio.to_thread(leaks.sightings, rig, marked)).items():
        evidence.sightings.setdefault(kind, set()).update(places)


async def _routes(callers):
    return [
        Pair(f"the trouble with {sandbox.name} through {gateway}", "", await callers.probe(gateway, sandbox))
        for _, sandbox in callers.held.values()
        for gateway in replicas_of("gateway")
    ]


def _has_converged(evidence):
    pending = (*checker.leftover_locks(evidence), *checker.open_submissions(evidence))
    pairs = (*evidence.sizes, *evidence.convergence)
    return all(pair.wanted == pair.found for pair in pairs) and not pending
