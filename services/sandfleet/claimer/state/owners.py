"""Each owner's policy: its SandboxOwner, over the default from the settings."""

from sandfleet.claimer.model.policy import OwnerPolicy
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.resources.declared import Declared
from sandfleet.resources.keys.revocation import Revocations
from sandfleet.runtime.caching.cache import Cache


class Owners:
    def __init__(self, settings: ClaimerSettings, cache: Cache[Declared]) -> None:
        self._default = OwnerPolicy(
            tuple(settings.default_namespaces.split(",")),
            settings.default_max_sandboxes,
            settings.default_max_lifetime_seconds,
        )
        self.cache = cache
        self._by_owner = self.cache.index(owner_of)

    def policy(self, owner: str) -> OwnerPolicy:
        declared = self._object_of(owner)
        return self._default.overridden_by(declared.spec) if declared else self._default

    def revocations(self, owner: str) -> Revocations | None:
        """None without an object, so that deleting one reopens nothing."""
        declared = self._object_of(owner)
        return Revocations.read(declared.spec) if declared else None

    def version(self, owner: str) -> int | None:
        declared = self._object_of(owner)
        return declared.version if declared else None

    def with_revocations(self) -> set[str]:
        return {
            owner_of(each) for each in self.cache.values() if each.spec.keys() & {"revoked", "revocations"}
        }

    async def confirm(self, owner: str) -> None:
        if declared := self._object_of(owner):
            await self.cache.get_live_json(declared.key)

    def _object_of(self, owner: str) -> Declared | None:
        """Of several, the first by name counts, so that all claimers agree."""
        return min(self._by_owner[owner], key=lambda each: each.key, default=None)


def owner_of(declared: Declared) -> str:
    return str(declared.spec.get("owner", declared.key.name))
