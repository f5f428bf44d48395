"""The TLS settings of an intercepted connection's two sides."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, date, datetime
from functools import cache, lru_cache

from sandfleet.firewall.proxy.trust import added_authorities, system_authorities

MAX_CACHED_CERTIFICATES = 64


def server_context(seed: str, host: str) -> ssl.SSLContext:
    """It stands in for the host, towards the sandbox."""
    return _server_context(seed, host, datetime.now(UTC).date())


@lru_cache(MAX_CACHED_CERTIFICATES)
def _server_context(seed: str, host: str, day: date) -> ssl.SSLContext:
    from sandfleet.firewall.proxy.authority import Authority  # 2 MiB, which only headers need.

    context = _context(ssl.PROTOCOL_TLS_SERVER)
    pem = Authority(seed).issue(host, day)
    with _pipe_with(pem) as certificate, _pipe_with(pem) as key:
        context.load_cert_chain(certificate, key)
    return context


@contextmanager
def _pipe_with(content: bytes) -> Iterator[str]:
    """`ssl` reads a key only from a path, and this one leads to no file."""
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"):
        with os.fdopen(writer, "wb") as pipe:
            pipe.write(content)
        yield f"/proc/self/fd/{reader}"


@cache
def client_context() -> ssl.SSLContext:
    """It verifies a server's chain and name."""
    context = _context(ssl.PROTOCOL_TLS_CLIENT)
    # Some systems' bundles have comments that are not ASCII.
    if authorities := (added_authorities() + system_authorities()).decode("ascii", "ignore"):
        context.load_verify_locations(cadata=authorities)
    return context


def _context(protocol: int) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.set_alpn_protocols(["http/1.1"])
    context.options |= ssl.OP_NO_RENEGOTIATION
    return context
