"""Locks and tokens. Both carry a key id and a MAC, so neither can be forged and no token is ever stored."""

import hmac
import re
import secrets
from dataclasses import dataclass

MIN_SECRET_CHARS = 32
_KEY = re.compile(rf"([A-Za-z0-9]{{1,16}}):(\S{{{MIN_SECRET_CHARS},}})")


@dataclass(frozen=True, slots=True)
class Lock:
    """Stored on Sandboxes as `<key id>.<nonce>.<request digest>.<MAC>`."""

    text: str
    key_id: str
    digest: str


class Keyring:
    """`id:secret` pairs, comma-separated. The first signs; all verify, which is how keys rotate."""

    def __init__(self, text: str) -> None:
        pairs = [_KEY.fullmatch(pair.strip()) for pair in text.split(",")]
        self._secrets: dict[str, bytes] = {pair[1]: pair[2].encode() for pair in pairs if pair}
        if len(self._secrets) != len(pairs):
            raise ValueError(
                f"must be id:secret pairs, comma-separated, with distinct ids of 1-16 letters or digits and "
                f"secrets of at least {MIN_SECRET_CHARS} characters; try k1:$(openssl rand -hex 32)"
            )

    def lock(self, sandbox_id: str, owner: str, claim: str, digest: str) -> str:
        """A new value each time, so that it tells one attempt's write from another's."""
        key_id, nonce = next(iter(self._secrets)), secrets.token_hex(8)
        return (
            f"{key_id}.{nonce}.{digest}.{self._mac(key_id, 'lock', sandbox_id, owner, claim, nonce, digest)}"
        )

    def read_lock(self, text: str, sandbox_id: str, owner: str, claim: str) -> Lock | None:
        parts = text.split(".")
        if len(parts) != 4 or parts[0] not in self._secrets:
            return None
        key_id, nonce, digest, mac = parts
        expected = self._mac(key_id, "lock", sandbox_id, owner, claim, nonce, digest)
        return Lock(text, key_id, digest) if _same(mac, expected) else None

    def sign_like(self, lock: str, text: str) -> str:
        """Under the key of this lock, so that the signature lasts as long. Empty if that key is unknown."""
        key_id = lock.partition(".")[0]
        return self._mac(key_id, "text", text) if key_id in self._secrets else ""

    def is_signed_like(self, lock: str, text: str, signature: str) -> bool:
        return bool(signature) and _same(signature, self.sign_like(lock, text))

    @property
    def key_ids(self) -> list[str]:
        return list(self._secrets)

    def token(self, sandbox_id: str, key_id: str, generation: str = "") -> str:
        # A sandbox is handed out once, ever, so its id is all that its first token must bind. The gateway can
        # therefore admit a request before news of the claim has reached it.
        return self._token("token", sandbox_id, key_id, generation)

    def preview_token(self, sandbox_id: str, key_id: str, generation: str = "") -> str:
        return self._token("preview", sandbox_id, key_id, generation)

    def admits(self, token: str, sandbox_id: str, generation: str = "") -> bool:
        key_id = self.key_id_in(token)
        return key_id is not None and _same(token, self.token(sandbox_id, key_id, generation))

    def admits_preview(self, token: str, sandbox_id: str, generation: str = "") -> bool:
        key_id = self.key_id_in(token)
        return key_id is not None and _same(token, self.preview_token(sandbox_id, key_id, generation))

    def _token(self, kind: str, sandbox_id: str, key_id: str, generation: str) -> str:
        bound = (sandbox_id, generation) if generation else (sandbox_id,)
        return f"{sandbox_id}.{key_id}.{self._mac(key_id, kind, *bound)}"

    def conceal(self, digest: str) -> list[str]:
        """Returns a request digest's MAC under each key, signing key first, so nobody can test a guess."""
        return [self._mac(key_id, "digest", digest)[: len(digest)] for key_id in self._secrets]

    def key_id_in(self, token: str) -> str | None:
        parts = token.split(".")
        return parts[1] if len(parts) == 3 and parts[1] in self._secrets else None

    def derive(self, purpose: str) -> dict[str, bytes]:
        """32 bytes for each key id, from which neither the key nor another purpose's bytes can be found."""
        message = _bytes(f"derive\0{purpose}")
        return {key_id: hmac.digest(secret, message, "sha256") for key_id, secret in self._secrets.items()}

    def fingerprints(self) -> dict[str, str]:
        """Returns a hash of each key, by which services can compare keys without revealing them."""
        return {key_id: derived[:4].hex() for key_id, derived in self.derive("fingerprint").items()}

    def _mac(self, key_id: str, *parts: str) -> str:
        return hmac.digest(self._secrets[key_id], _bytes("\0".join(parts)), "sha256")[:20].hex()


def sandbox_named_by(token: str) -> str:
    """Returns the sandbox id in a token, without checking that the token is genuine."""
    return token.partition(".")[0]


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(_bytes(given), _bytes(expected))
