"""Each owner's policy: its SandboxOwner, over the default from the settings."""

from sandfleet.claimer.policy import Policy
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.kube import HUB
from sandfleet.resources import names
from sandfleet.resources.declared import Declared
from sandfleet.runtime.runtime import Runtime


class Owners:
    def __init__(self, runtime: Runtime[ClaimerSettings]) -> None:
        settings = runtime.settings
        self._default = Policy(
            tuple(settings.default_namespaces.split(",")),
            settings.default_max_sandboxes,
            settings.default_max_lifetime_seconds,
        )
        cache = runtime.cache(names.SANDBOX_OWNERS, Declared.read, where=HUB.__eq__)
        self._by_owner = cache.index(lambda declared: declared.spec.get("owner", declared.key.name))

    def policy(self, owner: str) -> Policy:
        """Of several objects for one owner, the first by name counts, so that all claimers agree."""
        declared = min(self._by_owner[owner], key=lambda each: each.key, default=None)
        return self._default.overridden_by(declared.spec) if declared else self._default
