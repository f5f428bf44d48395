"""Startup and readiness probes. They go to the pod's own address, whatever host they name."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path

import aiohttp

from sandfleet.devstack.node.child import Child
from sandfleet.devstack.node.environment import expand
from sandfleet.devstack.node.workspace import Launch
from sandfleet.kube import Json

FIRST_PAUSE_SECONDS = 0.05
PAUSE_GROWTH = 1.3
STARTUP_PAUSE_GROWTH = 1.1  # The Pod's other containers wait for it.

NewSocket = Callable[[], Awaitable[socket.socket]]


def port_number(container: Json, port: int | str) -> int:
    named = {each.get("name"): each["containerPort"] for each in container.get("ports", ())}
    return int(named.get(port, port))


async def until_started(container: Json, ip: str, new_socket: NewSocket, launch: Launch) -> None:
    """Until its startup probe passes, if it has one. It is never given up on."""
    if not (probe := container.get("startupProbe")):
        return
    await asyncio.sleep(probe.get("initialDelaySeconds", 0))
    pause = FIRST_PAUSE_SECONDS
    while not await _passes(container, probe, ip, new_socket, launch):
        await asyncio.sleep(pause)
        pause = min(pause * STARTUP_PAUSE_GROWTH, probe["periodSeconds"])


async def follow_readiness(
    container: Json, ip: str, new_socket: NewSocket, launch: Launch, report: Callable[[bool], None]
) -> None:
    """Probe until cancelled, if there is a probe. The API server has filled in its defaults."""
    if not (probe := container.get("readinessProbe")):
        return
    await asyncio.sleep(probe.get("initialDelaySeconds", 0))
    # Unlike a kubelet, start with short pauses, so that a quick server is not unready for a whole period.
    pause = FIRST_PAUSE_SECONDS
    last, streak = False, 0
    while True:
        passed = await _passes(container, probe, ip, new_socket, launch)
        last, streak = passed, streak + 1 if passed == last else 1
        if streak == probe["successThreshold" if passed else "failureThreshold"]:
            report(passed)
        pause = probe["periodSeconds"] if passed else min(pause * PAUSE_GROWTH, probe["periodSeconds"])
        await asyncio.sleep(pause)


async def _passes(container: Json, probe: Json, ip: str, new_socket: NewSocket, launch: Launch) -> bool:
    try:
        async with asyncio.timeout(probe["timeoutSeconds"]):
            if "exec" in probe:
                command = [expand(word, launch.env) for word in probe["exec"]["command"]]
                child = await Child.start(replace(launch, command=command), Path(os.devnull))
                return await child.wait() == 0
            request = probe.get("httpGet") or probe.get("tcpSocket") or probe["grpc"]
            port = port_number(container, request["port"])
            with await new_socket() as connection:
                if "httpGet" in probe:
                    return await _http_passes(request, connection, ip, port)
                await asyncio.get_running_loop().sock_connect(connection, (ip, port))
                return True
    except (OSError, ValueError, aiohttp.ClientError):
        return False


async def _http_passes(request: Json, connection: socket.socket, ip: str, port: int) -> bool:
    url = f"{request['scheme'].lower()}://{ip}:{port}/{request['path'].removeprefix('/')}"
    headers = [(header["name"], header["value"]) for header in request.get("httpHeaders", ())]
    async with (
        aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(socket_factory=lambda _: connection.dup())
        ) as session,
        session.get(url, headers=headers, ssl=False, allow_redirects=False) as response,
    ):
        return HTTPStatus.OK <= response.status < HTTPStatus.BAD_REQUEST
