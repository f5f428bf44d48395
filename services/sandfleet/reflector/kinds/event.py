from collections.abc import Iterable

from sandfleet.kube import HUB, Json, Key
from sandfleet.kube.resource import EVENTS
from sandfleet.reflector.fields import copied
from sandfleet.reflector.job import Job
from sandfleet.reflector.kinds.base import Kind, Trigger
from sandfleet.reflector.model.items import Collection, Item
from sandfleet.reflector.model.kind_spec import KindSpec
from sandfleet.reflector.settings import CommonSettings
from sandfleet.reflector.state.reflector_state import ReflectorState
from sandfleet.resources.fleet.offloading import digest, with_suffix

_COPIED = (
    "reason",
    "message",
    "type",
    "count",
    "firstTimestamp",
    "lastTimestamp",
    "eventTime",
    "series",
    "action",
    "related",
    "reportingComponent",
    "reportingInstance",
)


class Events(Kind):
    """Brings what a member says of our copies to their sources in the hub."""

    name = "event"
    resource = EVENTS
    source_kind = "Event"
    flows_back = True

    def copy_name(self, key: Key, hub_id: str) -> str:
        """Two members may use the same name."""
        return with_suffix(key.name, f".{digest(key.cluster, 6)}", 253)

    def also_reads(self, settings: CommonSettings, enabled: Iterable[KindSpec]) -> Iterable[Collection]:
        return (each for kind in _plain_kinds(enabled) for each in (kind.sources, kind.copies))

    def triggers(self, state: ReflectorState) -> Iterable[tuple[Collection, Trigger]]:
        about = state.caches[self.sources].index(_subject_of)

        def on_new_copy(old: Item | None, new: Item | None) -> Iterable[Key]:
            """An Event can arrive before its subject."""
            if new and new.origin and not (old and old.uid == new.uid):
                yield from (event.key._replace(namespace=new.origin.namespace) for event in about[new.key])

        return [(kind.copies, on_new_copy) for kind in _plain_kinds(state.kinds.values())]

    async def reflect(self, job: Job) -> float | None:
        source = await self.source_or_clean_up(job)
        if source and (job.copy or _subject_in_hub(source, job)):
            await self.put_unless(self.exclusion(source, job), source, job)
        return None

    def translate(self, source: Json, copy: Json | None, job: Job) -> Json:
        reporter = source.get("source") or {}
        component = reporter.get("component") or source.get("reportingComponent", "")
        fields = copied(source, *_COPIED) | {
            "source": reporter | {"component": f"{component} (remote)".strip()}
        }
        if not copy and (subject := _subject_in_hub(source, job)):
            there = source["involvedObject"]
            kept = {
                field: there[field] for field in ("apiVersion", "kind", "name", "fieldPath") if field in there
            }
            fields["involvedObject"] = kept | {"namespace": job.namespace, "uid": subject.uid}
        return fields


def _subject_of(event: Item) -> Key:
    return event.key._replace(name=(event.parsed() or {}).get("involvedObject", {}).get("name", ""))


def _plain_kinds(enabled: Iterable[KindSpec]) -> list[KindSpec]:
    return [kind for kind in enabled if not kind.flows_back and kind.source_kind == kind.copy_kind]


def _subject_in_hub(event: Json, job: Job) -> Item | None:
    about = event.get("involvedObject", {})
    for kind in _plain_kinds(job.state.kinds.values()):
        if about.get("kind") == kind.source_kind:
            name = about.get("name", "")
            here = job.state.caches[kind.sources].get(Key(HUB, job.namespace, name))
            there = job.state.caches[kind.copies].get(job.source_key._replace(name=name))
            if here and there is None:
                # The last words about a pod can come after it has gone.
                return here if here.node and here.deleting else None
            is_copy = here and there and there.origin and there.origin.uid == here.uid
            return here if there and is_copy and about.get("uid", there.uid) == there.uid else None
    return None
