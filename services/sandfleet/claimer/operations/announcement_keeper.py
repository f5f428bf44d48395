"""Keeps the announcements that `expect` made in step with their templates and their owners' policy."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from sandfleet.claimer.state.owners import Owners
from sandfleet.claimer.state.templates import Templates
from sandfleet.kube import Json, Key
from sandfleet.messages.announcements import ENDED_STATES
from sandfleet.messages.errors import SandfleetError
from sandfleet.resources.declared import Declared
from sandfleet.resources.sandboxes.announcement import Announcement
from sandfleet.resources.templates.objects import BuildSummary
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.signals import Signal


@dataclass(eq=False)
class AnnouncementKeeper:
    """A rebuild moves an announcement to the new pool, and an owner that is shut out loses its own."""

    cache: Cache[Announcement]
    owners: Owners
    templates: Templates
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self.due: Signal[[Key]] = Signal()
        self._live_by_owner = self.cache.index(_owner_if_live)

    def keys(self) -> list[Key]:
        return [each.key for each in self.cache.values() if _owner_if_live(each)]

    def on_change(self, old: Announcement | None, new: Announcement | None) -> None:
        if new and not old:
            self.due.emit(new.key)

    def on_owner_change(self, old: Declared | None, new: Declared | None) -> None:
        for key in self.keys():
            self.due.emit(key)

    def on_build_change(self, old: BuildSummary | None, new: BuildSummary | None) -> None:
        before, after = ((each.pool, each.tags) if each and each.is_ready else None for each in (old, new))
        if before != after and (build := new or old):
            for each in self._live_by_owner[build.owner]:
                if each.spec.template:
                    self.due.emit(each.key)

    async def reconcile(self, key: Key) -> float | None:
        found = self.cache.get(key)
        if not found or not (owner := _owner_if_live(found)) or found.ending(self.now()):
            return None
        spec, policy = found.spec, self.owners.policy(owner)
        wanted: Json = {"maxSandboxes": policy.max_sandboxes, "cancelled": not policy.allows(key.namespace)}
        if spec.template:
            with contextlib.suppress(SandfleetError):  # It may be built again before the claims come.
                wanted["pool"] = (await self.templates.find(owner, key.namespace, spec.template)).pool
        stored = spec.plain()
        if all(stored.get(field) == value for field, value in wanted.items()):
            return None
        return None if await self.cache.write(found, {"spec": wanted}) else self.now()


def _owner_if_live(announcement: Announcement) -> str | None:
    is_live = announcement.spec.id and announcement.state not in ENDED_STATES
    return announcement.spec.owner if is_live else None
