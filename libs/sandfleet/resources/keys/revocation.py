"""Revoking tokens: a SandboxOwner asks for it, and each Sandbox of that owner then records it. Pure."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from sandfleet.kube import Json
from sandfleet.resources import names

EVERY_NAMESPACE = "*"
# As a sandbox's token generation: no token is valid.
CLOSED = "closed"


@dataclass(frozen=True, slots=True)
class Revocations:
    """Marks are compared and never ordered, so no clock decides whether a sandbox is older than one."""

    closed: bool = False
    marks: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, spec: Json) -> Self:
        return cls(spec.get("revoked", False), spec.get("revocations", {}))

    def latest_in(self, namespace: str) -> str:
        """What a new claim records, so that it is not taken for one that came before. Empty for none."""
        return "/".join(self.marks.get(each, "") for each in (EVERY_NAMESPACE, namespace)).strip("/")

    def is_due(self, namespace: str, recorded: str | None) -> bool:
        wanted = self._wanted(namespace)
        return wanted != recorded and (bool(wanted) or recorded == CLOSED)

    def annotations(self, namespace: str, previews: str | None) -> Json:
        """For a sandbox that is due. A public preview needs no token, so it becomes a private one."""
        return {
            names.REVOCATION_ANNOTATION: self._wanted(namespace) or None,
            names.TOKEN_GENERATION_ANNOTATION: CLOSED if self.closed else secrets.token_hex(8),
            names.PREVIEWS_ANNOTATION: previews and "private",
        }

    def _wanted(self, namespace: str) -> str:
        return CLOSED if self.closed else self.latest_in(namespace)
