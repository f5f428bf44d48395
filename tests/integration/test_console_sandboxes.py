"""The console's table of sandboxes and its batches, in a real browser."""

import asyncio
import csv
import json
import re

from playwright.async_api import expect

from sandfleet.client import AsyncClient
from sandfleet.kube.resource import PODS
from tests.support.agent_pools import claim
from tests.support.console_pages import button, confirm, downloaded, rows_of
from tests.support.waiting import eventually_equal

VOLUME = {
    "metadata": {"name": "data"},
    "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}},
}
MANY = 80
MOST_ROWS_IN_PAGE = 35


def frames_of(page):
    """A list that fills with what the page's WebSockets receive."""
    frames = []
    page.on("websocket", lambda socket: socket.on("framereceived", lambda frame: frames.append(frame)))
    return frames


async def test_an_owner_claims_filters_pauses_resumes_and_releases(world, console):
    await asyncio.gather(world.full_pool(2, "bare"), world.full_pool(2, volumeClaimTemplates=[VOLUME]))
    page = await console.open("/sandboxes")
    rows = rows_of(page, "Sandboxes")
    await expect(page.get_by_text("You have no sandboxes")).to_be_visible()

    await button(page, "Claim").click()
    form = page.get_by_role("dialog")
    await expect(form.get_by_label("Pool or template")).to_have_value("bare (2 warm)")
    await form.get_by_label("Name").fill("not a name")
    await button(form, "Claim").click()
    await expect(form.get_by_role("alert")).to_contain_text("must be 1-63 of")
    await form.get_by_label("Name").fill("web")
    await form.get_by_label("How many").fill("2")
    await form.get_by_label("Labels").fill("run=1")
    await form.get_by_label("Labels").press("Enter")
    await button(form, "Claim").click()
    await expect(rows).to_have_count(2)
    assert page.url.endswith("/sandboxes?batch=web")
    assert [each.labels for each in await world.client.list(batch="web")] == [{"run": "1"}] * 2

    await button(page, "Any batch").click()
    kept = await claim(world, id="kept", labels={"run": "2"})
    await expect(rows).to_have_count(3)
    await page.get_by_label("Label selector").fill("run!=1")
    await expect(rows).to_have_text([re.compile("kept")])
    await page.reload()
    await expect(rows).to_have_text([re.compile("kept")])
    await page.get_by_label("Label selector").fill("run=(")
    await expect(page.get_by_role("alert")).to_contain_text("selector")
    await page.get_by_label("Label selector").clear()
    await expect(rows).to_have_count(3)

    # The two without a volume would lose their files.
    await page.get_by_label("Select all").check()
    await button(page, "Pause 3").click()
    failures = page.get_by_role("alert").filter(has_text="Could not pause 2 of 3 sandboxes")
    await expect(failures.get_by_role("link")).to_have_count(2)
    await expect(failures).to_contain_text("acceptDataLoss")
    await expect(rows.filter(has_text="paused")).to_have_text([re.compile("kept")])
    await button(page, "Resume 1").click()
    await expect(rows.filter(has_text="running")).to_have_count(3)

    # The selection still has all three, but an action reaches only those that show.
    await page.get_by_label("Search").fill("web-")
    await button(page, "Release 2").click()
    await confirm(page, "Cancel")
    assert len(await world.client.list()) == 3
    await button(page, "Release 2").click()
    await confirm(page, "Release")
    await expect(page.get_by_text("No sandbox matches")).to_be_visible()
    assert [each.id for each in await world.client.list()] == [kept.id]


async def test_a_long_table_has_few_rows_in_the_page_and_gets_only_changes(world, console):
    await world.apply_pool(0)
    options = {"namespace": world.namespace, "create_on_no_stock": True, "timeout_seconds": 120}
    claimed = [each.sandbox async for each in world.client.claim_batch("pool", MANY, **options)]
    page = await console.new_page()
    frames = frames_of(page)
    await page.goto(f"{console.url}/sandboxes?order=claim{await console.link()}")
    await button(page, "Sign in").click()
    table, rows = page.get_by_role("table"), rows_of(page, "Sandboxes")
    await expect(table).to_have_attribute("aria-rowcount", str(MANY + 1))
    assert 10 < await rows.count() < MOST_ROWS_IN_PAGE

    await rows.first.get_by_role("link").focus()
    await page.keyboard.press("End")
    last = max(claimed, key=lambda sandbox: sandbox.claim)
    await expect(page.get_by_role("link", name=last.claim, exact=True)).to_be_focused()
    assert await rows.count() < MOST_ROWS_IN_PAGE
    await page.keyboard.press("Space")
    await expect(page.get_by_text("1 selected")).to_be_visible()

    assert not any(sandbox.token in frame for sandbox in claimed for frame in frames)
    frames.clear()
    await last.release()
    await expect(table).to_have_attribute("aria-rowcount", str(MANY))
    assert [json.loads(each) for each in frames if each] == [
        {"changed": [], "gone": [last.id], "isComplete": True}
    ]

    await page.get_by_label("Select all").check()
    await button(page, f"Release {MANY - 1}").click()
    await confirm(page, "Release")
    await expect(page.get_by_text("You have no sandboxes")).to_be_visible()


