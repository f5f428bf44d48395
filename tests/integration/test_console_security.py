"""Who may see what in the console, and what other pages can do to it."""

import re
from urllib.parse import urlsplit

from playwright.async_api import expect

from sandfleet.console.screens import SCREENS
from sandfleet.resources.keys.api_keys import hash_of, remove_keys
from sandfleet.resources.names import SYSTEM_NAMESPACE
from tests.support.agent_pools import agent_spec, api_key, claim
from tests.support.waiting import eventually
from tests.support.world import UNSCHEDULABLE

# Each gives what a script of the page can learn: the status or the close code, and the first body.
CALL = """async ([method, url, token]) => {
    const headers = token ? {Authorization: `Bearer ${token}`} : {};
    return fetch(url, {method, headers}).then(async (r) => [r.status, await r.text()], () => ["blocked", ""]);
}"""
FEED = """([url, token]) => new Promise((resolve) => {
    const socket = new WebSocket(url.replace("http", "ws"));
    socket.onopen = () => socket.send(token);
    socket.onmessage = ({data}) => data && (resolve(["open", data]), socket.close());
    socket.onclose = ({code}) => resolve([code, ""]);
})"""
TOKEN = "JSON.parse(sessionStorage.getItem('sandfleet-session')).token"
NEVER_OPENED = 1006


def filled_in(path):
    return re.sub(r"\{[^}]*\}", "x", path)


async def test_nothing_shows_without_a_key_and_no_key_is_left_behind(world, console):
    await world.full_pool(1, "private-pool")
    page = await console.new_page()
    await page.goto(f"{console.url}/pools")
    await page.get_by_label("API key").fill("e2b_" + "0" * 40)
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("This is not a key")).to_be_visible()
    assert "private-pool" not in await page.content()

    link = (await console.link()).partition("=")[2]
    forged = re.sub(r"^link\.(\w+)\.\w+", r"session.\1.admin", link)
    for routes in SCREENS:
        for token in ("", link, forged, console.key):
            for method, path, _ in (*routes.calls, *(("POST", *each) for each in routes.downloads)):
                assert (await page.evaluate(CALL, [method, filled_in(path), token]))[0] == 401, path
        for path, _ in (*routes.feeds, *routes.sockets):
            assert await page.evaluate(FEED, [f"{console.url}/ws{filled_in(path)}", forged]) == [4401, ""], (
                path
            )

    await page.get_by_label("API key").fill(console.key)
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("link", name="private-pool")).to_be_visible()
    assert console.key not in await page.evaluate("JSON.stringify([localStorage, sessionStorage, location])")
    assert await page.context.cookies() == []

    printed = (await world.run("sandfleet", "console")).strip()
    second = await page.context.new_page()
    await second.goto(printed)
    await second.get_by_role("button", name="Sign in").click()
    await expect(second.get_by_role("group", name="Signed in as")).to_contain_text("defaultin default")
    assert second.url == f"{console.url}/"
    assert "e2b_" not in printed + world.stack.log_path("console").read_text()

    await second.get_by_role("button", name="Sign out").click()
    await page.reload()
    await expect(page.get_by_label("API key")).to_be_visible()


async def test_an_owner_sees_only_its_own_and_the_administrator_sees_all(world, console):
    elsewhere = await world.new_namespace()
    await world.apply_pool(1, "shared", template=UNSCHEDULABLE)
    await world.apply_pool(0, "theirs", owner="other")
    await world.apply_pool(0, "far-away", elsewhere)
    await world.submit(world.claim_body("their-claim", pool="shared"), "other")
    page = await console.open()
    admins = await console.new_page()
    await admins.goto((await world.run("sandfleet", "console", "--admin")).strip())

    await expect(admins.get_by_role("region", name="Claims that wait")).to_contain_text("their-claim")
    for pool in ("shared", "theirs", "far-away"):
        await expect(admins.get_by_role("region", name=f"Pool {pool}")).to_be_visible()
    await expect(page.get_by_role("region", name=re.compile("^Pool "))).to_have_count(1)
    token = await page.evaluate(TOKEN)

    async def feed(path):
        return await page.evaluate(FEED, [f"{console.url}/ws/api/{path}", token])

    for path in ("pools", "pools/activity?seconds=60"):
        state, sent = await feed(path)
        assert state == "open" and "shared" in sent and not re.search("their|far-away", sent), sent
    for path in ("fleet", f"pools?namespace={elsewhere}", f"templates/{elsewhere}/{world.owner}/app"):
        assert await feed(path) == [4403, ""], path
    assert await feed(f"builds/{world.namespace}/other/x") == [4404, ""]
    assert (await page.evaluate(CALL, ["GET", "/api/search?kind=pods", token]))[0] == 403
    await world.ask("release", {"claim": "their-claim"}, "other")

    await world.run("sandfleet", "console", "--end-sessions")
    for each in (page, admins):
        await expect(each.get_by_role("alert")).to_contain_text("revoked")
        assert "shared" not in await each.inner_text("body")


