"""Self-signed serving certificates. `python -m sandfleet.resources.certificates DIR HOST...` stores one."""

import ipaddress
import os
import sys
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

LIFETIME = timedelta(days=3650)
CLOCK_SLACK = timedelta(days=1)
LOCAL_HOSTS = ("127.0.0.1", "localhost")


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def pem_of(key: ec.EllipticCurvePrivateKey) -> str:
    return key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    ).decode()


def self_signed(
    common_name: str,
    hosts: Sequence[str] = (),
    *,
    now: datetime | None = None,
    lifetime: timedelta = LIFETIME,
) -> tuple[str, str]:
    """A certificate for these hosts and for loopback, and its key, in PEM."""
    key, now = new_key(), now or datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - CLOCK_SLACK)
        .not_valid_after(now + lifetime)
        .add_extension(x509.SubjectAlternativeName(map(_host, (*LOCAL_HOSTS, *hosts))), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    return certificate.public_bytes(serialization.Encoding.PEM).decode(), pem_of(key)


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def store_once(directory: Path, hosts: Sequence[str]) -> None:
    if not (directory / "tls.crt").exists():
        certificate, key = self_signed("sandfleet", hosts)
        os.umask(0o077)
        (directory / "tls.key").write_text(key)
        (directory / "tls.crt").write_text(certificate)


if __name__ == "__main__":
    store_once(Path(sys.argv[1]), sys.argv[2:])
