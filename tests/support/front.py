"""Stands between the services and a real API server, and makes it misbehave when told to."""

import asyncio
import contextlib
import json
import random
import re
import ssl
from collections import Counter
from urllib.parse import urlsplit

import yaml

from sandfleet.devstack.cluster import Cluster
from sandfleet.devstack.state import State

THROTTLED_SHARE = 0.5
LOST_SHARE = 0.3
LOCK = b"agents.kruise.io/lock"
_LENGTH = re.compile(rb"(?im)^content-length: *(\d+)")


def _status(code, reason):
    return {"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "reason": reason}


_THROTTLED_BODY = json.dumps(_status(429, "TooManyRequests") | {"message": "slow down"}).encode()
THROTTLED = (
    b"HTTP/1.1 429 Too Many Requests\r\nContent-Type: application/json\r\nRetry-After: 1\r\n"
    b"Content-Length: %d\r\n\r\n%s" % (len(_THROTTLED_BODY), _THROTTLED_BODY)
)
_EXPIRED_EVENT = json.dumps({"type": "ERROR", "object": _status(410, "Expired")}).encode() + b"\n"
EXPIRED = b"%x\r\n%s\r\n0\r\n\r\n" % (len(_EXPIRED_EVENT), _EXPIRED_EVENT)


class Front:
    def __init__(self, url, certificate, key):
        self._upstream = urlsplit(url)
        self._inner = ssl.create_default_context(cafile=certificate)
        self._outer = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._outer.load_cert_chain(certificate, key)
        self._connections, self._watches_between_events = set(), set()
        self._random = random.Random(0)
        self.throttles = self.loses_replies = self.removes_guards = False
        self.held_events = None
        """While this is a list, it collects what watches would be sent."""
        self.done = Counter()
        """How often each kind of harm was done."""

    @classmethod
    def of(cls, stack, name):
        cluster = Cluster(stack.directory, State.load(stack.directory), name)
        return cls(cluster.url, cluster.certificate, cluster.key)

    def write_kubeconfig(self, source, target):
        """`source` with this as its first server."""
        config = yaml.safe_load(source.read_text())
        config["clusters"][0]["cluster"]["server"] = self.url
        target.write_text(yaml.safe_dump(config))
        return str(target)

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=self._outer)
        self.url = f"https://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for connection in self._connections:
            connection.cancel()

    def expire_watches(self):
        for writer in list(self._watches_between_events):
            self.done["410"] += 1
            writer.write(EXPIRED)
            writer.close()

    def release_events(self):
        held, self.held_events = self.held_events, None
        for writer, data in held:
            writer.write(data)

    async def _serve(self, reader, writer):
        self._connections.add(asyncio.current_task())
        try:
            with contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
                await self._relay(reader, writer)
        finally:
            self._connections.discard(asyncio.current_task())
            self._watches_between_events.discard(writer)
            writer.close()

    async def _relay(self, reader, writer):
        address = self._upstream.hostname, self._upstream.port
        from_api, to_api = await asyncio.open_connection(*address, ssl=self._inner)
        fate = {"lost": False, "watch": False}  # Of the request that is being answered.
        pumps = [
            asyncio.create_task(self._requests(reader, writer, to_api, fate)),
            asyncio.create_task(self._replies(from_api, writer, fate)),
        ]
        try:
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        finally:
            to_api.close()
            for pump in pumps:
                pump.cancel()
            await asyncio.gather(*pumps, return_exceptions=True)

    async def _requests(self, reader, writer, to_api, fate):
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(length[1])) if (length := _LENGTH.search(head)) else b""
            method, path, _ = head.split(b" ", 2)
            self._watches_between_events.discard(writer)
            if self.throttles and self._random.random() < THROTTLED_SHARE:
                self.done["429"] += 1
                writer.write(THROTTLED)
                continue
            if self.removes_guards and method == b"PATCH" and LOCK in body:
                patch = json.loads(body)
                self.done["guard"] += bool(patch["metadata"].pop("resourceVersion", None))
                body = json.dumps(patch).encode()
                head = _LENGTH.sub(b"Content-Length: %d" % len(body), head)
            fate["watch"] = b"watch=" in path
            fate["lost"] = self.loses_replies and method != b"GET" and self._random.random() < LOST_SHARE
            to_api.write(head + body)
            await to_api.drain()

    async def _replies(self, from_api, writer, fate):
        while data := await from_api.read(1 << 16):
            if fate["lost"]:
                self.done["lost reply"] += 1
                return
            if fate["watch"] and self.held_events is not None:
                self.held_events.append((writer, data))
                continue
            writer.write(data)
            # After the head, or after a chunk that ends an event.
            if fate["watch"] and data.endswith((b"}\n\r\n", b"chunked\r\n\r\n")):
                self._watches_between_events.add(writer)
            else:
                self._watches_between_events.discard(writer)
            await writer.drain()
