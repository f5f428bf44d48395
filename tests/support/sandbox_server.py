"""Runs inside a test sandbox, on port 8000 of its pod's address."""

import asyncio
import gzip
import hashlib
import os
from pathlib import Path

from aiohttp import WSMsgType, web

proceed = asyncio.Event()


async def handle(request):
    if request.path == "/ws":
        return await echo_socket(request)
    if request.path.startswith("/files/"):
        return await home_file(request)
    if request.path == "/redirect":
        raise web.HTTPFound(request.query["to"])
    if request.path == "/refuse":
        request.transport.write(b"HTTP/1.1 413 No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
        request.transport.close()
        return web.Response()
    if request.path == "/latin-1":
        request.transport.write(b"HTTP/1.1 200 OK\r\nX-Name: caf\xe9\r\nContent-Length: 0\r\n\r\n")
        request.transport.close()
        return web.Response()
    if request.path == "/proceed":
        proceed.set()
    if request.path == "/gzip":
        return web.Response(body=gzip.compress(b"packed", mtime=0), headers={"Content-Encoding": "gzip"})
    if request.path in ("/stream", "/download", "/broken", "/echo"):
        return await stream(request)
    digest, size = hashlib.sha256(), 0
    async for chunk in request.content.iter_any():
        digest.update(chunk)
        size += len(chunk)
    seen = {"method": request.method, "target": request.raw_path, "headers": dict(request.headers)}
    response = web.json_response(
        seen | {"size": size, "sha256": digest.hexdigest(), "ip": os.environ["POD_IP"]}
    )
    response.headers.extend([("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")])
    return response


async def home_file(request):
    """PUT writes and GET reads the file at `/files/<path relative to $HOME>`."""
    relative = Path(request.path.removeprefix("/files/"))
    if relative.is_absolute() or ".." in relative.parts:
        return web.Response(status=400)
    file = Path.home() / relative
    if request.method != "PUT":
        return web.Response(body=file.read_bytes()) if file.is_file() else web.Response(status=404)
    body = await request.read()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(body)
    except OSError as error:
        return web.Response(status=403, text=str(error))
    return web.Response(status=204)


async def stream(request):
    response = web.StreamResponse()
    await response.prepare(request)
    if request.path == "/echo":
        await response.write(b"got ")
        await response.write(await request.read())
        return response
    if request.path == "/download":
        for _ in range(int(request.query["megabytes"])):
            await response.write(bytes(1 << 20))
        return response
    await response.write(b"first\n")
    if request.path == "/broken":
        request.transport.close()
        return response
    await proceed.wait()
    await response.write(b"second\n")
    return response


async def echo_socket(request):
    socket = web.WebSocketResponse(protocols=["chat"], max_msg_size=0)
    await socket.prepare(request)
    async for message in socket:
        if message.data == "bye":
            await socket.close(code=4001, message=b"as asked")
        else:
            await (socket.send_str if message.type is WSMsgType.TEXT else socket.send_bytes)(message.data)
    return socket


async def main():
    runner = web.ServerRunner(web.Server(handle, auto_decompress=False, max_field_size=1 << 16))
    await runner.setup()
    await web.TCPSite(runner, os.environ["POD_IP"], 8000).start()
    await asyncio.Future()


asyncio.run(main())
