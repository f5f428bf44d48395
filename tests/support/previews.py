"""Servers inside a sandbox, and a browser's requests to them."""

import shlex
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.waiting import eventually

DEV_SERVER = Path(__file__).with_name("dev_server.py").read_text()
DOMAIN = "previews.example.test"


def serve_command(*addresses):
    """For a shell. Each address is HOST:PORT, with =CERTIFICATE for TLS."""
    return f"python3 -c {shlex.quote(DEV_SERVER)} {' '.join(addresses)} >/dev/null 2>&1 &"


def self_signed_certificate():
    """With its key, and long expired."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=elsewhere.test")
    start, end = (datetime(year, 1, 1, tzinfo=UTC) for year in (2000, 2001))
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, start, end).sign(
        key, hashes.SHA256()
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (certificate.public_bytes(pem) + private).decode()


def host_of(sandbox_id, port):
    return f"{port}-{sandbox_id}.{DOMAIN}"


async def view(world, sandbox_id, port, path="/", headers=None, method="GET", **options):
    """The status, the headers and the JSON of a request to a preview's host."""
    url, headers = world.stack.gateway_url() + path, {"Host": host_of(sandbox_id, port), **(headers or {})}
    assert urlsplit(url).hostname == "127.0.0.1"
    async with world.http.request(method, url, headers=headers, allow_redirects=False, **options) as response:
        is_json = response.content_type == "application/json"
        return response.status, response.headers, await response.json() if is_json else None


async def served(world, sandbox_id, port, headers=None):
    """What the server saw, once it answers."""

    async def answer():
        status, _, seen = await view(world, sandbox_id, port, headers=headers)
        assert status == 200, seen
        return seen

    return await eventually(answer)
