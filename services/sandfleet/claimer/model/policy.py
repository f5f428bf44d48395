"""What an owner may do."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from sandfleet.kube import Json
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.keys.revocation import Revocations


@dataclass(frozen=True, slots=True)
class OwnerPolicy:
    """Where an owner may claim, how many sandboxes it may hold, and for how long."""

    namespaces: tuple[str, ...] = ("*",)
    max_sandboxes: int | None = None
    max_lifetime_seconds: int | None = None
    revocations: Revocations = field(default_factory=Revocations)

    def overridden_by(self, spec: Json) -> "OwnerPolicy":
        """By the fields that a SandboxOwner sets."""
        most = spec.get("fallbackMaxSandboxes") if self.max_sandboxes is None else self.max_sandboxes
        return OwnerPolicy(
            tuple(spec.get("namespaces", self.namespaces)),
            spec.get("maxSandboxes", most),
            spec.get("maxLifetimeSeconds", self.max_lifetime_seconds),
            revocations=Revocations.read(spec),
        )

    def allows(self, namespace: str) -> bool:
        return not self.revocations.closed and matches_any(namespace, self.namespaces)

    def check_admitted(self, owner: str) -> None:
        if self.revocations.closed:
            raise SandfleetError(
                Code.FORBIDDEN, f"{owner} was removed; `sandfleet owners add` admits it again"
            )

    def check_namespace(self, owner: str, namespace: str) -> None:
        self.check_admitted(owner)
        if not self.allows(namespace):
            allowed = ", ".join(pattern for pattern in self.namespaces if pattern != "-") or "none"
            raise SandfleetError(
                Code.FORBIDDEN, f"{owner} may not claim in namespace {namespace}; its namespaces: {allowed}"
            )


def matches_any(text: str, patterns: Iterable[str]) -> bool:
    """* stands for any text without a /, so that python:* cannot match another registry's image."""
    parts = text.split("/")
    for pattern in patterns:
        wanted = pattern.replace("[", "[[]").replace("?", "[?]").split("/")
        if len(wanted) == len(parts) and all(map(fnmatchcase, parts, wanted)):
            return True
    return False
