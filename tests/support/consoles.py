"""A real browser on a test's own console. A page that asks for anything but its stack fails the test."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time
from urllib.parse import urlsplit

from playwright.async_api import async_playwright, expect

from sandfleet.resources.keys.console import ADMIN, Pass, ensure_signing_key
from sandfleet.resources.names import SYSTEM_NAMESPACE
from tests.support.agent_pools import api_key

WAIT_MILLISECONDS = 30_000
MARKUP = '<img src="/markup" onerror="throw 1">'
FLAGS = (
    *(
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-sync",
        "--no-proxy-server",
    ),
    *("--disable-background-networking", "--disable-component-update", "--disable-extensions"),
    *("--disable-dev-shm-usage", "--hide-scrollbars", "--remote-debugging-port=0"),
    # Names under localhost and test stand for previews and for other sites. No other name resolves.
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP *localhost 127.0.0.1, "
    "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextlib.contextmanager
def running_browser(directory):
    """Yields the address at which each test's event loop attaches to it."""
    program = os.environ.get("SANDFLEET_TEST_BROWSER") or shutil.which("chromium")
    assert program, "the console's tests need chromium on PATH, or a browser in SANDFLEET_TEST_BROWSER"
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    command = ["setpriv", "--pdeathsig=KILL", program, *FLAGS, *as_root, f"--user-data-dir={directory}"]
    with (directory / "log").open("wb") as log:
        browser = subprocess.Popen([*command, "about:blank"], stdout=log, stderr=log, start_new_session=True)
    try:
        give_up_at = time.monotonic() + 120
        while not (found := re.search(r"listening on (ws://\S+)\n", said := (directory / "log").read_text())):
            assert browser.poll() is None and time.monotonic() < give_up_at, said
            time.sleep(0.05)
        yield found[1]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(browser.pid, signal.SIGKILL)
        browser.wait()


class Console:
    """`faults` are the pages' script errors, and what they asked for that they must not."""

    def __init__(self, world, browser_address):
        self._world = world
        self._browser_address = browser_address
        self._cleanup = contextlib.AsyncExitStack()
        self.url = world.stack.env["SANDFLEET_CONSOLE_URL"]
        self.ports = {urlsplit(url).port for url in (self.url, world.stack.gateway_url())}
        self.faults = []

    async def __aenter__(self):
        expect.set_options(timeout=WAIT_MILLISECONDS)
        await self._world.start("console")
        self.key = await api_key(self._world)
        playwright = await self._cleanup.enter_async_context(async_playwright())
        self._browser = await playwright.chromium.connect_over_cdp(self._browser_address)
        return self

    async def __aexit__(self, *_):
        await self._cleanup.aclose()
        assert not self.faults, self.faults

    async def link(self, *, admin=False, key=None):
        """The fragment that `sandfleet console` would print."""
        if admin:
            signing_key = await ensure_signing_key(self._world.kube, SYSTEM_NAMESPACE)
            return f"#sign-in={Pass.issue('link', ADMIN, signing_key, time.time())}"
        async with self._world.http.post(f"{self.url}/api/link", json={"key": key or self.key}) as response:
            return f"#sign-in={(await response.json())['link']}"

    async def new_page(self, **options):
        """In a new profile, in which nobody has signed in. `options` are those of a context."""
        defaults = {"viewport": {"width": 1360, "height": 860}, "reduced_motion": "reduce"}
        context = await self._browser.new_context(**defaults | options)
        self._cleanup.push_async_callback(context.close)
        context.set_default_timeout(WAIT_MILLISECONDS)
        context.on("request", lambda request: self._check(request.url))
        context.on("page", lambda page: page.on("websocket", lambda socket: self._check(socket.url)))
        context.on("weberror", lambda failure: self.faults.append(failure.error.stack or str(failure.error)))
        context.on("console", self._note_refusal)
        return await context.new_page()

    async def open(self, path="/", *, admin=False, key=None, **options):
        """Returns a page that is signed in: by default as the test's owner, in the test's namespace."""
        page = await self.new_page(**options)
        await page.goto(self.url + path + await self.link(admin=admin, key=key))
        if not admin:
            await page.get_by_role("button", name="Sign in").click()
        await expect(page.get_by_role("main")).to_be_visible()
        return page

    def _check(self, url):
        asked = urlsplit(url)
        is_local = re.fullmatch(r"127\.0\.0\.1|(.+\.)?localhost|.+\.test", asked.hostname or "")
        if asked.scheme not in ("data", "blob") and not (is_local and asked.port in self.ports):
            self.faults.append(f"a page asked for {url}")

    def _note_refusal(self, message):
        """What the policy stops never becomes a request."""
        is_ours = message.location.get("url", "").startswith(self.url)
        if is_ours and "Content Security Policy" in message.text:
            self.faults.append(message.text)
