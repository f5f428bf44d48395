"""Overview, Pools and templates, and Fleet, in a browser."""

import re

from playwright.async_api import expect

from sandfleet.kube import Resource
from sandfleet.resources.names import PEDIA_CLUSTERS
from tests.support.autoscalers import apply_autoscaler, wait_for_size
from tests.support.builds import start_build, step
from tests.support.consoles import MARKUP
from tests.support.world import UNPULLABLE, UNSCHEDULABLE, pod_template

CONFIG_MAPS = Resource("", "v1", "configmaps")


def row(page, table, text):
    return page.get_by_role("table", name=table, exact=True).get_by_role("row").filter(has_text=text)


async def test_the_overview_has_the_past_and_shows_what_is_wrong_and_who_waits(world, console):
    await world.full_pool(3)
    for _ in range(3):
        await world.client.claim("pool", namespace=world.namespace)
    page = await console.open()

    chart = page.get_by_role("region", name="Pool pool").get_by_role("figure")
    await expect(chart).to_contain_text(re.compile("Cold claims 0 Warm claims 3 Least stock . Wanted 3"))
    await expect(page.get_by_role("group", name="Warm stock")).to_contain_text("3of 3 wanted")
    await expect(chart.locator("canvas")).to_be_visible()
    await expect(page.get_by_role("group", name="Served warm")).to_contain_text("100%of 3 claims")
    await expect(page.get_by_role("status")).to_have_text("Nothing is wrong with any of your pools.")

    await world.apply_pool(1, "full-up", template=UNSCHEDULABLE)
    await world.submit(world.claim_body("patient", pool="full-up"))
    await expect(page.get_by_role("region", name="Problems")).to_contain_text(
        "Pool full-up WaitingForCapacity"
    )
    await expect(row(page, "Claims that wait", "patient")).to_contain_text(
        "It waits for a warm sandbox. WaitingForCapacity"
    )
    await expect(page.get_by_role("group", name="Served warm")).to_contain_text("75%of 4 claims")
    await world.client.release(claim="patient")
    await expect(page.get_by_role("region", name="Claims that wait")).to_be_hidden()

    await world.stop("console")
    await expect(page.get_by_role("alert")).to_contain_text("Out of date since")
    await expect(chart).to_contain_text("Warm claims 3")
    await world.scale(5)
    await world.start("console")
    await expect(chart).to_contain_text("Wanted 5")
    await expect(page.get_by_role("alert")).to_be_hidden()


async def test_it_works_by_keyboard_in_the_dark_and_in_a_narrow_window(world, console):
    page = await console.open(color_scheme="dark", viewport={"width": 380, "height": 700})
    await expect(page.get_by_text("There is no pool yet")).to_be_visible()
    await expect(page.locator("body")).to_have_css("background-color", "rgb(17, 19, 24)")
    await world.full_pool(1)

    async def press_on(role, name):
        target = page.get_by_role(role, name=name, exact=True)
        await expect(target).to_be_visible()
        for _ in range(30):
            await page.keyboard.press("Tab")
            if await target.evaluate("element => element === document.activeElement"):
                return await page.keyboard.press("Enter")
        raise AssertionError(f"Tab never reaches {name}")

    async def assert_fits():
        assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth"), page.url

    await expect(page.get_by_role("figure")).to_be_visible()
    await assert_fits()
    await press_on("button", "Menu")
    await press_on("button", "Use the light theme")
    await expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")
    await press_on("link", "Pools and templates")
    await expect(page.get_by_role("table", name="Pools")).to_be_visible()
    await assert_fits()
    await press_on("link", "pool")
    await expect(page).to_have_url(f"{console.url}/pools/{world.namespace}/pool")
    await page.reload()
    await expect(page.get_by_role("table", name="Rollout")).to_be_visible()
    await assert_fits()


async def test_a_pool_shows_its_rollout_and_its_autoscalers_decisions(world, console):
    await world.full_pool(1)
    page = await console.open(f"/pools/{world.namespace}/pool")
    await expect(page.get_by_text("Its size is fixed")).to_be_visible()

    await apply_autoscaler(world, minReplicas=2, maxReplicas=9)
    await wait_for_size(world, 2)
    await expect(row(page, "The autoscaler's decisions", "1 to 2")).to_contain_text("TooFewReplicas")
    await expect(row(page, "Rollout", "hub")).to_contain_text("full2 of 2")

    good = (await world.pool())["status"]["updateRevision"]
    await world.apply_pool(2, template=UNPULLABLE)
    await expect(row(page, "Rollout", "hub")).to_contain_text(re.compile(f"stuck.*{good} to "))
    await expect(page.get_by_role("alert")).to_contain_text("RolloutStuck")
    await world.apply_pool(2, template=pod_template())
    await page.get_by_role("main").get_by_role("link", name="Pools and templates").click()
    await expect(row(page, "Pools", "pool").last).to_contain_text(re.compile("full.*autoscaled, 2 to 9"))


