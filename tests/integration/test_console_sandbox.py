"""The tabs of a sandbox's page, in a real browser and on real sandboxes."""

import os
import re
import time
from urllib.parse import urlsplit

import aiohttp
import pytest
from playwright.async_api import expect

from tests.support.agent_pools import agent_spec, claim
from tests.support.console_pages import button, confirm, downloaded, rows_of
from tests.support.waiting import eventually, eventually_equal

PAGE = "<script>document.title = 'ran'</script><b>bold</b>"
ODD_NAME = '<i>naïve "#1" ?a=b&c;%20.html'


async def opened(world, console, tab, *, spec=None, stock=0, **options):
    await world.apply_pool(stock, **agent_spec(**spec or {}))
    sandbox = await claim(world, create_on_no_stock=True, **options)
    return sandbox, await console.open(f"/sandboxes/{sandbox.id}/{tab}")


def show(page, tab):
    return page.get_by_role("tab", name=tab).click()


async def test_a_terminal_resizes_and_outlasts_the_console_and_commands_show_their_output(
    live_world, console
):
    sandbox, page = await opened(live_world, console, "terminal", pause_when_idle_seconds=1000)
    terminal = page.get_by_role("group", name="Terminal")
    await expect(page.get_by_text("No terminal is open")).to_be_visible()
    assert await sandbox.commands() == []

    async def enter(line):
        await expect(terminal.get_by_role("status")).to_have_text("Connected")
        await terminal.click()
        await page.keyboard.insert_text(line)
        await page.keyboard.press("Enter")

    async def width():
        await enter("stty size > size")
        return int((await sandbox.run("cut -d' ' -f2 size")).stdout or 0)

    await button(page, "Open a terminal").click()
    await enter("kept=$((6 * 7)); echo \"$kept<b> ends after $TMOUT, not $(sh -c 'echo ${TMOUT:-ever}')\"")
    await expect(terminal).to_contain_text("42<b> ends after 1000, not ever")
    wide = await eventually(width)
    await page.set_viewport_size({"width": 900, "height": 700})

    async def is_narrower():
        return 0 < await width() < wide

    await eventually(is_narrower)
    await live_world.stop("console")
    await expect(terminal.get_by_role("status")).to_contain_text("Reconnecting")
    await live_world.start("console")
    await enter("seq 150000; echo still $kept")  # More than may be on its way at once.
    await expect(terminal).to_contain_text("still 42")
    await page.keyboard.press("Shift+Escape")
    await page.keyboard.press("Tab")
    await expect(button(page, "New terminal")).to_be_focused()

    await show(page, "Commands")
    await page.get_by_role("textbox", name="Command").fill("echo out$((1 + 1)); echo '<i>err' >&2; sleep 600")
    await page.keyboard.press("Enter")
    output = page.get_by_role("group", name="Output")
    await expect(output).to_contain_text(re.compile(r"(?=.*out2)(?=.*<i>err).*Running"))
    await button(page, "Kill").click()
    await confirm(page, "Kill")
    await expect(rows_of(page, "Commands").first).to_contain_text("killed")
    await sandbox.run("echo by a $((2 * 2))th party; exit 3")
    await rows_of(page, "Commands").filter(has_text="th party").get_by_role("button").click()
    await expect(output).to_contain_text(re.compile("by a 4th party.*Ended with exit code 3"))

    await show(page, "Terminal")
    await expect(terminal).to_contain_text("still 42")
    await button(page, "Close terminal").click()
    await confirm(page, "Kill the shell")
    await expect(terminal.get_by_role("status")).to_contain_text("Ended")


