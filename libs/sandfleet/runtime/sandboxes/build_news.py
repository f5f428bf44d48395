"""How the template builder tells claimers of a changed build, ahead of the watcher.

It is sent before any reply can tell a caller of the change, so that the caller's next claim gets that build.
"""

from sandfleet.bus import Bus
from sandfleet.messages.base import Model
from sandfleet.messages.subjects import INTERNAL
from sandfleet.resources.templates.objects import BuildSummary, TemplateId
from sandfleet.runtime.tasks import Spawn

SUBJECT = f"{INTERNAL}.build-changed"


class BuildChanged(Model):
    template: TemplateId
    object_name: str
    version: int | None = None
    """None if it is gone."""


def tell_claimers(bus: Bus, spawn: Spawn, old: BuildSummary | None, new: BuildSummary | None) -> None:
    """A listener for a cache of builds. Only what a reference resolves to is news."""
    before, after = (each.tags if each and each.is_ready else None for each in (old, new))
    if (build := new or old) and before != after:
        news = BuildChanged(
            template=build.template, object_name=build.key.name, version=new.version if new else None
        )
        spawn(bus.publish_best_effort(SUBJECT, news.encode()))
