"""The connector and the connector-server as processes. The stack's one cluster stands for both sides."""

import asyncio
import contextlib
import os
import signal
import socket
from dataclasses import replace

import aiohttp
import pytest

from sandfleet.connector.pods import SandboxPods
from sandfleet.kube import Kube, Unavailable
from sandfleet.kube.resource import PODS
from sandfleet.link.refusals import Forbidden, NoLink
from sandfleet.messages import subjects
from sandfleet.resources.fleet.connector import (
    Credential,
    Enrolment,
    api_proxy_url,
    ensure_server_credential,
    new_password,
    password_hash,
)
from sandfleet.resources.names import PEDIA_CLUSTERS, SANDBOX_ID_LABEL
from tests.support import fork_server
from tests.support.links import KEYS, LOOPBACK, Port, write_credentials
from tests.support.proxy import Relay
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import pod_template

MEMBER = "behind-nat"


def free_address():
    with socket.create_server((LOOPBACK, 0)) as probe:
        return f"{LOOPBACK}:{probe.getsockname()[1]}"


class Running:
    def __init__(self, world, log, module, **settings):
        self._world, self.log, self._code = world, log, None
        self.settings = settings | {
            "instance": log.stem,
            "health_address": free_address(),
            "kubeconfig": world.stack.kubeconfig,
            "drain_delay_seconds": 0,
        }
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in self.settings.items()]
        with log.open("wb") as out:
            self.pid, self._report = fork_server.start(module, flags, os.environ, log.parent, out, out)

    async def get(self, path):
        with contextlib.suppress(aiohttp.ClientConnectionError):
            async with self._world.http.get(f"http://{self.settings['health_address']}{path}") as answer:
                return await answer.text()
        return ""

    async def shows(self, path, text):
        async def has_it():
            assert text in await self.get(path), self.log.read_text()
            return True

        await eventually(has_it)

    async def exit_code(self):
        if self._code is None:
            with self._report:
                self._code = int(await asyncio.to_thread(self._report.readline))
        return self._code

    async def aclose(self):
        if self._code is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            await self.exit_code()
        assert "Traceback" not in self.log.read_text(), self.log.read_text()


async def address_of(world, pod):
    async def address():
        return (await world.pod(pod)).get("status", {}).get("podIP")

    return await eventually(address)


async def test_a_sandbox_is_known_before_the_watch_has_shown_it_and_a_copied_label_makes_none(world):
    pods = SandboxPods(world.kube)
    following = asyncio.create_task(pods.follow())
    await eventually(lambda: not pods.problem)
    following.cancel()

    labels = {SANDBOX_ID_LABEL: "copied"}
    await world.apply(PODS, "Pod", "impostor", metadata={"labels": labels}, spec=pod_template()["spec"])
    await world.full_pool(1)
    [sandbox] = await world.warm_names()
    assert await pods.has(await address_of(world, sandbox))
    assert not await pods.has(await address_of(world, "impostor"))


