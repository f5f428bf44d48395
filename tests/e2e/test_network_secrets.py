"""G14's secrets in a stock pool: the server gets them, and nothing else does."""

import asyncio
import secrets

import e2b as sdk

from sandfleet.client.connection import connect
from tests.e2e import node, pools
from tests.e2e.internet.attempts import new_mark, only, shell
from tests.e2e.internet.hosts import API
from tests.e2e.internet.network import arrivals
from tests.e2e.shell import run
from tests.support.stream_contents import all_stored

CLIENTS = (
    "curl -fsSL '{}'",
    "sudo curl -fsSL '{}'",
    """python -c 'import urllib.request as r; print(r.urlopen("{}").read().decode())'""",
    """node -e 'fetch("{}").then(r => r.text()).then(console.log)'""",
)
KEYS = "sk-[0-9a-f]{32}"
# All of a sandbox that is not as its image has it, and what its processes were started with. It goes by
# ctime, because a restored file keeps its mtime, which may be from before the Pod began.
SEARCH = (
    "{ cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; find / -path /proc -prune -o -path /sys -prune"
    " -o -type f \\( -cnewer /etc/hostname -o -path '/run/*' \\) -exec cat {} +; } 2> /dev/null"
    f" | grep -aoE '{KEYS}' | sort -u"
)
# Kubernetes' objects, and every container's log.
STORES = ("/var/lib/etcd", "/var/log/pods")


def new_key():
    return f"sk-{secrets.token_hex(16)}"


def with_header(value):
    return [{"transform": {"headers": {"Authorization": f"Bearer {value}"}}}]


def seen(sandbox, url, client=CLIENTS[0]):
    """The host and the Authorization of each request that arrived."""
    mark = new_mark()
    shell(sandbox, client.format(url.replace("MARK", mark)))
    return [(words[0], words[-1]) for words in (each.text.split() for each in arrivals(mark))]


async def in_streams():
    bus = await connect(None)
    try:
        return await all_stored(bus)
    finally:
        await bus.close()


def test_g14_a_secret_reaches_its_host_from_any_client_and_is_nowhere_else(e2b, namespace):
    node.apply(pools.stock_pool(namespace, "base"))
    pools.wait_until_full(namespace, "base")
    stored, literal, newer, careless = (new_key() for _ in range(4))
    sdk.Secret.create("key", stored)
    rules = {
        "api.example.com": with_header(sdk.Secret.fill("key")),
        "*.files.example.com": with_header(literal),
    }
    network = only("api.example.com", "*.files.example.com", "other.example.org", rules=rules)
    sandbox = sdk.Sandbox.create(network=network, metadata={"key": careless}, timeout=900)

    redirect = "https://api.example.com/MARK?to=https://other.example.org/MARK"
    for client in CLIENTS:
        assert seen(sandbox, redirect, client) == [("api.example.com", stored), ("other.example.org", "-")]
    assert seen(sandbox, "https://eu.files.example.com/MARK") == [("eu.files.example.com", literal)]
    assert seen(sandbox, "http://api.example.com/MARK") == [("api.example.com", "-")]
    # That host has the same address.
    fronted = "curl -s -H 'Host: neighbour.example.org' '{}'; true"
    assert seen(sandbox, "https://api.example.com/MARK", fronted) == []
    assert shell(sandbox, "curl -fsS https://api.example.com/") == API

    sdk.Secret.update("key", newer)
    node.wait_for(lambda: seen(sandbox, "https://api.example.com/MARK") == [("api.example.com", newer)])
    sandbox.files.write("note", careless)
    [child] = sandbox.fork(request_timeout=300)
    assert seen(child, "https://api.example.com/MARK") == [("api.example.com", newer)]

    # Each search finds the key that was handled carelessly, and no other. The child has all of a snapshot.
    assert [shell(each, SEARCH, "root") for each in (sandbox, child)] == [careless] * 2
    on_disk = run("grep", "-rahoE", "--devices=skip", KEYS, *STORES, check=False)
    for text in (on_disk, asyncio.run(in_streams()), str(sandbox.get_info())):
        assert [key for key in (stored, literal, newer, careless) if key in text] == [careless]

    sdk.Secret.destroy("key")
    node.wait_for(lambda: seen(sandbox, "https://api.example.com/MARK") == [("api.example.com", "-")])
