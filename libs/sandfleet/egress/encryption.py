"""Encrypts a push, which holds secrets, for the one firewall process that is to read it (HPKE, RFC 9180)."""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.bindings._rust import openssl
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey
from cryptography.hazmat.primitives.hpke import AEAD, KDF, KEM, Suite

_SUITE = Suite(KEM.X25519, KDF.HKDF_SHA256, AEAD.CHACHA20_POLY1305)
_PURPOSE = b"sandfleet firewall push"


def encrypt(body: bytes, public_key: str) -> bytes:
    """Raises ValueError if that is no `PushKey.public`."""
    return _SUITE.encrypt(body, X25519PublicKey.from_public_bytes(bytes.fromhex(public_key)), _PURPOSE)


class PushKey:
    """It is never stored, so a recorded push is of no use once its firewall has ended."""

    def __init__(self) -> None:
        # `X25519PrivateKey.generate` calls this too, but first imports 1 MiB that every Pod would keep.
        self._key = openssl.x25519.generate_key()
        self.public = self._key.public_key().public_bytes_raw().hex()

    def decrypt(self, body: bytes) -> bytes:
        try:
            return _SUITE.decrypt(body, self._key, _PURPOSE)
        except (InvalidTag, ValueError):
            raise ValueError("the push is not encrypted to this firewall's publicKey") from None
