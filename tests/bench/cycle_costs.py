"""What a piece of work costs a whole stack: requests to the API server, traffic of NATS, and CPU."""

import asyncio
import json
import time
from collections import Counter
from dataclasses import dataclass

from sandfleet.runtime.telemetry.kube_events import PAUSE_SECONDS
from tests.support.waiting import eventually

READS = ("GET", "LIST", "WATCH")
# As the server counts them, so "in" is what a client has sent.
TRAFFIC = ("in_msgs", "out_msgs", "in_bytes", "out_bytes")
BENCHMARK = "benchmark"


@dataclass
class Costs:
    seconds: float
    requests: Counter
    """By verb, group and resource."""
    traffic: Counter
    """By the connection's name, and one of `TRAFFIC`."""
    cpu: Counter
    """Seconds by process, while the clock ran."""
    late_cpu: Counter
    """The same from then until the stack was quiet."""
    services: list

    @property
    def services_cpu(self):
        return sum(self.cpu[name] + self.late_cpu[name] for name in self.services)


def cpu_seconds(stack):
    def of(pid):
        return time.clock_gettime(~pid << 3 | 2)  # Linux's clock of a process's CPU time, in all its threads.

    return Counter({name: of(stack.pid(name)) for name in stack.running()} | {BENCHMARK: time.process_time()})


async def nats_traffic(world):
    """Every user may ask the server about the connections of its own account."""
    answer = await world.nats.request("$SYS.REQ.ACCOUNT.PING.CONNZ", b"", 30)
    traffic = Counter()
    for connection in json.loads(answer.data)["data"]["connections"]:
        for field in TRAFFIC:
            traffic[connection.get("name") or BENCHMARK, field] += connection[field]
    return traffic


async def quiet_requests(world):
    """The counts once only Leases are being written, and the CPU from before that last look."""
    seen = [None]

    async def when_quiet():
        await asyncio.sleep(2 * PAUSE_SECONDS)
        cpu, traffic = cpu_seconds(world.stack), await nats_traffic(world)
        requests = await world.api_requests()
        writes = {kind: n for kind, n in requests.items() if kind[0] not in READS and kind[2] != "leases"}
        seen.append((writes, (requests, traffic, cpu)))
        return seen[-2] and seen[-2][0] == writes and seen[-2][1]

    return await eventually(when_quiet, 120)


async def costs_of(world, work):
    """`work` is a function, and may return the requests with which it only looked for its end."""
    await quiet_requests(world)
    requests, traffic = await world.api_requests(), await nats_traffic(world)
    cpu, started = cpu_seconds(world.stack), time.perf_counter()
    looks = await work() or Counter()
    seconds, cpu_at_end = time.perf_counter() - started, cpu_seconds(world.stack)
    last_requests, last_traffic, last_cpu = await quiet_requests(world)
    return Costs(
        seconds,
        last_requests - requests - looks,
        last_traffic - traffic,
        cpu_at_end - cpu,
        last_cpu - cpu_at_end,
        world.stack.services,
    )


def print_costs(title, costs, cycles):
    print(f"\n{title}: {cycles} in {costs.seconds:.1f} s, {cycles / costs.seconds:.1f} /s. For each:")
    for heading, is_read in (("Writes", False), ("Reads", True)):
        rows = [(kind, n) for kind, n in costs.requests.most_common() if (kind[0] in READS) == is_read]
        print(f"  {heading:<52}{sum(n for _, n in rows) / cycles:8.2f}")
        for (verb, group, resource), count in rows:
            if count / cycles >= 0.02:
                print(f"    {verb:<8}{group or 'core':<21}{resource:<21}{count / cycles:8.2f}")

    def traffic_row(title, names):
        sums = (sum(costs.traffic[name, field] for name in names) / cycles for field in TRAFFIC)
        print(f"  {title:<28}" + "".join(f"{each:12.1f}" for each in sums))

    names = sorted({name for name, _ in costs.traffic})
    print(f"  {'':<28}{'messages in':>12}{'out':>12}{'bytes in':>12}{'out':>12}")
    traffic_row("NATS", names)
    for name in names:
        if costs.traffic[name, "out_msgs"] / cycles >= 0.5:
            traffic_row(f"  {name}", [name])

    def cpu_row(title, names):
        sums = (sum(cpu[name] for name in names) * 1000 / cycles for cpu in (costs.cpu, costs.late_cpu))
        print(f"  {title:<28}" + "".join(f"{each:12.2f}" for each in sums))

    print(f"  {'':<28}{'timed':>12}{'late':>12}")
    cpu_row("CPU in ms", costs.cpu)
    cpu_row("  our services", costs.services)
    for name, _ in costs.cpu.most_common():
        if name in costs.services:
            cpu_row(f"    {name}", [name])
    for name, _ in costs.cpu.most_common():
        if name not in costs.services:
            cpu_row(f"  {name}", [name])
    print(end="", flush=True)
