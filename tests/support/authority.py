"""A certificate authority for the tests' own servers."""

import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from sandfleet.resources.certificates import new_key, pem_of


class Authority:
    """Certifies each host as it is asked for, because OpenSSL takes no wildcard as short as `*.localhost`."""

    NAME = x509.Name.from_rfc4514_string("CN=Test authority")

    def __init__(self, directory):
        self._key, self._leaf = new_key(), directory / "leaf.pem"
        self.file = directory / "authority.pem"
        signs_certificates = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
        self.file.write_text(
            self._issue(self.NAME, self._key, x509.BasicConstraints(True, 0), signs_certificates)
        )
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.sni_callback = self._certify

    def _certify(self, connection, host, _):
        key, names = new_key(), x509.SubjectAlternativeName([x509.DNSName(host or "unnamed.test")])
        self._leaf.write_text(pem_of(key) + self._issue(x509.Name([]), key, names))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._leaf)
        connection.context = context

    def _issue(self, subject, key, *critical):
        now, day = datetime.now(UTC), timedelta(days=1)
        builder = x509.CertificateBuilder(
            self.NAME, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        for extension in critical:
            builder = builder.add_extension(extension, critical=True)
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()
