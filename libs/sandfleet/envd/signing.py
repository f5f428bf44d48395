"""Signatures on /init and /mount. The sandbox's owner holds its token, so the token cannot guard these.

Each key of the keyring yields an Ed25519 key of the same id. A Pod is given the public halves that exist when
it is made, and a request is signed with every key that its sender has. One key in common is enough, so a
rotation breaks no Pod while any key that the Pod was given is still in the keyring.
"""

import base64
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Protocol

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

SIGNATURE_HEADER = "Sandfleet-Signature"


class Secrets(Protocol):
    def derive(self, purpose: str) -> Mapping[str, bytes]:
        """32 secret bytes for each key id."""


class Signer:
    def __init__(self, keyring: Secrets) -> None:
        seeds = keyring.derive("agent")
        self._keys = {key_id: Ed25519PrivateKey.from_private_bytes(seeds[key_id]) for key_id in sorted(seeds)}

    @property
    def public_keys(self) -> str:
        """`id:base64` pairs, comma-separated, whatever the keyring's order. They are no secret."""
        return _join({key_id: key.public_key().public_bytes_raw() for key_id, key in self._keys.items()})

    def sign(self, path: str, pod_uid: str, body: bytes) -> str:
        """The value of SIGNATURE_HEADER, good for this route, Pod and body alone."""
        message = _message(path, pod_uid, body)
        return _join({key_id: key.sign(message) for key_id, key in self._keys.items()})


class Verifier:
    def __init__(self, public_keys: str) -> None:
        try:
            self._keys = {name: Ed25519PublicKey.from_public_bytes(raw) for name, raw in _split(public_keys)}
        except ValueError:
            raise ValueError("must be id:base64 pairs of Ed25519 public keys, comma-separated") from None

    @property
    def key_ids(self) -> list[str]:
        return list(self._keys)

    def accepts(self, signatures: str, path: str, pod_uid: str, body: bytes) -> bool:
        try:
            given = dict(_split(signatures))
        except ValueError:
            return False
        for key_id in given.keys() & self._keys.keys():
            with suppress(InvalidSignature):
                self._keys[key_id].verify(given[key_id], _message(path, pod_uid, body))
                return True
        return False


def _message(path: str, pod_uid: str, body: bytes) -> bytes:
    return b"\0".join((path.encode(), pod_uid.encode(), body))


def _join(values: Mapping[str, bytes]) -> str:
    return ",".join(f"{key_id}:{base64.b64encode(value).decode()}" for key_id, value in values.items())


def _split(text: str) -> Iterator[tuple[str, bytes]]:
    for pair in text.split(","):
        key_id, value = pair.strip().split(":")
        yield key_id, base64.b64decode(value, validate=True)