async def test_a_revoked_key_ends_its_own_sessions_alone(world, console):
    revoked, other = await console.open(), await console.open(key=await api_key(world))
    link = await console.link()
    await remove_keys(world.kube, SYSTEM_NAMESPACE, [hash_of(console.key)])
    await expect(revoked.get_by_role("alert")).to_contain_text("its key was revoked")
    await revoked.goto(f"{console.url}/pools{link}")
    await expect(revoked.get_by_role("alert")).to_contain_text("This link has expired or was revoked")
    await other.reload()
    await expect(other.get_by_text("There is no pool yet")).to_be_visible()


async def test_a_sandboxs_page_can_neither_reach_the_session_nor_act_through_it(live_world, console):
    world = live_world
    await world.full_pool(1, **agent_spec())
    sandbox = await claim(world, previews="public")
    await sandbox.files.write("index.html", "<!doctype html><h1>From the sandbox</h1>")
    await sandbox.start("python3 -m http.server 8000 --bind 127.0.0.1")
    page = await console.open()
    token, feed = await page.evaluate(TOKEN), f"{console.url}/ws/api/pools"
    assert (await page.evaluate(FEED, [feed, token]))[0] == "open"
    strangers_link = await console.link(key=await api_key(world, owner="stranger"))
    theirs = await page.context.new_page()

    # The first differs from the console only in its port.
    for url in (sandbox.url_for(8000, "/"), sandbox.preview_url(8000, "/")):

        async def is_served(url=url):
            return (await theirs.goto(url)).ok

        await eventually(is_served)
        await expect(theirs.get_by_role("heading")).to_have_text("From the sandbox")
        assert await theirs.evaluate("[localStorage.length, sessionStorage.length, document.cookie]") == [
            0,
            0,
            "",
        ]
        # Even a page that had the token would be refused.
        assert await theirs.evaluate(FEED, [feed, token]) == [NEVER_OPENED, ""]
        assert await theirs.evaluate(CALL, ["POST", f"{console.url}/api/session", token]) == ["blocked", ""]
        await theirs.evaluate(
            """(url) => new Promise((onload) => document.body.append(
                Object.assign(document.createElement("iframe"), {src: url, onload})))""",
            console.url,
        )
        assert not [frame for frame in theirs.frames if await frame.locator("#app").count()]

    async with page.context.expect_page() as opening:
        await theirs.evaluate("(url) => void open(url)", f"{console.url}/{strangers_link}")
    opened = await opening.value
    await expect(opened.get_by_role("heading")).to_contain_text("Sign in as stranger")
    await opened.get_by_role("button", name="Cancel").click()
    await expect(opened.get_by_role("group", name="Signed in as")).to_contain_text(world.owner)

    # A name of somebody else's that leads here, and the name of a preview.
    for host in ("rebound.test", f"8000-{sandbox.id}.localhost"):
        refused = await theirs.goto(f"http://{host}:{urlsplit(console.url).port}/")
        assert refused.status == 403 and "is not the console's name" in await refused.text()
    for origin in (world.stack.gateway_url(), "null"):
        asked = {"json": {"key": console.key}, "headers": {"Origin": origin}}
        async with world.http.post(f"{console.url}/api/session", **asked) as response:
            assert response.status == 403

    # Whatever got into the console's page could neither run nor send anything away.
    assert await page.evaluate(CALL, ["GET", sandbox.url_for(8000, "/"), ""]) == ["blocked", ""]
    await page.evaluate("""() => document.body.append(
        Object.assign(document.createElement("script"), {textContent: "window.hasRun = true"}))""")
    assert await page.evaluate("window.hasRun") is None
    console.faults[:] = [fault for fault in console.faults if "Content Security Policy" not in fault]
