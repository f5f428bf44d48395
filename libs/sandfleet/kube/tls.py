"""The TLS settings with which an API server is reached."""

import os
import ssl
import tempfile
from functools import lru_cache

from sandfleet.kube.errors import CredentialsError


def tls_context(ca: bytes | None, cert: bytes | None, key: bytes | None, insecure: bool) -> ssl.SSLContext:
    if bool(cert) != bool(key):
        raise CredentialsError("a client certificate and its key must be given together")
    try:
        # Text around the PEM blocks, which need not be ASCII, means nothing.
        tls = ssl.create_default_context(cadata=ca.decode("ascii", "ignore") or "none" if ca else None)
    except (ssl.SSLError, ValueError):
        raise CredentialsError("the certificate authority is not a PEM certificate") from None
    # Many clusters' own certificates fail the strict checks that Python 3.13 turned on.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if insecure:
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    if cert and key:
        try:
            load_pair(tls, cert + b"\n" + key)
        except ssl.SSLError:
            raise CredentialsError(
                "the client certificate and key must be PEM, unencrypted, and belong together"
            ) from None
    return tls


# Connections are pooled by TLS context, so a renewal that changes no certificate must give the same one.
shared_tls_context = lru_cache(maxsize=8)(tls_context)


def load_pair(tls: ssl.SSLContext, pem: bytes) -> None:
    """`ssl` reads only files. Where it can, this one never reaches a disk."""
    if hasattr(os, "memfd_create"):
        with os.fdopen(os.memfd_create("pair"), "wb", buffering=0) as memory:
            memory.write(pem)
            tls.load_cert_chain(f"/proc/self/fd/{memory.fileno()}", password=b"")
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(pem)
            tls.load_cert_chain(file.name, password=b"")
