"""What network rules cost: in a warm claim, in a download, and in the sidecar's memory.

The servers are the benchmark's own, in a network namespace with no way out. The sides take turns.
"""

import asyncio
import statistics
import time

from sandfleet.kube.resource import PODS
from tests.bench.report import resident_megabytes, verdict
from tests.support.agent_pools import agent_spec, claim
from tests.support.internet import Internet
from tests.support.pod_processes import FIREWALL, pod_process
from tests.support.waiting import eventually_equal

MOST_CLAIM_RATIO = 1.3
LEAST_BY_ADDRESS, LEAST_BY_DOMAIN = 0.95, 0.5
MOST_MEGABYTES = 30
STOCK = 10
DOWNLOAD_BYTES = 2**29
DOWNLOADS_PER_ROUND = 3
DOMAIN, WITH_HEADERS = "files.example.com", "api.example.com"


async def measure(world, claims, rounds):
    async with Internet(world.stack) as internet:
        address = internet.address("mirror.test")
        rules = {"allowInternetAccess": False, "allowOut": [address, "*.example.com"]}
        await _claims(world, rules, claims)
        await _downloads_and_memory(world, internet, address, rules, rounds * DOWNLOADS_PER_ROUND)


async def _claims(world, rules, count):
    """The pool scaler is stopped meanwhile, since the Pods of a refill would slow both sides alike."""

    async def pods():
        return len(await world.objects(PODS))

    sides = {"without": None, "with rules": rules}
    samples = {side: [] for side in sides}
    await world.apply_pool(STOCK, **agent_spec(firewall={}))
    while len(samples["without"]) <= count:
        await world.wait_until_full(STOCK)
        await eventually_equal(pods, STOCK)
        await world.stop("pool-scaler")
        sandboxes = []
        for turn in range(STOCK // len(sides)):
            for side in sorted(sides, reverse=bool(turn % 2)):
                await asyncio.sleep(0.1)  # For the writes that follow a claim's reply.
                started = time.perf_counter()
                sandboxes.append(await claim(world, network=sides[side], create_on_no_stock=False))
                samples[side].append(time.perf_counter() - started)
        for sandbox in sandboxes:
            await sandbox.release()
        await world.start("pool-scaler")
    plain, ruled = (statistics.median(seconds[1 : count + 1]) for seconds in samples.values())
    print(f"A warm claim from a pool with the firewall, median of {count}")
    print(f"  {'without':<12}{plain * 1000:7.1f} ms\n  {'with rules':<12}{ruled * 1000:7.1f} ms")
    met = verdict(ruled <= MOST_CLAIM_RATIO * plain)
    print(f"  {ruled / plain:.2f}x (target: at most {MOST_CLAIM_RATIO}x)  {met}")
    await world.scale(0)
    await eventually_equal(pods, 0)


async def _downloads_and_memory(world, internet, address, rules, count):
    await world.apply_pool(0, "plain", **agent_spec())
    plain, ruled = await claim(world, "plain"), await claim(world)
    await plain.files.write("/tmp/authority.pem", internet.authority.file.read_text())
    await plain.run("echo cacert=/tmp/authority.pem >~/.curlrc")
    sidecar = await pod_process(world, ruled, FIREWALL)
    memory = {"without rules": resident_megabytes(sidecar.pid)}
    await ruled.update_network(rules)
    memory["with rules"] = resident_megabytes(sidecar.pid)

    async def compare(name, url, least):
        speeds = {plain.id: [], ruled.id: []}
        for turn in range(1 + count):
            for sandbox in (plain, ruled) if turn % 2 else (ruled, plain):
                speeds[sandbox.id].append(await _download(sandbox, url))
        without, behind = (statistics.median(each[1:]) for each in speeds.values())
        target = f" (target: at least {least:.0%})  {verdict(behind >= least * without)}" if least else ""
        print(f"  {name:<28}{without:7.0f}{behind:7.0f}  {behind / without:.0%}{target}")

    print(
        f"A download of {DOWNLOAD_BYTES >> 20} MiB in MiB/s, without and with the firewall, median of {count}"
    )
    await compare("an allowed address, HTTP", f"http://{address}", LEAST_BY_ADDRESS)
    await compare("an allowed domain, HTTP", f"http://{DOMAIN}", LEAST_BY_DOMAIN)
    await compare("an allowed domain, HTTPS", f"https://{DOMAIN}", LEAST_BY_DOMAIN)
    memory["after downloads by domain"] = resident_megabytes(sidecar.pid)
    await ruled.update_network(
        rules | {"rules": {WITH_HEADERS: [{"transform": {"headers": {"X-Key": "k"}}}]}}
    )
    await compare("a domain with headers, HTTPS", f"https://{WITH_HEADERS}", None)
    assert sum("X-Key" in each.headers for each in internet.requests) == 1 + count
    memory["after downloads with headers"] = resident_megabytes(sidecar.pid)

    print(f"The idle sidecar's resident memory (target: under {MOST_MEGABYTES} MiB)")
    for state, megabytes in memory.items():
        print(f"  {state:<30}{megabytes:5.1f} MiB  {verdict(megabytes < MOST_MEGABYTES)}")


async def _download(sandbox, url):
    """In MiB/s, with the look-up and the handshake."""
    report = "%{size_download} %{time_total}"
    result = await sandbox.run(["curl", "-fsSo", "/dev/null", "-w", report, f"{url}/bytes/{DOWNLOAD_BYTES}"])
    size, seconds = map(float, result.stdout.split())
    assert (result.exit_code, size) == (0, DOWNLOAD_BYTES), result.stderr
    return size / seconds / 2**20