async def test_files_of_any_name_go_both_ways_and_are_never_a_page(live_world, console):
    sandbox, page = await opened(live_world, console, "files")
    rows, large = rows_of(page, "Files"), os.urandom(3 << 20)

    async def upload(name, content):
        file = {"name": name, "mimeType": "text/html", "buffer": content}
        await page.locator("input[type=file]").set_input_files(file)

    await button(page, "New folder").click()
    await page.get_by_role("dialog").get_by_label("Name").fill("a #b")
    await page.keyboard.press("Enter")
    await page.get_by_role("link", name="a #b").click()
    await expect(page.get_by_text("This folder is empty")).to_be_visible()
    await upload("large.bin", large)
    await upload(ODD_NAME, b"old")
    await expect(rows).to_have_count(2)
    assert await sandbox.files.read("a #b/large.bin") == large
    assert await downloaded(page, button(page, "Download large.bin")) == ("large.bin", large)

    await upload(ODD_NAME, b"unwanted")
    await confirm(page, "Cancel")
    assert await sandbox.files.read(f"a #b/{ODD_NAME}") == b"old"
    await upload(ODD_NAME, PAGE.encode())
    await confirm(page, "Replace")
    await eventually_equal(lambda: sandbox.files.read(f"a #b/{ODD_NAME}"), PAGE.encode())
    await page.get_by_role("link", name=ODD_NAME).click()
    await page.reload()
    await expect(page.get_by_role("dialog")).to_contain_text(PAGE)
    name, content = await downloaded(page, button(page.get_by_role("dialog"), "Download"))
    assert ("naïve" in name, content) == (True, PAGE.encode()) and await page.title() != "ran"
    await page.keyboard.press("Escape")

    # An upload that breaks off replaces nothing.
    token = await page.evaluate("JSON.parse(sessionStorage['sandfleet-session']).token")
    url, signed_in = f"{console.url}/api/sandboxes/{sandbox.id}/file", {"Authorization": f"Bearer {token}"}

    async def drafts():
        return [each for each in await sandbox.files.list("a #b") if each.name.startswith(".sandfleet-")]

    async def breaking():
        yield bytes(1 << 20)
        await eventually(drafts)
        raise OSError("the disk has gone")

    query = {"path": "a #b/large.bin", "replace": 1}
    with pytest.raises(aiohttp.ClientError):
        await live_world.http.put(url, params=query, data=breaking(), headers=signed_in)
    await eventually_equal(drafts, [])
    assert await sandbox.files.read("a #b/large.bin") == large
    async with live_world.http.post(url, params=query, data={"session": "wrong"}) as refused:
        assert refused.status == 401

    await button(page, "Delete large.bin").click()
    await confirm(page, "Delete")
    await expect(rows).to_have_count(1)

    page = await console.open(f"/sandboxes/{sandbox.id}/files", admin=True)
    await expect(page.get_by_text("Only its owner can see its files")).to_be_visible()
    token = await page.evaluate("JSON.parse(sessionStorage['sandfleet-session']).token")
    for method, path in ("GET", "file?path=.profile"), ("POST", "file?path=.profile"), ("POST", "terminals"):
        async with live_world.http.request(
            method,
            f"{console.url}/api/sandboxes/{sandbox.id}/{path}",
            json={"size": [80, 24]},
            headers={"Authorization": f"Bearer {token}"},
        ) as refused:
            assert refused.status == 403


async def test_looking_neither_keeps_a_sandbox_running_nor_wakes_it_and_its_page_outlasts_it(
    live_world, console
):
    sandbox, page = await opened(live_world, console, "overview", auto_resume=True, previews="public")
    await sandbox.run("echo said")
    for chart, unit in ("CPU", "%"), ("Memory", "iB"), ("Disk", "B"):
        await expect(page.get_by_role("figure", name=chart)).to_contain_text(re.compile(rf"Used \d.*{unit}"))

    async def idle_seconds():
        return (await sandbox.passively().agent.fetch("GET", "idle"))["seconds"]

    idle, began = await idle_seconds(), time.monotonic()
    await show(page, "Files")
    await expect(button(page, "Upload")).to_be_enabled()
    await show(page, "Commands")
    await rows_of(page, "Commands").get_by_role("button").click()
    await expect(page.get_by_role("group", name="Output")).to_contain_text("said")
    await show(page, "Terminal")
    await expect(button(page, "Open a terminal")).to_be_visible()
    looked = time.monotonic() - began
    assert await idle_seconds() >= idle + looked

    await button(page, "Pause").click()
    for tab in "Terminal", "Files", "Commands", "Overview":
        await show(page, tab)
        await expect(page.get_by_text("Looking at it does not wake it")).to_be_visible()
    await show(page, "Previews")
    await expect(page.get_by_role("link", name="Open")).to_be_visible()
    await show(page, "Timeline")
    events = page.get_by_role("listitem")
    await expect(events.filter(has_text="Pause requested").first).to_be_visible()
    await expect(events.filter(has_text="Wake requested")).to_have_count(0)
    assert (await live_world.client.get(sandbox.id)).state == "paused"

    await button(page, "Resume").click()
    await expect(events.filter(has_text="Resume requested").first).to_be_visible()
    await button(page, "Extend").click()
    await page.get_by_role("menuitem", name="8 hours").click()
    await expect(page.get_by_text("expires in 8 h")).to_be_visible()
    await button(page, "Release").click()
    await confirm(page, "Release")
    await expect(events.first).to_contain_text("Released")
    await page.goto(f"{console.url}/sandboxes/{sandbox.id}/files")
    await expect(page.get_by_role("alert")).to_contain_text("It was released")
    await expect(page.get_by_text("This sandbox has ended")).to_be_visible()


