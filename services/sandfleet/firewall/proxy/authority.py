"""The certificate authority that a pool's sandboxes trust. Its private keys stay in this process's memory."""

from datetime import UTC, date, datetime, time, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

# The dates are fixed, so that a process restored from any snapshot still trusts the authority.
VALID_FROM, VALID_UNTIL = datetime(2020, 1, 1, tzinfo=UTC), datetime(2120, 1, 1, tzinfo=UTC)
CERTIFICATE_MARGIN = timedelta(days=7)


class Authority:
    """The same seed gives the same name and key."""

    def __init__(self, seed: str) -> None:
        # 31 bytes are always below the curve's order.
        secret = HKDF(hashes.SHA256(), 31, None, b"sandfleet authority").derive(bytes.fromhex(seed))
        self._key = ec.derive_private_key(int.from_bytes(secret) + 1, ec.SECP256R1())
        self._key_id = x509.SubjectKeyIdentifier.from_public_key(self._key.public_key())
        self._name = _name(f"Sandfleet firewall authority {self._key_id.digest[:8].hex()}")

    def certificate(self) -> bytes:
        """Its own certificate, in PEM."""
        return self._sign(
            x509.CertificateBuilder()
            .subject_name(self._name)
            .public_key(self._key.public_key())
            .serial_number(1)
            .not_valid_before(VALID_FROM)
            .not_valid_after(VALID_UNTIL)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_key_usage(signs_certificates=True), critical=True)
            .add_extension(self._key_id, critical=False)
        )

    def issue(self, host: str, day: date) -> bytes:
        """A server's certificate that is valid around that day, and its private key, in PEM."""
        key, midnight = ec.generate_private_key(ec.SECP256R1()), datetime.combine(day, time(), UTC)
        certificate = self._sign(
            x509.CertificateBuilder()
            .subject_name(_name("Sandfleet firewall"))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(midnight - CERTIFICATE_MARGIN)
            .not_valid_after(midnight + CERTIFICATE_MARGIN)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_key_usage(signs_certificates=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        )
        return certificate + key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )

    def _sign(self, builder: x509.CertificateBuilder) -> bytes:
        issuer = x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(self._key_id)
        builder = builder.issuer_name(self._name).add_extension(issuer, critical=False)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _key_usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        encipher_only=False,
        decipher_only=False,
    )
