"""A create from a built template with warm stock, beside one from `base`, through the E2B SDK.

The template has files, variables, and start and ready commands. The sides take turns, on full pools.
"""

import asyncio
import statistics
import time

from e2b import Sandbox

from sandfleet.kube.resource import PODS
from sandfleet.resources.names import POOL_AUTOSCALERS
from tests.bench.e2b import point_sdks_at
from tests.bench.report import verdict
from tests.support.agent_pools import agent_spec
from tests.support.builds import start_build, step
from tests.support.waiting import eventually_equal

STOCK = 2
MOST = 1.2
STEPS = (step("RUN", "head -c 20M /dev/urandom > ~/data"), step("ENV", "STAGE", "built"))
COMMANDS = {"startCommand": "touch /tmp/up; sleep 9999", "readyCommand": "test -e /tmp/up"}


def create(template):
    """Returns the seconds that it took, and what the sandbox has of the template."""
    started = time.perf_counter()
    with Sandbox.create(template) as sandbox:
        seconds = time.perf_counter() - started
        return seconds, sandbox.commands.run("echo $STAGE $(ls ~/data /tmp/up | wc -l)").stdout.split()


async def measure(world, count):
    await point_sdks_at(world)
    pool = (await (await start_build(world, "built", *STEPS, **COMMANDS)).ended())["pool"]
    bounds = {"spec": {"minReplicas": STOCK, "maxReplicas": STOCK}}
    await world.kube.patch(POOL_AUTOSCALERS, world.namespace, pool, bounds)
    await world.apply_pool(STOCK, "base", **agent_spec())

    async def pods():
        """The removal of the sandbox before would slow either side."""
        return len(await world.objects(PODS))

    samples = {"base": [], "built": []}
    for _ in range(1 + count):
        for template, seconds in samples.items():
            for name in ("base", pool):
                await world.wait_until_full(STOCK, name)
            await eventually_equal(pods, 2 * STOCK)
            took, shown = await asyncio.to_thread(create, template)
            assert shown == (["built", "2"] if template == "built" else ["0"]), shown
            seconds.append(took)
    base, built = (statistics.median(seconds[1:]) for seconds in samples.values())
    print(f"A create from a built template with warm stock, median of {count}")
    print(f"  {'base':<8}{base * 1000:7.1f} ms\n  {'built':<8}{built * 1000:7.1f} ms")
    print(f"  {built / base:.2f}x (target: at most {MOST}x)  {verdict(built <= MOST * base)}")
