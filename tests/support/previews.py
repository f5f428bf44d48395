"""Servers inside a sandbox, and a browser's requests to them."""

import shlex
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.waiting import eventually

DEV_SERVER = Path(__file__).with_name("dev_server.py").read_text()
DOMAIN = "previews.example.test"


def serve_command(*addresses):
    """For a shell. Each address is HOST:PORT, with =CERTIFICATE for TLS."""
    return f"python3 -c {shlex.quote(DEV_SERVER)} {' '.join(addresses)} >/dev/null 2>&1 &"


def host_of(sandbox_id, port):
    return f"{port}-{sandbox_id}.{DOMAIN}"


async def view(world, sandbox_id, port, path="/", headers=None, method="GET", **options):
    """The status, the headers and the JSON of a request to a preview's host."""
    url, headers = world.stack.gateway_url() + path, {"Host": host_of(sandbox_id, port), **(headers or {})}
    assert urlsplit(url).hostname == "127.0.0.1"
    async with world.http.request(method, url, headers=headers, allow_redirects=False, **options) as response:
        is_json = response.content_type == "application/json"
        return response.status, response.headers, await response.json() if is_json else None


async def served(world, sandbox_id, port, headers=None):
    """What the server saw, once it answers."""

    async def answer():
        status, _, seen = await view(world, sandbox_id, port, headers=headers)
        assert status == 200, seen
        return seen

    return await eventually(answer)
