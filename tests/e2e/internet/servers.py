"""The program that serves every address, and writes down all that arrives before it answers."""

import asyncio
import contextlib
import json
import ssl

import dns.exception
import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
from aiohttp import web

from tests.e2e.internet.hosts import ADDRESSES, ARRIVALS, CERTIFICATE, ECHO_PORT, KEY, NAMES


def record(kind, source, address, text):
    with ARRIVALS.open("a") as file:
        print(json.dumps({"kind": kind, "source": source[0], "address": address[0], "text": text}), file=file)


def answer_query(data, source, address):
    record("dns", source, address, data.decode("latin-1").lower())
    try:
        query = dns.message.from_wire(data)
    except dns.exception.DNSException:
        return b""
    answer = dns.message.make_response(query, recursion_available=True)
    for question in query.question:
        found = NAMES.get(question.name.to_text(omit_final_dot=True).lower())
        if not found:
            answer.set_rcode(dns.rcode.NXDOMAIN)
        elif question.rdtype == (dns.rdatatype.AAAA if ":" in found else dns.rdatatype.A):
            answer.answer.append(dns.rrset.from_text(question.name, 0, "IN", question.rdtype, found))
    return answer.to_wire()


def echo_datagram(data, source, address):
    record("udp", source, address, data.decode("latin-1"))
    return data


class Datagrams(asyncio.DatagramProtocol):
    def __init__(self, answer):
        self._answer = answer

    def connection_made(self, transport):
        self._transport = transport

    def datagram_received(self, data, source):
        if answer := self._answer(data, source, self._transport.get_extra_info("sockname")):
            self._transport.sendto(answer, source)


def ends_of(transport):
    return transport.get_extra_info("peername"), transport.get_extra_info("sockname")


async def echo_lines(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        async for line in reader:
            record("tcp", *ends_of(writer), line.decode("latin-1").strip())
            writer.write(line)


async def answer_queries(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
        while True:
            query = await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
            answer = answer_query(query, *ends_of(writer))
            writer.write(len(answer).to_bytes(2) + answer)


async def answer_request(request):
    """Says which address was reached, and repeats no header. `?to=URL` gets a redirect."""
    source, address = ends_of(request.transport)
    authorization = request.headers.get("Authorization", "-")
    record(request.scheme, source, address, f"{request.host} {request.path} {authorization}")
    if "to" in request.query:
        return web.Response(status=302, headers={"Location": request.query["to"]})
    return web.Response(text=address[0])


async def main():
    loop, tls = asyncio.get_running_loop(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(CERTIFICATE, KEY)
    for address in ADDRESSES:
        for port, answer in ((53, answer_query), (443, echo_datagram), (ECHO_PORT, echo_datagram)):
            await loop.create_datagram_endpoint(lambda answer=answer: Datagrams(answer), (address, port))
    await asyncio.start_server(answer_queries, ADDRESSES, 53)
    await asyncio.start_server(echo_lines, ADDRESSES, ECHO_PORT)
    requests = web.Server(answer_request)
    await loop.create_server(requests, ADDRESSES, 80)
    await (await loop.create_server(requests, ADDRESSES, 443, ssl=tls)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
