"""The URLs of uploads. The SDKs send no key to one, so it proves that a key's holder was given it. Pure.

The proof is made with the key's stored hash. So every replica can check it, and it ends with the key.
"""

import hashlib
import hmac
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from yarl import URL

from sandfleet.e2b_api.errors import ApiError

PATH = "/uploads/{hash}"
# The SDKs pack the files after they have asked for the URL.
VALID_SECONDS = 1800
KEY_ID_CHARS = 16


@dataclass(frozen=True, kw_only=True)
class UploadLink:
    """The right to store one archive for one key's owner, if the upload begins in time."""

    files_hash: str
    key_id: str
    """How the key's hash begins."""
    expires: str
    proof: str

    @classmethod
    def issue(cls, files_hash: str, key_hash: str, now: float) -> Self:
        expires = str(int(now) + VALID_SECONDS)
        proof = _proof(key_hash, files_hash, expires)
        return cls(files_hash=files_hash, key_id=key_hash[:KEY_ID_CHARS], expires=expires, proof=proof)

    @classmethod
    def read(cls, files_hash: str, query: Mapping[str, str]) -> Self:
        key_id, expires, proof = (query.get(name, "") for name in ("key", "expires", "proof"))
        if len(key_id) != KEY_ID_CHARS:
            raise not_issued()
        return cls(files_hash=files_hash, key_id=key_id, expires=expires, proof=proof)

    def url(self, api_url: URL) -> str:
        path = PATH.format(hash=self.files_hash).removeprefix("/")
        return str((api_url / path).with_query(key=self.key_id, expires=self.expires, proof=self.proof))

    def check(self, key_hash: str, now: float) -> None:
        expected = _proof(key_hash, self.files_hash, self.expires)
        if not hmac.compare_digest(_bytes(self.proof), _bytes(expected)):
            raise not_issued()
        if now > int(self.expires):
            raise ApiError(403, f"this upload URL has expired: one lasts {VALID_SECONDS // 60} minutes")


def not_issued() -> ApiError:
    return ApiError(403, "this is not an upload URL that the API gave, or its key has been revoked")


def api_url(headers: Mapping[str, str], scheme: str, host: str) -> URL:
    """The API as this caller reaches it. Only that caller gets the answer, so its headers need no trust."""

    def first(name: str, default: str) -> str:
        return headers.get(name, "").partition(",")[0].strip() or default

    try:
        return URL(f"{first('X-Forwarded-Proto', scheme)}://{first('X-Forwarded-Host', host)}").origin()
    except ValueError:
        raise ApiError(400, "Host, X-Forwarded-Host and X-Forwarded-Proto do not make a URL") from None


def _proof(key_hash: str, files_hash: str, expires: str) -> str:
    return hmac.new(key_hash.encode(), _bytes(f"upload/{files_hash}/{expires}"), hashlib.sha256).hexdigest()


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
