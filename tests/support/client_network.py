"""Runs somebody else's client in a network of its own, which holds the test's stack and nothing more.

The E2B API and the gateway are at their usual addresses. The hosts of previews resolve too, and lead to the
gateway through TLS, as they do behind an Ingress. Any other name is recorded and fails the test.
"""

import asyncio
import contextlib
import os
import shutil
import socket
import struct
import sys
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.authority import Authority

SCRIPTS = Path(__file__).parents[1] / "clients"
ENVIRONMENTS = Path(sys.prefix, "clients")
LAUNCHER = Path(__file__).with_name("client_launcher.py")
INGRESS = "127.0.0.2"
# With these, a client does not even try to reach its makers.
OPT_OUTS = {
    "AGNO_TELEMETRY": "false",
    "ANONYMIZED_TELEMETRY": "false",  # Chroma, which CrewAI imports.
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_TRACKING": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "HARBOR_TELEMETRY": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "MASTRA_TELEMETRY_DISABLED": "1",
    "NO_UPDATE_NOTIFIER": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
RESOLVER_FILES = {"resolv.conf": "nameserver 127.0.0.1\n", "nsswitch.conf": "hosts: files dns\n"}
WITH_OWN_RESOLVER = (
    'for file in "$0"/*.conf; do mount --bind "$file" "/etc/${file##*/}" || exit; done; exec "$@"'
)


def environment_of(client):
    assert (ENVIRONMENTS / client / ".installed").exists(), f"`make clients` installs {client}"
    return ENVIRONMENTS / client


class ClientNetwork:
    """Clients get `home` as their home and working folder, and none of this process's variables but E2B's."""

    def __init__(self, world, directory):
        self._world = world
        self._etc = directory / "etc"
        self.home = directory / "home"
        self._variables = {name: value for name, value in os.environ.items() if name.startswith("E2B_")}
        self._cleanup = contextlib.AsyncExitStack()
        self._other_names = set()

    async def __aenter__(self):
        self.home.mkdir()
        self._etc.mkdir()
        for name, text in RESOLVER_FILES.items():
            (self._etc / name).write_text(text)
        self._authority = Authority(self._etc)
        return self

    async def __aexit__(self, error, *_):
        await self._cleanup.aclose()
        assert error or not self._other_names, f"a client looked up {sorted(self._other_names)}"

    async def spawn(self, *command, variables=None, **options):
        api, gateway = (urlsplit(self._variables[name]).port for name in ("E2B_API_URL", "E2B_SANDBOX_URL"))
        routes = [
            ("127.0.0.1", api, None),
            ("127.0.0.1", gateway, None),
            (INGRESS, gateway, self._authority.tls),
        ]
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                process = await self._world.spawn(
                    *(shutil.which("unshare"), "--map-root-user", "--net", "--mount"),
                    *("sh", "-c", WITH_OWN_RESOLVER, self._etc),
                    *(sys.executable, "-I", "-S", LAUNCHER, str(theirs.fileno())),
                    *(f"{host}:{port}" for host, port, _ in routes),
                    *("--", *command),
                    env=self._environment() | (variables or {}),
                    cwd=self.home,
                    pass_fds=[theirs.fileno()],
                    **{"stdin": asyncio.subprocess.DEVNULL, **options},
                )
            _, numbers, _, _ = await asyncio.to_thread(socket.recv_fds, ours, 1, len(routes) + 1)
        assert numbers, await process.communicate()
        names, *listeners = (socket.socket(fileno=number) for number in numbers)
        transport, _ = await asyncio.get_running_loop().create_datagram_endpoint(
            partial(_NameServer, self._other_names), sock=names
        )
        self._cleanup.callback(transport.close)
        for listener, (_, port, tls) in zip(listeners, routes, strict=True):
            server = await asyncio.start_server(partial(_relay, port), sock=listener, ssl=tls)
            self._cleanup.callback(server.close)
        return process

    async def outputs(self, *command, expect=0, stdin=None, variables=None):
        """Standard output and standard error."""
        piped = {} if stdin is None else {"stdin": asyncio.subprocess.PIPE}
        process = await self.spawn(*command, variables=variables, **piped)
        out, err = (stream.decode() for stream in await process.communicate(stdin))
        assert process.returncode == expect, out + err
        return out, err

    def _environment(self):
        trust = dict.fromkeys(("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"), str(self._authority.file))
        places = {"PATH": os.environ["PATH"], "HOME": str(self.home), "TMPDIR": str(self.home)}
        return self._variables | OPT_OUTS | trust | places | {"LANG": "C.UTF-8", "NO_COLOR": "1"}


async def _relay(port, reader, writer):
    async def pump(source, target):
        with contextlib.closing(target), contextlib.suppress(OSError):
            while chunk := await source.read(1 << 16):
                target.write(chunk)
                await target.drain()

    with contextlib.closing(writer), contextlib.suppress(OSError):
        answers, requests = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pump(reader, requests), pump(answers, writer))


class _NameServer(asyncio.DatagramProtocol):
    """Knows the names under the local stack's domain, `localhost`."""

    ANSWER, NO_SUCH_NAME = 0x8180, 0x8183
    # The question's name, type A, class IN, no caching, and four bytes.
    RECORD = struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(INGRESS)

    def __init__(self, other_names):
        self._other_names = other_names

    def connection_made(self, transport):
        self._transport = transport

    def datagram_received(self, query, address):
        labels, end = [], 12
        while size := query[end]:
            labels.append(query[end + 1 : end + 1 + size].decode())
            end += 1 + size
        is_known, wants_ipv4 = labels[-1:] == ["localhost"], query[end + 1 : end + 3] == b"\0\1"
        if not is_known:
            self._other_names.add(".".join(labels))
        records = [self.RECORD] if is_known and wants_ipv4 else []
        header = struct.pack("!5H", self.ANSWER if is_known else self.NO_SUCH_NAME, 1, len(records), 0, 0)
        self._transport.sendto(b"".join([query[:2], header, query[12 : end + 5], *records]), address)
