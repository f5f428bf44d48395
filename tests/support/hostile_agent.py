"""Runs in a sandbox in place of the agent. Its claim's variable MODE says what it sends as a snapshot."""

import asyncio
import contextlib
import os

from aiohttp import web

from sandfleet.envd import frames, pod, snapshots
from sandfleet.envd.identity import Identity
from sandfleet.envd.listener import listener_from_node

variables = {}


def data(body):
    return frames.HEADER.pack(snapshots.DATA_FLAG, len(body)) + body


async def handle(request):
    identity = Identity(os.environ[pod.POD_UID_VARIABLE], "boot", bool(variables), snapshots=True)
    if request.path == "/init":
        variables.update((await request.json())["envVars"])
    if request.path != snapshots.SAVE_PATH:
        return web.Response(status=204, headers=identity.headers())
    response = web.StreamResponse(headers=identity.headers())
    await response.prepare(request)
    with contextlib.suppress(ConnectionError):
        while (mode := variables["MODE"]) in ("endless", "trickle"):
            await response.write(data(bytes(2**20 if mode == "endless" else 1)))
            await asyncio.sleep(0 if mode == "endless" else 0.05)
        for _ in range(0 if mode == "empty" else 5):
            await response.write(data(bytes(2**20)))
        await response.write({"garbage": b"\xff" * 100, "cut": b"", "empty": frames.end_frame()}[mode])
    return response


app = web.Application()
app.router.add_route("*", "/{path:.*}", handle)
web.run_app(app, host=os.environ[pod.HOST_VARIABLE], port=pod.AGENT_PORT, sock=listener_from_node())
