"""An internet of our own for a local stack's sandboxes, in a network namespace that has no way out.

`python -m tests.support.internet [DIRECTORY]` serves it to that stack until it is interrupted.

Every name under `test`, `example` and `example.com` resolves, each to an address of its own. Every address
has HTTP on ports 80 and 8000, HTTPS on 443 and a UDP echo on 7. The firewall trusts the servers' authority,
and so do the sandboxes that have a firewall. The paths are:

- `/bytes/N`, which gives N bytes
- `/redirect?to=URL`
- any other, which gives the host's name
"""

import asyncio
import contextlib
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
from aiohttp import web

from sandfleet.devstack import Stack
from sandfleet.devstack.processes import Process
from sandfleet.devstack.uplink import Uplink
from tests.support.authority import Authority

HOLDER = Path(__file__).with_name("network_holder.py")
DIAL = Path(__file__).with_name("dial.py")
RESOLVER = "203.0.113.53"
PUBLIC = [f"203.0.113.{number}" for number in range(1, 33)]
PRIVATE, LINK_LOCAL, IPV6 = "10.99.0.1", "169.254.99.1", "2001:db8::1"
ADDRESSES = [*PUBLIC, RESOLVER, PRIVATE, LINK_LOCAL, IPV6]
DOMAINS = (".test", ".example", ".example.com")
ECHO_PORT = 7
CHUNK = bytes(2**20)


@dataclass(frozen=True)
class Request:
    url: str
    address: str
    """The server's."""
    headers: object


class Internet:
    """Only sandboxes that start while it is open are on it."""

    def __init__(self, stack):
        self._stack = stack
        self._cleanup = contextlib.AsyncExitStack()
        self.names = {}
        """From a name to its address. A test may add to it."""
        self.requests, self.queries, self.datagrams = [], [], []

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as self._cleanup:
            directory = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
            self.authority = Authority(directory)
            holder = self._start_holder()
            await self._serve()
            self._stack.set_uplink(
                Uplink(
                    holder=Process.find(holder.pid), resolver=RESOLVER, authorities=str(self.authority.file)
                )
            )
            self._cleanup.callback(self._stack.set_uplink, None)
            self._cleanup = self._cleanup.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._cleanup.aclose()

    def address(self, name):
        """After 32 names, addresses are shared."""
        return self.names.setdefault(name, PUBLIC[len(self.names) % len(PUBLIC)])

    def _start_holder(self):
        command = ["unshare", "--map-root-user", "--net", sys.executable, "-P", HOLDER, *ADDRESSES]
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            holder = self._cleanup.enter_context(subprocess.Popen(command, stdin=theirs))
        self._cleanup.enter_context(self._channel)  # Closing it ends the holder.
        return holder

    def _bound(self, address, port, kind=socket.SOCK_STREAM):
        self._channel.send(bytes([socket.AF_INET6 if ":" in address else socket.AF_INET, kind]))
        _, (descriptor,), _, _ = socket.recv_fds(self._channel, 2, 1)
        made = self._cleanup.enter_context(socket.socket(fileno=descriptor))
        made.set_inheritable(False)
        made.bind((address, port))
        return made

    async def _serve(self):
        runner = web.ServerRunner(web.Server(self._answer, access_log=None), shutdown_timeout=0.1)
        await runner.setup()
        for port, tls in ((80, None), (8000, None), (443, self.authority.tls)):
            await web.SockSite(runner, self._bound("::", port), ssl_context=tls).start()
        self._cleanup.push_async_callback(runner.cleanup)
        for address, port, answer in [
            (RESOLVER, 53, self._resolve),
            *((address, ECHO_PORT, self._echo) for address in ADDRESSES),
        ]:
            transport, _ = await asyncio.get_running_loop().create_datagram_endpoint(
                lambda answer=answer: _Answering(answer), sock=self._bound(address, port, socket.SOCK_DGRAM)
            )
            self._cleanup.callback(transport.close)

    async def _answer(self, request):
        address = request.get_extra_info("sockname")[0].removeprefix("::ffff:")
        self.requests.append(Request(str(request.url), address, request.headers))
        if request.path == "/redirect":
            return web.Response(status=302, headers={"Location": request.query["to"]})
        if not request.path.startswith("/bytes/"):
            return web.Response(text=f"{request.url.host}\n")
        response = web.StreamResponse()
        response.content_length = size = int(request.url.name)
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            for sent in range(0, size, len(CHUNK)):
                await response.write(memoryview(CHUNK)[: size - sent])
        return response

    def _resolve(self, datagram):
        query = dns.message.from_wire(datagram)
        question, response = query.question[0], dns.message.make_response(query, recursion_available=True)
        self.queries.append(name := question.name.to_text(omit_final_dot=True).lower())
        if name in self.names or f".{name}".endswith(DOMAINS):
            address = self.address(name)
            if question.rdtype == (dns.rdatatype.AAAA if ":" in address else dns.rdatatype.A):
                response.answer.append(dns.rrset.from_text(question.name, 0, "IN", question.rdtype, address))
        else:
            response.set_rcode(dns.rcode.NXDOMAIN)
        return response.to_wire()

    def _echo(self, datagram):
        self.datagrams.append(datagram)
        return datagram


async def reached(sandbox, *targets, **options):
    """Those of the targets that answer the sandbox. `dial.py` says what a target is."""
    result = await sandbox.run(["python3", "-ISc", DIAL.read_text(), *targets], **options)
    assert result.exit_code == 0, result.stderr
    return set(result.stdout.split())


class _Answering(asyncio.DatagramProtocol):
    def __init__(self, answer):
        self._answer = answer

    def connection_made(self, transport):
        self._transport = transport

    def datagram_received(self, datagram, address):
        self._transport.sendto(self._answer(datagram), address)


async def main(*directory):
    async with Internet(Stack(*directory)):
        print("Sandboxes that start from now on reach only this process.", flush=True)
        await asyncio.Future()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main(*sys.argv[1:]))
