"""A TCP relay in front of a real server, for losing replies and delaying requests."""

import asyncio
import contextlib
from urllib.parse import urlsplit

import yaml


class Relay:
    def __init__(self, url):
        self._upstream = urlsplit(url)
        self._connections = set()
        self.requests_flow, self.replies_flow = asyncio.Event(), asyncio.Event()
        self.requests_flow.set()
        self.replies_flow.set()
        self.held = 0

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        port = self._server.sockets[0].getsockname()[1]
        user, at, _ = self._upstream.netloc.rpartition("@")
        self.url = f"{self._upstream.scheme}://{user}{at}127.0.0.1:{port}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.drop_connections()

    def drop_connections(self):
        for connection in self._connections:
            connection.cancel()

    async def _relay(self, reader, writer):
        self._connections.add(asyncio.current_task())
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            from_api, to_api = await asyncio.open_connection(self._upstream.hostname, self._upstream.port)
            with contextlib.closing(to_api):
                await asyncio.gather(
                    self._pump(reader, to_api, self.requests_flow),
                    self._pump(from_api, writer, self.replies_flow),
                )

    async def _pump(self, reader, writer, flowing):
        while data := await reader.read(1 << 16):
            self.held += not flowing.is_set()
            await flowing.wait()
            writer.write(data)
            await writer.drain()


class ApiProxy(Relay):
    def __init__(self, kubeconfig, directory):
        self._config = yaml.safe_load(kubeconfig.read_text())
        super().__init__(self._config["clusters"][0]["cluster"]["server"])
        self.kubeconfig = directory / "proxied-kubeconfig"

    async def __aenter__(self):
        await super().__aenter__()
        self._config["clusters"][0]["cluster"]["server"] = self.url
        self.kubeconfig.write_text(yaml.safe_dump(self._config))
        return self
