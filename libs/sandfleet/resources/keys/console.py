"""The console's signing key, and the passes that it signs: those of sign-in links and of sessions.

A pass holds no API key. An owner's pass names one, and is worth nothing once that has been revoked.
"""

import hmac
import re
import secrets
from dataclasses import dataclass, replace
from typing import Literal, Self

from sandfleet.kube import Kube
from sandfleet.resources.keys.generated import CONSOLE_KEY, Values, change_secret

Purpose = Literal["link", "session"]

LIFETIME_SECONDS: dict[str, int] = {"link": 5 * 60, "session": 12 * 3600}
ADMIN = "admin"
# The whole hash of an API key signs its upload links, so a pass shows only the start.
KEY_ID_CHARS = 16
_PASS = re.compile(r"(link|session)\.([0-9a-f]{8})\.(admin|[0-9a-f]{16})\.([0-9]{1,12})\.([0-9a-f]{64})")


@dataclass(frozen=True)
class Pass:
    purpose: str
    signer: str
    """The id of the signing key."""
    holder: str
    """`ADMIN`, or the start of an API key's hash."""
    expires: int
    signature: str = ""

    @classmethod
    def issue(cls, purpose: Purpose, holder: str, signing_key: tuple[str, str], now: float) -> Self:
        unsigned = cls(purpose, signing_key[0], holder[:KEY_ID_CHARS], int(now) + LIFETIME_SECONDS[purpose])
        return replace(unsigned, signature=unsigned._signature(signing_key[1]))

    @classmethod
    def parse(cls, text: str) -> Self | None:
        found = _PASS.fullmatch(text)
        return cls(found[1], found[2], found[3], int(found[4]), found[5]) if found else None

    def is_valid(self, purpose: Purpose, secret: str, now: float) -> bool:
        is_signed = hmac.compare_digest(self.signature, self._signature(secret))
        return is_signed and self.purpose == purpose and now < self.expires

    def __str__(self) -> str:
        return f"{self._claims}.{self.signature}"

    @property
    def _claims(self) -> str:
        return f"{self.purpose}.{self.signer}.{self.holder}.{self.expires}"

    def _signature(self, secret: str) -> str:
        return hmac.new(secret.encode(), self._claims.encode(), "sha256").hexdigest()


async def ensure_signing_key(hub: Kube, system_namespace: str, *, renew: bool = False) -> tuple[str, str]:
    """Returns its id and its secret. A new one ends every session."""

    def with_one(values: Values) -> Values:
        return values if values and not renew else {secrets.token_hex(4): secrets.token_hex(32)}

    return next(iter((await change_secret(hub, system_namespace, CONSOLE_KEY, with_one)).items()))
