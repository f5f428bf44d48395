"""The E2B SDK's first output from a warm sandbox beside a cold one, and what the gateway adds to a request.

Both pools are the local stack's `base`. The warm one refills while it is measured. The sides take turns.
"""

import asyncio
import os
import shlex
import statistics
import time

from e2b import Sandbox

from sandfleet.envd.pod import AGENT_PORT
from sandfleet.kube.resource import PODS, VOLUMES
from tests.bench.landings import watching_landings
from tests.bench.report import timed, verdict
from tests.support.agent_pools import agent_spec, claim, misleading_variables, sdk_variables
from tests.support.waiting import eventually, eventually_equal

STOCK = 2
REQUESTS = 2000
BLOCK = 100
COMMANDS = 200
USER_PORT = 18000
SERVER = f"""
import os
from aiohttp import web
async def answer(request):
    return web.Response(status=204)
app = web.Application()
app.router.add_get("/", answer)
web.run_app(app, host=os.environ["POD_IP"], port={USER_PORT}, access_log=None)
"""


def first_output(pool, landings, loop):
    """Seconds until the create returns, and until both the output and the claim's last write are there."""
    started, heard = time.perf_counter(), []
    with Sandbox.create(pool) as sandbox:
        created = time.perf_counter() - started
        done = sandbox.commands.run("echo hello", on_stdout=lambda _: heard.append(time.perf_counter()))
        landed = asyncio.run_coroutine_threadsafe(landings.of(sandbox.sandbox_id), loop).result()
    assert done.stdout == "hello\n"
    return created, max(heard[0], landed) - started


async def creates(world, count, landings):
    async def leftovers():
        """Of the sandbox before, whose removal would slow either side."""
        return [len([each async for each in world.kube.items(kind)]) - STOCK for kind in (PODS, VOLUMES)]

    samples = {"warm": [], "cold": []}
    for _ in range(1 + count):
        for pool, seconds in samples.items():
            await world.wait_until_full(STOCK, "warm")
            await eventually_equal(leftovers, [0, 0])
            seconds.append(await asyncio.to_thread(first_output, pool, landings, asyncio.get_running_loop()))
    return {
        pool: [*map(statistics.median, zip(*seconds[1:], strict=True))] for pool, seconds in samples.items()
    }


async def requests(world, count=REQUESTS):
    """The cheapest answers, over kept connections, so that the gateway's share is at its largest.

    On the local stack a user's port is always behind the agent's tunnel. On a cluster only loopback is.
    """
    sandbox = await claim(world, "cold")
    await sandbox.run(f"python3 -c {shlex.quote(SERVER)} >/dev/null 2>&1 &")
    urls = (
        f"http://{sandbox.ip}:{AGENT_PORT}/health",
        sandbox.url_for(AGENT_PORT, "health"),
        sandbox.url_for(USER_PORT),
    )

    async def get(url):
        async with world.http.get(url, headers=sandbox.headers) as response:
            assert response.status == 204
            return True

    await eventually(lambda: get(urls[-1]))
    samples = [[] for _ in urls]
    for _ in range(1 + count // BLOCK):
        for url, seconds in zip(urls, samples, strict=True):
            seconds += [await timed(get(url)) for _ in range(BLOCK)]
    return [statistics.median(seconds[BLOCK:]) for seconds in samples]


def shortest_command(count=COMMANDS):
    samples = []
    with Sandbox.create("cold") as sandbox:
        for _ in range(1 + count):
            started = time.perf_counter()
            sandbox.commands.run("true")
            samples.append(time.perf_counter() - started)
    return statistics.median(samples[1:])


async def point_sdks_at(world):
    for name in misleading_variables():
        del os.environ[name]
    os.environ.update(await sdk_variables(world))


async def measure(world, count):
    await point_sdks_at(world)
    await world.apply_pool(STOCK, "warm", **agent_spec(claimDefaults={"wait": False}))
    await world.apply_pool(0, "cold", **agent_spec())

    async with watching_landings(world.kube) as landings:
        medians = await creates(world, count, landings)
    print(f"{os.cpu_count()} cores\n\nSandbox.create() to a command's first output, median of {count}")
    for pool, (created, output) in medians.items():
        print(f"  {pool:<8}{output * 1000:7.1f} ms, of which the create takes {created * 1000:.1f}")
    ratio = medians["cold"][1] / medians["warm"][1]
    print(f"  warm is {ratio:.1f}x faster (target: at least 10x)  {verdict(ratio >= 10)}")

    direct, through, to_a_server = await requests(world)
    print(f"\nOne request to the agent, median of {REQUESTS}")
    print(f"  {'direct':<8}{direct * 1000:7.3f} ms\n  {'gateway':<8}{through * 1000:7.3f} ms")
    print(f"  {through / direct:.2f}x (target: at most 3x)  {verdict(through <= 3 * direct)}")
    print(f"\nOne request through the gateway to a user's server, median of {REQUESTS}")
    print(f"  {to_a_server * 1000:.3f} ms")
    print(f'\ncommands.run("true"), median of {COMMANDS}')
    print(f"  {await asyncio.to_thread(shortest_command) * 1000:.2f} ms")
