"""E2B's signed file URLs, which the SDK computes from the access token with no request."""

import base64
import hashlib
import hmac
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

EXPIRED_MESSAGE = "signature is already expired"  # Programs compare these very words.
_OPERATIONS = {"GET": "read", "POST": "write"}
_MAX_EXPIRATION_DIGITS = 18


@dataclass(frozen=True, slots=True)
class SignedUrl:
    """`/files?path&username&signature&signature_expiration`. It does not name its sandbox."""

    operation: str
    path: str
    user: str
    expiration: str
    signature: str

    @classmethod
    def from_request(cls, method: str, query: Mapping[str, str]) -> Self | None:
        """None unless the request, which must be for /files, carries a signature."""
        if method not in _OPERATIONS or "signature" not in query:
            return None
        return cls(
            _OPERATIONS[method],
            query.get("path", ""),
            query.get("username", ""),
            query.get("signature_expiration", ""),
            query["signature"].replace(" ", "+"),  # Some clients leave base64's plus unescaped.
        )

    def signature_for(self, access_token: str) -> str:
        parts = [self.path, self.operation, self.user, access_token]
        text = ":".join([*parts, self.expiration] if self.expiration else parts)
        digest = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
        return "v1_" + base64.b64encode(digest).decode().rstrip("=")

    def is_signed_with(self, access_token: str) -> bool:
        expected = self.signature_for(access_token).encode()
        return hmac.compare_digest(self.signature.encode(errors="surrogatepass"), expected)

    def is_expired(self, now: float) -> bool:
        if not self.expiration:
            return False
        is_number = self.expiration.isdecimal() and len(self.expiration) <= _MAX_EXPIRATION_DIGITS
        return not is_number or int(self.expiration) < now
