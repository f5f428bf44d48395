"""Reads the server name from a TLS ClientHello. OpenSSL parses it, and is stopped before it answers."""

import ssl
import sys
from contextlib import suppress
from functools import cache
from weakref import WeakKeyDictionary

from sandfleet.firewall.proxy.streams import TcpStream

MAX_HELLO_BYTES = 2**16

_names: WeakKeyDictionary[object, str | None] = WeakKeyDictionary()


def alert(*, is_denial: bool) -> bytes:
    """The record of a fatal alert."""
    description = ssl.ALERT_DESCRIPTION_ACCESS_DENIED if is_denial else ssl.ALERT_DESCRIPTION_INTERNAL_ERROR
    return b"\x15\x03\x03\x00\x02\x02" + bytes([description])


async def server_name(client: TcpStream) -> str | None:
    """None if the client names no server or speaks no TLS. What it sent stays unread."""
    incoming, received = ssl.MemoryBIO(), bytearray()
    tls = _context().wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    while len(received) < MAX_HELLO_BYTES and (data := await client.receive()):
        received += data
        incoming.write(data)
        if not _wants_more(tls):
            break
    client.unread = bytes(received)
    return _names.pop(tls, None)


def _wants_more(tls: ssl.SSLObject) -> bool:
    # `ssl` would print a name that is not ASCII, and a sandbox must not write to the log.
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        with suppress(ssl.SSLWantReadError):
            tls.do_handshake()
    except ssl.SSLError:
        return False
    finally:
        sys.unraisablehook = hook
    return True


@cache
def _context() -> ssl.SSLContext:
    def note(tls: object, name: str | None, _: object) -> int:
        _names[tls] = name
        return ssl.ALERT_DESCRIPTION_ACCESS_DENIED

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # What is too weak is for the real server to say.
    context.minimum_version = ssl.TLSVersion.MINIMUM_SUPPORTED
    context.set_ciphers("ALL:@SECLEVEL=0")
    context.sni_callback = note
    return context
