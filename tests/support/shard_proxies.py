"""A shard-proxy as a local process, and a test's own answers to its reports."""

import asyncio
import contextlib
import json
import os
import signal

import aiohttp

from sandfleet.devstack.processes import Process
from sandfleet.messages import shards
from sandfleet.messages.shards import Order, Report
from tests.support import fork_server
from tests.support.nats_servers import free_ports
from tests.support.waiting import eventually, until_nats_has_read

LOCK = "operator"


class LocalProxy:
    """Member `config-0` of the world's namespace, with the stack's restricted NATS user."""

    def __init__(self, world, directory):
        self._world = world
        self._directory = directory
        self._log = directory / "proxy.log"
        self._ports = free_ports(2)
        self._pid = None
        self.url, self.health_url = (f"http://127.0.0.1:{port}" for port in self._ports)
        self.kubeconfig = directory / "state" / "kubeconfig"
        self.order = Order(reason="the test has given none")
        self.reports = []

    async def __aenter__(self):
        return self

    async def stand_in_for_the_sharder(self):
        async def answer(message):
            self.reports.append(Report.model_validate_json(message.data))
            await message.respond(self.order.encode())

        await self._world.stop("sharder")
        self._member = shards.replica_tokens(self._world.namespace, "config-0")
        await self._world.nats.subscribe(f"{shards.REPORTS}.{self._member}", cb=answer)
        await until_nats_has_read(self._world.nats)

    async def __aexit__(self, *_):
        await self.stop()
        for sign in ("Traceback", "permissions violation"):
            assert sign not in self._log.read_text()

    async def start(self, *flags):
        """Returns once it listens."""
        stack = self._world.stack
        with self._log.open("ab") as log:
            arguments = [
                "run",
                "shard-proxy",
                f"--listen=127.0.0.1:{self._ports[0]}",
                f"--health-address=127.0.0.1:{self._ports[1]}",
                f"--state-dir={self.kubeconfig.parent}",
                f"--kubeconfig={stack.kubeconfig}",
                f"--namespace={self._world.namespace}",
                "--sharding-config=config",
                "--shard-ordinal=0",
                f"--nats-url={stack.env['SHARD_PROXY_NATS_URL']}",
                *flags,
            ]
            self._pid, self._exit_code = await asyncio.to_thread(
                fork_server.start, "sandfleet.cli", arguments, os.environ, self._directory, log, log
            )

        async def listens():
            if not Process.find(self._pid):
                raise RuntimeError(self._log.read_text())
            with contextlib.suppress(aiohttp.ClientError):
                return await self.call("GET", "/version")

        await eventually(listens)

    async def stop(self, *, kill=False):
        pid, self._pid = self._pid, None
        if pid:
            with self._exit_code, contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL if kill else signal.SIGTERM)
                assert int(await asyncio.to_thread(self._exit_code.readline)) == (-9 if kill else 0)

    async def send(self, spec):
        """Returns the report that acknowledges it."""
        self.order = Order(spec=spec)
        await self._world.nats.publish(f"{shards.WAKES}.{self._member}")
        await eventually(lambda: self.reports and self.reports[-1].expected_hash == spec.hash)
        return self.reports[-1]

    async def health(self, path):
        async with self._world.http.get(self.health_url + path) as response:
            return response.status, await response.text()

    async def call(self, method, path, **options):
        async with self._world.http.request(method, self.url + path, **options) as response:
            return response.status, await response.json()

    async def get(self, path, accept="application/json", **query):
        status, body = await self.call("GET", path, params=query, headers={"Accept": accept})
        assert status == 200, body
        return body

    @contextlib.asynccontextmanager
    async def watching(self, path, accept="application/json", **query):
        """Gives a function that reads the next event."""
        async with self._world.http.get(
            self.url + path, params=query, headers={"Accept": accept}
        ) as response:
            assert response.status == 200, await response.text()

            async def next_event():
                return json.loads(await response.content.readline())

            yield next_event
