"""Runs inside a test sandbox, on each HOST:PORT among its arguments, and tells what it was asked."""

import asyncio
import ssl
import sys

from aiohttp import web


async def handle(request):
    seen = {"at": request.transport.get_extra_info("sockname")[:2], "headers": dict(request.headers)}
    seen |= {"method": request.method, "secure": request.secure, "size": len(await request.content.read())}
    if request.path == "/folder":
        raise web.HTTPFound(f"{request.scheme}://{request.host}/folder/")
    if request.path != "/ws":
        return web.json_response(seen)
    socket = web.WebSocketResponse()
    await socket.prepare(request)
    await socket.send_json(seen)
    async for message in socket:
        await socket.send_str(message.data)
    return socket


async def main():
    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    for argument in sys.argv[1:]:
        address, _, certificate = argument.partition("=")
        host, _, port = address.rpartition(":")
        tls = None
        if certificate:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(certificate)
        await web.TCPSite(runner, host, int(port), ssl_context=tls).start()
    await asyncio.Future()


asyncio.run(main())
