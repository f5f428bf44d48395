"""The demand policy beside a pool of a fixed size, on the same trace of claims."""

import asyncio
import time
from collections import Counter

from sandfleet.resources.names import POOL_LABEL, SANDBOXES
from tests.bench.report import verdict
from tests.support import traces
from tests.support.autoscalers import apply_autoscaler, wait_for_condition
from tests.support.waiting import eventually_equal
from tests.support.world import is_ready, name_of, pod_template

WARM_SHARE = 0.95
MOST = 0.5
POOLS = ("scaled", "fixed")


class IdleTime:
    """How long each pool's sandboxes are ready and unclaimed, by the API server's watch."""

    def __init__(self):
        self.ready_since = {}
        self._seconds = Counter()

    async def follow(self, world):
        listed = await world.kube.call("GET", SANDBOXES.path(world.namespace))
        for obj in listed["items"]:
            self._note("ADDED", obj)
        version = listed["metadata"]["resourceVersion"]
        async for events in world.kube.watch(SANDBOXES, version, seconds=3600, namespace=world.namespace):
            for event in events:
                if event["type"] != "BOOKMARK":
                    self._note(event["type"], event["object"])
        raise RuntimeError("the API server has ended the watch, so the idle time is not known")

    def _note(self, change, obj):
        pool, now = obj["metadata"]["labels"][POOL_LABEL], time.monotonic()
        self._seconds[pool] += now - self.ready_since.pop((pool, name_of(obj)), now)
        if change != "DELETED" and "ownerReferences" in obj["metadata"] and is_ready(obj):
            self.ready_since[pool, name_of(obj)] = now

    def so_far(self):
        seconds, now = Counter(self._seconds), time.monotonic()
        for (pool, _), since in self.ready_since.items():
            seconds[pool] += now - since
        return seconds


async def measure(world, seed, start_seconds):
    trace = traces.mixed(seed)
    size = traces.smallest_fixed(trace, WARM_SHARE, start_seconds)
    template = pod_template(readinessProbe={"tcpSocket": {"port": 80}, "initialDelaySeconds": start_seconds})
    await world.full_pool(size, "fixed", template=template)
    await world.full_pool(0, "scaled", template=template)
    await apply_autoscaler(world, "scaled", maxReplicas=10_000, demandPolicy={})
    await wait_for_condition(world, "scaled", "ScalingActive", "Active")
    print(
        f"{len(trace.claims)} claims in {trace.seconds:.0f} s, with ramps, bursts and lulls. "
        f"A sandbox starts in {start_seconds} s",
        flush=True,
    )
    shifted = _out_of_step(trace)
    outcomes = await _play(world, {"scaled": trace, "fixed": shifted}, size)
    scaled, fixed = (outcomes[pool] for pool in POOLS)

    # A fixed pool's places are idle or being refilled, which gives the time of a refill on this machine.
    refill = (size * trace.seconds - fixed.idle_seconds) / (fixed.warm_share * len(trace.claims))
    start = refill - traces.OVERHEAD_SECONDS
    equal_size = traces.smallest_fixed(trace, max(scaled.warm_share, WARM_SHARE), start)
    equal = traces.serve_fixed(trace, equal_size, start)
    for name, outcome in (
        ("The demand policy, from size 0", scaled),
        (f"A fixed pool of {size}", fixed),
        (f"The same, replayed with its refill of {refill:.2f} s", traces.serve_fixed(shifted, size, start)),
        (f"The smallest that is as warm, {equal_size}, replayed", equal),
    ):
        print(f"  {name:<50}{outcome.warm_share:7.1%} warm{outcome.idle_seconds:7.0f} idle sandbox-seconds")
    ratio = scaled.idle_seconds / equal.idle_seconds
    is_met = scaled.warm_share >= WARM_SHARE and ratio <= MOST
    print(f"  {ratio:.2f}x as idle (target: at most {MOST}x, and {WARM_SHARE:.0%} warm)  {verdict(is_met)}")


def _out_of_step(trace):
    """The trace as a loop, begun where its peaks best fall into its own lulls. Both pools run at once, and
    their peaks together would be too much for a small machine. A fixed pool does not mind where it begins."""
    length, counts = int(trace.seconds), Counter(map(int, trace.claims))
    shift = min(range(length), key=lambda by: sum(n * counts[(at + by) % length] for at, n in counts.items()))
    return trace._replace(claims=sorted((at + shift) % trace.seconds for at in trace.claims))


async def _play(world, by_pool, fixed_size):
    idle, warm, trace = IdleTime(), Counter(), by_pool["scaled"]
    claims = sorted((at, pool) for pool in POOLS for at in by_pool[pool].claims)

    async def claim(pool, claim_id):
        reply = await world.claim(claim_id, pool=pool, createOnNoStock=True)
        assert reply["status"] == "claimed", reply
        warm[pool] += reply["metrics"]["lockType"] == "update"
        released = await world.ask("release", {"claim": claim_id})
        assert "error" not in released, released

    async with asyncio.TaskGroup() as tasks:
        following = tasks.create_task(idle.follow(world))
        await eventually_equal(lambda: len(idle.ready_since), fixed_size)
        before, began = idle.so_far(), time.monotonic()
        for number, (at, pool) in enumerate(claims):
            await asyncio.sleep(began + at - time.monotonic())
            tasks.create_task(claim(pool, f"job-{number}"))
        await asyncio.sleep(began + trace.seconds - time.monotonic())
        seconds = idle.so_far() - before
        following.cancel()
    return {pool: traces.Outcome(warm[pool] / len(trace.claims), seconds[pool]) for pool in POOLS}