@pytest.mark.system
async def test_two_servers_and_two_connectors_serve_a_member_through_losses_drains_and_a_revocation(
    world, tmp_path
):
    own, password = Credential.new(), new_password()
    folder = write_credentials(
        tmp_path / "tls", own, await ensure_server_credential(world.kube, world.namespace)
    )

    async def enrol(*certificates):
        annotations = Enrolment(True, certificates, (password_hash(password),)).annotations()
        cluster = {
            "apiVersion": PEDIA_CLUSTERS.api_version,
            "kind": "PediaCluster",
            "spec": {"syncResources": []},
        }
        await world.kube.apply(
            PEDIA_CLUSTERS, cluster | {"metadata": {"name": MEMBER, "annotations": annotations}}
        )

    async def remove_member():
        await world.kube.call("DELETE", PEDIA_CLUSTERS.path("", MEMBER))
        await eventually_equal(lambda: world.kube.get(PEDIA_CLUSTERS, "", MEMBER), None)

    def run(name, module, **settings):
        running = Running(world, tmp_path / f"{name}.log", module, **settings)
        stack.push_async_callback(running.aclose)
        return running

    def server(name, **settings):
        shared = {"nats_url": world.stack.nats_url, "signing_keys": KEYS, "system_namespace": world.namespace}
        addresses = {"listen": free_address(), "proxy_listen": free_address()}
        return run(name, "sandfleet.connector_server", **shared | addresses | settings)

    async def connector(name, to, **settings):
        running = run(
            name, "sandfleet.connector", hub=to.settings["listen"], credentials_dir=folder, **settings
        )
        await running.shows("/readyz", "ok")
        return running

    async def through(replica, port):
        caller, answerer = await port.connect_through(replica.settings["proxy_listen"], MEMBER)
        await caller.exchange(answerer)
        return caller, answerer

    async def read_pod_through(replica, password):
        proxy = api_proxy_url(replica.settings["proxy_listen"], MEMBER, password)
        async with Kube(replace(await world.kube.credentials(), proxy=proxy), None, "test") as kube:
            return await kube.get(PODS, world.namespace, sandbox)

    async with contextlib.AsyncExitStack() as stack:
        await enrol(own.certificate)
        stack.push_async_callback(remove_member)
        reports = await world.listen(subjects.LINKS)
        one, two = server("one"), server("two")
        await world.full_pool(1)
        [sandbox] = await world.warm_names()
        port, of_node = (stack.enter_context(Port(ip)) for ip in (await address_of(world, sandbox), LOOPBACK))
        for replica in (one, two):
            await replica.shows("/readyz", "ok")
        first = await connector("first", one, api_server=True)

        # Either replica serves it, and only what the hub is meant to reach.
        for replica in (one, two):
            await through(replica, port)
            assert await read_pod_through(replica, password)
            with pytest.raises(Unavailable, match="407 no member has this name and password"):
                await read_pod_through(replica, new_password())
            with pytest.raises(Forbidden, match=f"{LOOPBACK} is no sandbox Pod's address"):
                await through(replica, of_node)
        await two.shows("/metrics", f'streams_total{{cluster="{MEMBER}",outcome="Forwarded"}} 2')
        await one.shows("/metrics", f'server_links{{cluster="{MEMBER}"}} 2')
        assert {link["certificate"] for report in reports for link in report["links"]} == {own.fingerprint}

        # The loss of a connector resets its streams, and the other takes over.
        second = await connector("second", two)
        caller, _ = await through(one, port)
        os.kill(first.pid, signal.SIGKILL)
        with pytest.raises(ConnectionResetError):
            await caller.receive()
        with pytest.raises(Unavailable, match="403 the connector carries no calls to its API server"):
            await read_pod_through(one, password)

        # A server and a connector that stop finish what they carry, while their successors serve.
        kept = await through(two, port)
        os.kill(two.pid, signal.SIGTERM)
        await eventually(lambda: [each for each in reports if each["instance"] == "two"][-1]["links"] == [])
        nats = await stack.enter_async_context(Relay(world.stack.nats_url))
        three = server("three", listen=two.settings["listen"], nats_url=nats.url)
        await three.shows("/metrics", f'server_links{{cluster="{MEMBER}"}} 2')
        os.kill(second.pid, signal.SIGTERM)
        await second.shows("/readyz", "since it is stopping")
        await connector("third", three)
        latest, _ = await through(one, port)
        await kept[0].exchange(kept[1])
        for each in kept:
            each.end()
            assert await kept[kept.index(each) - 1].receive() == b""
        assert [await two.exit_code(), await second.exit_code()] == [0, 0]

        # A revocation reaches a server that hears nothing from NATS.
        nats.replies_flow.clear()
        await enrol()
        with pytest.raises(ConnectionResetError):
            await latest.receive()
        nats.replies_flow.set()
        with pytest.raises(NoLink):
            await through(one, port)

        async def told_of_the_revocation():
            stored = await world.stored(
                subjects.EVENTS_STREAM, "sandfleet.events._.connector-server.link_closed"
            )
            return any(b"its certificate has been revoked" in event.body for event in stored)

        await eventually(told_of_the_revocation)
