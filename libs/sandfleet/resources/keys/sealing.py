"""The encryption of owners' secrets.

Each owner has a random key, which is stored encrypted with one of the installation's sealing keys. So a
rotation rewrites one field for each owner, and every placeholder and signature stays valid.
"""

import base64
import hashlib
import hmac
import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from sandfleet.resources.keys.signing import Keyring

SECRET_NAME = "sandfleet-sealing-keys"
FIELD = "keys"


class Unreadable(Exception):
    """It was sealed with another key or for another purpose, or has been changed."""


class Cipher:
    """AES-SIV. Equal input gives equal output, which keeps a repeated claim the same claim."""

    def __init__(self, key: bytes) -> None:
        self._cipher = AESSIV(hmac.digest(key, b"seal", "sha512"))
        self._signing_key = hmac.digest(key, b"sign", "sha256")

    def seal(self, plain: bytes, *bound_to: str) -> str:
        sealed = self._cipher.encrypt(plain, [each.encode() for each in bound_to])
        return base64.urlsafe_b64encode(sealed).decode().rstrip("=")

    def open(self, sealed: str, *bound_to: str) -> bytes:
        try:
            raw = base64.urlsafe_b64decode(sealed + "==")
            return self._cipher.decrypt(raw, [each.encode() for each in bound_to])
        except (InvalidTag, ValueError):
            raise Unreadable from None

    def sign(self, text: str) -> str:
        return hmac.digest(self._signing_key, text.encode(), "sha256")[:20].hex()


class SealingKeys:
    """The first wraps owners' keys, and all unwrap them. Raises `ValueError` for a malformed list."""

    def __init__(self, text: str) -> None:
        self._ciphers = {key_id: Cipher(key) for key_id, key in Keyring(text).derive("sealing").items()}
        self.key_ids = list(self._ciphers)

    def new_owner_key(self, owner: str) -> str:
        return self._wrap(secrets.token_bytes(32), owner)

    def unwrap(self, wrapped: str, owner: str) -> Cipher:
        return Cipher(self._open(wrapped, owner))

    def rewrap(self, wrapped: str, owner: str) -> str:
        return self._wrap(self._open(wrapped, owner), owner)

    def _wrap(self, key: bytes, owner: str) -> str:
        return f"{self.key_ids[0]}.{self._ciphers[self.key_ids[0]].seal(key, owner)}"

    def _open(self, wrapped: str, owner: str) -> bytes:
        key_id, _, sealed = wrapped.partition(".")
        if key_id not in self._ciphers:
            raise Unreadable
        return self._ciphers[key_id].open(sealed, owner)


def key_id_of(wrapped: str) -> str:
    return wrapped.partition(".")[0]


def secret_set_name(owner: str) -> str:
    """Owners' names may differ in case alone. None has a dot, so none can take another's object."""
    name = owner.lower().replace("_", "-")
    return name if name == owner else f"{name}.{hashlib.sha256(owner.encode()).hexdigest()[:16]}"