async def test_a_builds_log_is_live_and_stays_text_and_nothing_is_destroyed_unasked(live_world, console):
    page = await console.open("/pools")
    await expect(page.get_by_text("There is no template yet")).to_be_visible()
    talk = f"echo '{MARKUP}'; n=0; while sleep 0.3; do echo tick $((n += 1)).; done"
    build = await start_build(live_world, "app", step("RUN", talk))

    await row(page, "Templates", "app").get_by_role("link", name=build.id[:8]).click()
    log = page.get_by_role("log")
    await expect(log.get_by_text(MARKUP, exact=True)).to_be_visible()
    ticks = (await log.inner_text()).count("tick ")
    await expect(log).to_contain_text(f"tick {ticks + 2}.")
    await expect(log.locator("img")).to_have_count(0)

    admins = await console.open("/pools", admin=True)
    await row(admins, "Templates", live_world.owner).get_by_role("link", name=build.id[:8]).click()
    await expect(admins.get_by_role("log")).to_contain_text("tick 1.")
    await expect(admins.get_by_role("button", name="Stop")).to_have_count(0)

    await page.get_by_role("button", name="Stop").click()
    await page.get_by_role("dialog").get_by_role("button", name="Cancel").click()
    assert (await build.status())["phase"] == "Building"
    await page.get_by_role("main").get_by_role("button", name="Stop").click()
    await page.get_by_role("button", name="Stop the build").click()
    await expect(page.get_by_role("alert")).to_contain_text("Failed")

    await page.get_by_role("link", name="app", exact=True).click()
    await expect(row(page, "Builds", build.id[:8])).to_contain_text("error")
    await page.get_by_role("button", name="Delete").click()
    await page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    await expect(page.get_by_text("There is no template yet")).to_be_visible()


async def test_the_fleet_shows_clusters_services_offloading_and_search(fleet, mirror, console):
    await fleet.members["member-2"].create(
        CONFIG_MAPS, {"metadata": {"namespace": "default", "name": fleet.owner}, "data": {"key": "private"}}
    )
    page = await console.open("/fleet", admin=True)
    for cluster in ("hub", "member-1", "member-2"):
        await expect(row(page, "Clusters", cluster).get_by_text("ready", exact=True)).to_be_visible()

    await page.get_by_role("tab", name="Offloaded namespaces").click()
    await expect(row(page, "Offloaded namespaces", fleet.namespace)).to_contain_text(
        re.compile("Ready.*member-1")
    )

    await page.get_by_role("tab", name="Search").click()
    await page.get_by_role("textbox", name="Kind").fill("configmaps")
    await page.get_by_label("Name contains").fill(fleet.owner)
    await page.keyboard.press("Enter")
    await expect(page).to_have_url(f"{console.url}/fleet/search?kind=configmaps&name={fleet.owner}")
    await expect(row(page, "Results", fleet.owner)).to_contain_text("member-2default")
    await page.goto(f"{console.url}/fleet/search?kind=confgmaps")
    await expect(page.get_by_role("alert")).to_contain_text("Did you mean")

    await page.get_by_role("tab", name="Services and shards").click()
    await expect(row(page, "Services", "pod-keeper")).to_contain_text("readyleader")

    spec = {"syncResources": [{"group": "", "resources": ["pods"]}]}  # Without a server to call.
    await fleet.kube.create(
        PEDIA_CLUSTERS,
        {
            "apiVersion": PEDIA_CLUSTERS.api_version,
            "kind": "PediaCluster",
            "metadata": {"name": fleet.owner},
            "spec": spec,
        },
    )
    try:
        await page.get_by_role("link", name="Overview").click()
        await (
            page.get_by_role("region", name="Problems")
            .get_by_role("link", name=f"Cluster {fleet.owner}")
            .click()
        )
        await expect(row(page, "Clusters", fleet.owner)).to_contain_text("not ready")
    finally:
        await fleet.kube.call("DELETE", PEDIA_CLUSTERS.path("", fleet.owner))
        await fleet.members["member-2"].call("DELETE", CONFIG_MAPS.path("default", fleet.owner))
    await expect(row(page, "Clusters", fleet.owner)).to_have_count(0)
