"""Mutual TLS 1.3, in which each end trusts a list of certificates and no name."""

import asyncio
import hashlib
import ssl
from collections.abc import Collection

from sandfleet.kube.tls import load_pair

HANDSHAKE_SECONDS = 5


def link_context(
    certificate: str, key: str, trusted: Collection[str], *, server_side: bool
) -> ssl.SSLContext:
    """All are in PEM. Raises `ssl.SSLError` or ValueError for any that cannot be used.

    It also admits what a trusted certificate has signed, so check `peer_fingerprint` too.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.set_alpn_protocols(["h2"])
    if server_side:
        context.num_tickets = 0
    load_pair(context, f"{certificate}\n{key}".encode())
    for each in trusted:
        context.load_verify_locations(cadata=each)
    return context


def peer_fingerprint(transport: asyncio.BaseTransport) -> str:
    return hashlib.sha256(transport.get_extra_info("ssl_object").getpeercert(binary_form=True)).hexdigest()
