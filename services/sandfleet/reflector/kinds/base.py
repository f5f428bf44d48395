from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from sandfleet.kube import Json, Key
from sandfleet.reflector.fields import annotations_of
from sandfleet.reflector.job import Job
from sandfleet.reflector.model.items import Collection, Item
from sandfleet.reflector.model.kind_spec import KindSpec
from sandfleet.reflector.state.reflector_state import ReflectorState
from sandfleet.resources.names import REPEATING_ANNOTATIONS

Trigger = Callable[[Item | None, Item | None], Iterable[Key]]
"""From the old and the new state of a related object, the keys to reconcile."""


class Kind(KindSpec, ABC):
    """The behaviour of a reflected kind. Most kinds only fill in `KindSpec` and write `translate`."""

    def __init__(self) -> None:
        self.memory: dict[Key, Any] = {}
        """A kind that uses this declares its type. An entry goes with its source, its link or the term."""

    @abstractmethod
    def translate(self, source: Json, copy: Json | None, job: Job) -> Json:
        """The copy's fields by path, apart from its metadata. Those left out are the member's business."""

    def exclusion(self, source: Json, job: Job) -> str | None:
        """Why the source is not reflected, as the rest of a sentence that starts with "it"."""
        policy = job.state.settings.policy_of(self.name)
        return policy.exclusion(annotations_of(source)) if policy else None

    def metadata(self, source: Json, job: Job) -> Json:
        settings = job.state.settings
        unwanted = (*self.dropped_annotations, *REPEATING_ANNOTATIONS)
        return {
            "metadata/labels": {
                key: value
                for key, value in source["metadata"].get("labels", {}).items()
                if key not in settings.dropped_labels and key not in self.dropped_labels
            },
            "metadata/annotations": {
                key: value
                for key, value in annotations_of(source).items()
                if key not in settings.dropped_annotations and key not in unwanted
            },
        }

    def triggers(self, state: ReflectorState) -> Iterable[tuple[Collection, Trigger]]:
        """Those of `also_reads` whose changes concern this kind."""
        return ()

    async def reflect(self, job: Job) -> float | None:
        """Reconciles one key, and returns when to run again."""
        if source := await self.source_or_clean_up(job):
            await self.put_unless(self.exclusion(source, job), source, job)
        return None

    async def source_or_clean_up(self, job: Job) -> Json | None:
        """Reads the source. If the source has been deleted, deletes the copy."""
        if job.source:
            return await job.read_source()
        if (copy := job.copy) and await job.sources.get_live_json(job.source_key) is None:
            await self.before_delete(copy, job)
            await job.writer.delete(copy, "its source was deleted")
        return None

    async def put_unless(self, exclusion: str | None, source: Json, job: Job) -> None:
        """Writes the copy, or deletes it if the source is excluded."""
        if not exclusion:
            await self.put(source, await job.read_copy(source), job)
            return
        if copy := job.copy:
            await job.confirm_source(source)
            await self.before_delete(copy, job)
            await job.writer.delete(copy, f"its source {exclusion}")
        job.report.excluded(exclusion, had_copy=copy is not None)

    async def put(self, source: Json, copy: Json | None, job: Job) -> Json:
        """Creates or updates the copy."""
        return await job.writer.write(
            source, copy, self.metadata(source, job) | self.translate(source, copy, job)
        )

    async def before_delete(self, copy: Item, job: Job) -> None:
        """May put off the deletion of an unwanted copy, by raising `Superseded`."""

    async def fall_back(self, job: Job) -> float | None:
        """Takes the place of `reflect` while the key's namespace is not reflected to the member."""
        return None

    async def while_stale(self, job: Job) -> None:
        """Takes the place of `reflect` while the caches are out of date."""

    def forget(self, key: Key) -> None:
        self.memory.pop(key, None)

    def forget_namespace(self, member: str, namespace: str) -> None:
        for key in [key for key in self.memory if key[:2] == (member, namespace)]:
            self.forget(key)

    def forget_all(self) -> None:
        self.memory.clear()
