"""A request and a download through a connector, beside the same through the gateway alone.

Each of two members has a sandbox with the same server, and one member is behind a connector. The two take
turns, so that the machine's changing speed falls on both.
"""

import shlex
import statistics

from tests.bench.report import timed, verdict
from tests.support.agent_pools import agent_spec, claim
from tests.support.fleet_pools import FleetPool
from tests.support.waiting import eventually

DIRECT, BEHIND = "member-1", "member-2"
PORT = 8000
BLOCK = 50
DOWNLOADS_PER_ROUND = 3
MAX_REQUEST_RATIO = 2
MIN_DOWNLOAD_SHARE = 0.5
SERVER = f"""
import os
from aiohttp import web
MEGABYTE = os.urandom(1 << 20)
async def answer(request):
    return web.Response(status=204)
async def download(request):
    megabytes, response = int(request.match_info["megabytes"]), web.StreamResponse()
    response.content_length = megabytes << 20
    await response.prepare(request)
    for _ in range(megabytes):
        await response.write(MEGABYTE)
    return response
app = web.Application()
app.add_routes([web.get("/", answer), web.get("/{{megabytes}}", download)])
web.run_app(app, host=os.environ["POD_IP"], port={PORT}, access_log=None)
"""


async def fetch(fleet, sandbox, megabytes=0):
    size, url = 0, sandbox.url_for(PORT, str(megabytes or ""))
    async with fleet.http.get(url, headers=sandbox.headers, read_bufsize=1 << 20) as response:
        async for chunk in response.content.iter_any():
            size += len(chunk)
    assert (response.status, size) == (200 if megabytes else 204, megabytes << 20)
    return True


async def in_turns(sandboxes, work, turns, each_turn):
    """The median seconds for each sandbox, after a first turn that does not count."""
    samples = [[] for _ in sandboxes]
    for _ in range(1 + turns):
        for sandbox, seconds in zip(sandboxes, samples, strict=True):
            seconds += [await timed(work(sandbox)) for _ in range(each_turn)]
    return [statistics.median(seconds[each_turn:]) for seconds in samples]


async def measure(fleet, rounds, megabytes):
    pool = await FleetPool(fleet).__aenter__()
    await pool.apply(0, "*=1", **agent_spec())
    await pool.wait_for_stock(0, 1, 1)
    await fleet.stop("pool-scaler")
    sandboxes = [await claim(fleet, clusters=[member]) for member in (DIRECT, BEHIND)]
    for sandbox in sandboxes:
        await sandbox.run(f"python3 -c {shlex.quote(SERVER)} >/dev/null 2>&1 &")
        await eventually(lambda sandbox=sandbox: fetch(fleet, sandbox))

    turns = 10 * rounds
    direct, through = await in_turns(sandboxes, lambda each: fetch(fleet, each), turns, BLOCK)
    ratio = through / direct
    print(f"One request to a sandbox's server, over kept connections, median of {turns * BLOCK}")
    print(
        f"  {'gateway':<24}{direct * 1000:7.3f} ms\n  {'gateway and connector':<24}{through * 1000:7.3f} ms"
    )
    print(f"  {ratio:.2f}x (target: at most {MAX_REQUEST_RATIO}x)  {verdict(ratio <= MAX_REQUEST_RATIO)}")

    turns = DOWNLOADS_PER_ROUND * rounds
    direct, through = await in_turns(sandboxes, lambda each: fetch(fleet, each, megabytes), turns, 1)
    share = direct / through
    print(f"\nA download of {megabytes} MiB, median of {turns}")
    for name, seconds in (("gateway", direct), ("gateway and connector", through)):
        print(f"  {name:<24}{megabytes / seconds:7.0f} MiB/s")
    print(
        f"  {share:.0%} (target: at least {MIN_DOWNLOAD_SHARE:.0%})  {verdict(share >= MIN_DOWNLOAD_SHARE)}"
    )