async def test_a_preview_has_another_origin_and_a_denial_leads_to_a_new_rule(live_world, internet, console):
    header = [{"transform": {"headers": {"X-Key": "sk-literal"}}}]
    network = {"allowInternetAccess": False, "allowOut": ["api.test"], "rules": {"api.test": header}}
    sandbox, page = await opened(
        live_world, console, "previews", spec={"firewall": {}}, previews="public", network=network
    )
    await sandbox.files.write("site/index.html", PAGE)
    await sandbox.start("python3 -m http.server 8123 --bind 127.0.0.1 -d site")
    await sandbox.run("until curl -s 127.0.0.1:8123; do sleep 0.1; done")
    await page.get_by_label("Port").fill("8123")
    await expect(page.get_by_role("link", name="Open")).to_have_attribute("href", sandbox.preview_url(8123))
    async with page.context.expect_page() as opening:
        await page.get_by_role("link", name="Open").click()
    preview = await opening.value
    await expect(preview).to_have_title("ran")
    assert urlsplit(preview.url).hostname != urlsplit(console.url).hostname
    assert await preview.evaluate("[window.opener, localStorage.length, sessionStorage.length]") == [
        None,
        0,
        0,
    ]
    await preview.close()

    async def reached():
        fetch = "for host in api.test other.test; do curl -s -m 20 https://$host/; done"
        return (await sandbox.run(fetch)).stdout.split()

    assert await reached() == ["api.test"]
    await show(page, "Network")
    await expect(page.get_by_role("switch")).not_to_be_checked()
    await expect(rows_of(page, "Denials")).to_contain_text([re.compile("other.test.*The internet is off")])
    await page.get_by_role("textbox", name="Denied").fill("not-a-range")
    await page.keyboard.press("Enter")
    await button(page, "Apply").click()
    await expect(page.get_by_role("alert")).to_contain_text("not-a-range")
    await button(page, "Discard").click()
    await button(page, "Allow other.test").click()
    await button(page, "Apply").click()
    await expect(page.get_by_text("These rules are in force")).to_be_visible()
    assert await reached() == ["api.test", "other.test"]
    assert [each.headers.get("X-Key") for each in internet.requests] == ["sk-literal", "sk-literal", None]
    assert "sk-literal" not in await page.content()


async def test_snapshots_are_taken_claimed_and_deleted_and_forks_lead_back(live_world, console):
    sandbox, page = await opened(live_world, console, "snapshots", stock=1)
    await sandbox.files.write("note", "kept")
    await page.get_by_label("Name of the snapshot").fill("prepared")
    await button(page, "Take a snapshot").click()
    await expect(rows_of(page, "Snapshots")).to_have_text([re.compile("prepared.*ready")])
    await expect(page.get_by_label("Name of the snapshot")).to_be_empty()
    await page.get_by_label("Name of the snapshot").fill("prepared")
    await button(page, "Take a snapshot").click()
    await expect(page.get_by_role("dialog")).to_contain_text("Move the name prepared?")
    await confirm(page, "Cancel")
    assert len(await live_world.client.snapshots()) == 1

    await button(page, "Fork").click()
    await rows_of(page, "Forks").filter(has_text="running").get_by_role("link").click()
    await expect(page.get_by_role("link", name=sandbox.id)).to_be_visible()
    fork = await live_world.client.get(page.url.rpartition("/")[2])
    assert (fork.forked_from, await fork.files.read("note")) == (sandbox.id, b"kept")

    await page.go_back()
    await button(rows_of(page, "Snapshots"), "Claim").click()
    await page.get_by_role("dialog").get_by_label("Name").fill("restored")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("heading", name="restored")).to_be_visible()
    assert await (await live_world.client.get(claim="restored")).files.read("note") == b"kept"

    await page.go_back()
    await button(page, "Delete prepared").click()
    await confirm(page, "Delete")
    await expect(page.get_by_text("It has no snapshots")).to_be_visible()
    assert await live_world.client.snapshots() == []
