"""Runs in the member's namespaces. It starts the node, then forwards an administrator to the API server.

    inside.py DESCRIPTOR

DESCRIPTOR is a socket that listens on the hub's loopback, as that of `ssh -L` would. No Pod has a way there.
"""

import asyncio
import contextlib
import socket
import sys

from tests.e2e import images, node
from tests.e2e.isolate import API_IP
from tests.e2e.places import MEMBER_IMAGES, MEMBER_READY


async def copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()


async def forward(reader, writer):
    with contextlib.closing(writer):
        answers, requests = await asyncio.open_connection(API_IP, node.API_PORT)
        await asyncio.gather(copy(reader, requests), copy(answers, writer))


async def serve(listener):
    await asyncio.start_server(forward, sock=listener)
    MEMBER_READY.touch()
    while True:
        node.check_daemons()
        await asyncio.sleep(1)


def main():
    node.start_runtime()
    for archive in MEMBER_IMAGES.iterdir():
        images.load_archive(archive)
        archive.unlink()
    node.start_cluster()
    asyncio.run(serve(socket.socket(fileno=int(sys.argv[1]))))


if __name__ == "__main__":
    main()
