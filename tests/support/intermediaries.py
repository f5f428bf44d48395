"""What real clusters put in a request's way: admission webhooks, forward proxies and load balancers."""

import asyncio
import contextlib
import ssl

import aiohttp
from aiohttp import web
from yarl import URL

from sandfleet.kube import KubeError, Resource
from sandfleet.resources.certificates import self_signed
from tests.support.clusters import b64
from tests.support.waiting import eventually

WEBHOOKS = Resource("admissionregistration.k8s.io", "v1", "validatingwebhookconfigurations")
CONFIG_MAPS = Resource("", "v1", "configmaps")


@contextlib.asynccontextmanager
async def serving(handler, host="127.0.0.1", port=0, tls=None):
    """Yields the port."""
    runner = web.ServerRunner(web.Server(handler, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, ssl_context=tls).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


@contextlib.asynccontextmanager
async def silent_webhook(world, namespace, directory, resource, *, seconds, policy):
    """It never answers about that resource. A ConfigMap, which it lets pass, shows when it is in force."""
    certificate, key = self_signed("webhook")
    (pair := directory / f"{namespace}.pem").write_text(certificate + key)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pair)
    asked = asyncio.Event()

    async def review(request):
        question = await request.json()
        if question["request"]["resource"]["resource"] == resource.plural:
            await asyncio.Future()
        asked.set()
        answer = {"uid": question.pop("request")["uid"], "allowed": True}
        return web.json_response(question | {"response": answer})

    async def is_in_force():
        with contextlib.suppress(KubeError):
            await world.kube.create(CONFIG_MAPS, {"metadata": {"namespace": namespace, "generateName": "a"}})
        return asked.is_set()

    async with serving(review, tls=tls) as port:
        rule = {"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"]}
        webhook = {
            "name": "silent.sandfleet.io",
            "clientConfig": {"url": f"https://127.0.0.1:{port}/", "caBundle": b64(certificate)},
            "rules": [rule | {"resources": [resource.plural, CONFIG_MAPS.plural]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "timeoutSeconds": seconds,
            "failurePolicy": policy,
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }
        await world.kube.create(WEBHOOKS, {"metadata": {"name": namespace}, "webhooks": [webhook]})
        try:
            await eventually(is_in_force)
            yield
        finally:
            await world.kube.call("DELETE", WEBHOOKS.path("", namespace))


class ForwardProxy:
    """Takes CONNECT with a password. Whichever host is asked for, it dials that port on loopback."""

    USER = "me:hunter2"

    def __init__(self):
        self.asked_for = []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._tunnel, "127.0.0.1", 0)
        self.url = f"http://{self.USER}@127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()

    async def _tunnel(self, reader, writer):
        with contextlib.suppress(OSError, EOFError, asyncio.CancelledError), contextlib.closing(writer):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            self.asked_for.append(target := head.split()[1])
            if f"Basic {b64(self.USER)}" not in head:
                writer.write(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
                return
            from_server, to_server = await asyncio.open_connection("127.0.0.1", target.rpartition(":")[2])
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await asyncio.gather(self._pump(reader, to_server), self._pump(from_server, writer))

    async def _pump(self, reader, writer):
        with contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()


@contextlib.asynccontextmanager
async def load_balancer(credentials, path, flowing):
    """Yields its URL. While `flowing` is clear, answers for `path` stall, and all others pass."""

    async def relay(request):
        url = URL(credentials.server + request.raw_path, encoded=True)
        headers = {name: request.headers[name] for name in ("Authorization", "Accept")}
        async with session.get(url, headers=headers, ssl=credentials.tls) as answer:
            response = web.StreamResponse(status=answer.status)
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                if request.path == path:
                    await flowing.wait()
                await response.write(chunk)
            if request.path == path:
                await flowing.wait()
        return response

    async with aiohttp.ClientSession() as session, serving(relay) as port:
        yield f"http://127.0.0.1:{port}"