async def test_an_owner_sees_only_its_own_and_the_administrator_sees_all_without_tokens(world, console):
    elsewhere = await world.new_namespace()
    await asyncio.gather(world.full_pool(2), world.full_pool(1, namespace=elsewhere))
    own = await claim(world, id="own", annotations={"note": "<img src=/x onerror=alert(1)>"})
    beyond = await world.client.claim("pool", namespace=elsewhere, id="beyond-1")
    async with AsyncClient(world.stack.nats_url, owner=f"{world.owner}-b") as other:
        foreign = await other.claim("pool", namespace=world.namespace, id="foreign")

    page = await console.open("/sandboxes")
    await expect(rows_of(page, "Sandboxes")).to_have_text([re.compile(own.id)])
    token = await page.evaluate("JSON.parse(sessionStorage['sandfleet-session']).token")

    async def post(path, **body):
        headers = {"Authorization": f"Bearer {token}"}
        async with world.http.post(f"{console.url}/api/{path}", json=body, headers=headers) as response:
            return await response.json()

    refused = await post("sandbox-actions", verb="release", sandboxes=[foreign.id, beyond.id])
    assert [each["code"] for each in refused["failures"]] == ["not_found"] * 2
    # Were it sent, closing the page would withdraw it, and so release the sandbox of that name.
    for form in {"id": "beyond-1"}, {"id": "beyond", "count": 2}:
        refused = await post("sandboxes", pool="pool", **form)
        assert refused["error"]["message"] == "another claim has the name beyond-1"
    assert (await post("sandboxes", pool="pool", id="own"))["error"]["code"] == "conflict"
    for hidden in foreign, beyond:
        await page.goto(f"{console.url}/sandboxes/{hidden.id}")
        await expect(page.get_by_text("There is no such sandbox")).to_be_visible()

    await page.goto(f"{console.url}/sandboxes/{own.id}")
    await expect(page.get_by_role("cell", name=own.annotations["note"])).to_be_visible()
    for tab, lack in ("Terminal", "does not run the agent"), ("Network", "has no firewall"):
        await page.get_by_role("tab", name=tab).click()
        await expect(page.get_by_role("tabpanel")).to_contain_text(lack)

    page = await console.new_page(viewport={"width": 380, "height": 700}, color_scheme="dark")
    frames = frames_of(page)
    await page.goto(f"{console.url}/sandboxes?q={world.owner}{await console.link(admin=True)}")
    await expect(rows_of(page, "Sandboxes")).to_have_count(3)
    assert await page.evaluate("document.documentElement.scrollWidth") <= 380
    await page.get_by_role("link", name="foreign").click()
    await button(page, "Release").click()
    await confirm(page, "Release")
    await expect(page.get_by_role("alert").filter(has_text="It was released")).to_contain_text(
        "administrator"
    )
    await page.get_by_role("tab", name="Timeline").click()
    await expect(page.get_by_role("listitem").first).to_contain_text("Released")
    assert frames and not any(each.token in frame for each in (own, foreign) for frame in frames)


async def test_a_batchs_report_shows_its_verdicts_its_waits_and_the_claims_to_run_again(world, console):
    await world.full_pool(3)
    page = await console.open("/batches", permissions=["clipboard-read", "clipboard-write"])
    await expect(page.get_by_text("There are no batches yet")).to_be_visible()
    released, lost, running = [await claim(world, id=f"run-{number}", batch="run") for number in range(3)]
    await released.release()

    await expect(rows_of(page, "Batches").get_by_role("img")).to_have_accessible_name("1 user, 2 pending")
    await page.get_by_role("link", name="run", exact=True).click()
    rows = rows_of(page, "Claims")
    await expect(rows).to_have_count(3)
    await expect(page.get_by_role("figure", name="Waits")).to_contain_text("Warm 3")
    await expect(page.get_by_role("group", name="Served warm")).to_contain_text("100%")

    await world.kube.call("POST", PODS.path(world.namespace, lost.name) + "/eviction", eviction_of(lost))
    await expect(page.get_by_role("group", name="The platform's doing")).to_contain_text("1 evicted")
    await page.get_by_role("group", name="Claims to show").get_by_text("to run again").click()
    await expect(rows).to_have_text([re.compile(r"run-1.*platform.*evicted")])
    assert page.url.endswith("/batches/run?show=again")
    await button(page, "Copy those to run again").click()
    await eventually_equal(lambda: page.evaluate("navigator.clipboard.readText()"), "run-1")

    name, content = await downloaded(page, button(page, "Download CSV"))
    verdicts = [(row["claim"], row["verdict"]) for row in csv.DictReader(content.decode().splitlines())]
    assert (name, verdicts) == ("run.csv", [("run-0", "user"), ("run-1", "platform"), ("run-2", "pending")])
    await page.get_by_role("link", name="Its sandboxes").click()
    await expect(rows_of(page, "Sandboxes").filter(has_text="running")).to_contain_text(running.id)

    page = await console.open(f"/batches?q={world.owner}", admin=True)
    await page.get_by_role("link", name="run", exact=True).click()
    await expect(rows_of(page, "Claims")).to_have_count(3)


def eviction_of(sandbox):
    return {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": sandbox.name}}
