"""The console's table of sandboxes with 10,000 rows, in a real browser."""

import contextlib
import tempfile
import time
from pathlib import Path

from playwright.async_api import expect

from sandfleet.messages.base import format_time
from sandfleet.resources import names
from sandfleet.runtime.tasks import for_each
from tests.bench.cycle_costs import cpu_seconds
from tests.support.console_pages import rows_of
from tests.support.consoles import Console, running_browser
from tests.support.waiting import eventually_equal
from tests.support.world import pod_template

SERVICES = ["watcher", "claimer"]
SCREENS = 50
# Each step brings a whole screen of other rows, and waits until they are drawn.
SCROLL = """async (steps) => {
    const table = document.querySelector("[role=table]");
    for (let step = 1; step <= steps; step++) {
        table.scrollTop = (table.scrollHeight * step) / steps;
        await new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)));
    }
}"""


async def write_sandboxes(world, count):
    """One write each and no Pod, so their locks are unsigned, and only the administrator lists them."""

    async def create(number):
        labels = {
            names.CLAIMED_LABEL: "true",
            names.POOL_LABEL: f"pool-{number % 7}",
            names.OWNER_LABEL: f"owner-{number % 20}",
            names.CLAIM_LABEL: f"rollout-{number:05}",
        }
        annotations = {names.CLAIMED_AT_ANNOTATION: format_time(time.time())}
        meta = {"name": f"sandbox-{number}", "namespace": world.namespace}
        spec = {"template": pod_template(), "shutdownTime": format_time(time.time() + 3600)}
        sandbox = {"apiVersion": names.SANDBOXES.api_version, "kind": "Sandbox", "spec": spec}
        await world.kube.create(
            names.SANDBOXES, sandbox | {"metadata": meta | {"labels": labels, "annotations": annotations}}
        )

    async def listed():
        return len(await world.client.admin.list(owner="owner-0"))

    await for_each(range(count), create, at_once=32)
    await eventually_equal(listed, len(range(0, count, 20)))


async def measure(world, count):
    await write_sandboxes(world, count)
    some = (await world.client.admin.list(owner="owner-0"))[0]
    with tempfile.TemporaryDirectory() as profile, running_browser(Path(profile)) as browser:
        async with Console(world, browser) as console:
            await _measure_page(world, await console.open("/no-such-page", admin=True), count, some)


async def _measure_page(world, page, count, some):
    received, tools = [], await page.context.new_cdp_session(page)
    page.on("websocket", lambda socket: socket.on("framereceived", lambda frame: received.append(len(frame))))
    await tools.send("Performance.enable", {"timeDomain": "threadTicks"})

    async def of_page(name):
        metrics = (await tools.send("Performance.getMetrics"))["metrics"]
        return next(each["value"] for each in metrics if each["name"] == name)

    async def counters():
        cpu = cpu_seconds(world.stack)
        return time.perf_counter(), await of_page("TaskDuration"), cpu["console"], cpu["claimer"]

    @contextlib.asynccontextmanager
    async def step(title, times=1):
        received.clear()
        before = await counters()
        yield
        spent = ((end - start) * 1000 / times for start, end in zip(before, await counters(), strict=True))
        cells = [*(f"{each:10.0f}" for each in spent), f"{sum(received):10}"]
        print(f"  {title:<24}", *cells, f"{await rows_of(page, 'Sandboxes').count():10}", flush=True)

    def has_rows(number):
        return expect(page.get_by_role("table")).to_have_attribute("aria-rowcount", str(number + 1))

    print(f"The administrator's table of {count:,} sandboxes. Times are in ms, and all but the first are CPU")
    titles = ("elapsed", "page", "console", "claimer", "bytes", "rows shown")
    print(f"  {'':<24}", *(f"{title:>10}" for title in titles))
    async with step("Load all rows"):
        await page.get_by_role("link", name="Sandboxes").click()
        await has_rows(count)
    async with step("Scroll to another screen", SCREENS):
        await page.evaluate(SCROLL, SCREENS)
    async with step("Sort by name"):
        await page.get_by_role("button", name="Sandbox", exact=True).click()
        await expect(rows_of(page, "Sandboxes").first).to_contain_text("rollout-00000")
    async with step("Select all"):
        await page.get_by_label("Select all").click()
        await expect(page.get_by_text(f"{count:,} selected")).to_be_visible()
    async with step("Show a release"):
        await world.client.admin.release(some.id)
        await has_rows(count - 1)
    async with step("Search"):
        await page.get_by_label("Search").fill("rollout-00001")
        await has_rows(1)
    await tools.send("HeapProfiler.collectGarbage")
    print(f"  The page's heap is {await of_page('JSHeapUsedSize') / 1e6:.0f} MB")
