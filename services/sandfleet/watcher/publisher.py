"""Keeps one resource of one cluster, as the API server has it, in that cluster's stream."""

import asyncio
import collections
import math
import random
import secrets
import time
from collections.abc import Callable
from contextlib import aclosing
from typing import NoReturn

import orjson
import structlog
from prometheus_client import Counter

from sandfleet.bus import Bus, BusError, LatestValueWriter, StreamSpec
from sandfleet.kube import HUB, Expired, Json, Kube, KubeError, NotServed, Resource
from sandfleet.kube.resource import PODS
from sandfleet.messages import subjects
from sandfleet.messages.internal import Beat, WatchReport
from sandfleet.messages.labels import Selector
from sandfleet.resources.names import SANDBOXES
from sandfleet.runtime.backoff import backoff_seconds
from sandfleet.runtime.caching.watch_client import WATCH_SECONDS
from sandfleet.runtime.tasks import for_each, one_ahead, race
from sandfleet.watcher.identity import Identity, as_object, identity_of
from sandfleet.watcher.redaction import encode
from sandfleet.watcher.settings import WatcherSettings
from sandfleet.watcher.upkeep import Upkeep

# After a failure, a yet shorter watch shows sooner that all is well again.
TRIAL_WATCH_SECONDS = 3
# How often a cluster whose watches end in good order is asked whether it has been restored.
VERSION_CHECK_SECONDS = 60
FIRST_PAUSE_SECONDS = 0.1
MAX_PAUSE_SECONDS = 2
CONCURRENT_PUBLISHES = 64
# In a flood only. An object's quick changes then merge, and each cache wakes once for many.
GATHER_SECONDS = 0.1
# Leaves readers' batches room for more than one object, whatever the server allows.
MAX_MESSAGE_BYTES = 4 << 20

PUBLISHED = Counter("sandfleet_watcher_published", "Messages published.", ["cluster", "resource", "type"])
LISTS = Counter("sandfleet_watcher_lists", "Complete lists.", ["cluster", "resource"])
ERRORS = Counter("sandfleet_watcher_errors", "Failed lists, watches and publishes.", ["cluster", "resource"])

log = structlog.get_logger()


class _CutShort(Exception):
    """The server ended a watch early, but in good order."""


class Publisher:
    def __init__(
        self,
        bus: Bus,
        settings: WatcherSettings,
        is_leading: Callable[[], bool],
        upkeep: Upkeep,
        cluster: str,
        kube: Kube,
        resource: Resource,
        labels: str,
    ) -> None:
        self.labels = labels
        self._bus = bus
        self._settings = settings
        self._is_leading = is_leading
        self._upkeep = upkeep
        self._kube = kube
        self._cluster = cluster
        self._resource = resource
        tokens = subjects.resource_tokens(resource.group, resource.version, resource.plural)
        self._prefix = f"{subjects.OBJECTS}.{subjects.token(cluster)}.{tokens}"
        self._table = self._new_table()
        self._selector = Selector.parse(labels)
        self._unselected: set[str] = set()
        """What a wider watch has left in the stream. Our list says nothing of these."""
        self._epoch = ""
        self._versions: dict[str, str] = {}
        """Where each watch goes on, by its namespace, which is empty for a watch of all."""
        self._listed_at: float | None = None
        self._heard_at = 0.0
        self._expired_at = self._version_checked_at = -math.inf
        self._error: str | None = None
        self._failures = 0
        ERRORS.labels(cluster, str(resource))  # A rate misses the step with which a series begins.

    def report(self) -> WatchReport:
        if self._listed_at is None:
            # Once the stream is there, a reader may keep pace with the first list.
            return WatchReport(epoch=self._epoch if self._table.stream_created else "", error=self._error)
        now = time.monotonic()
        return WatchReport(
            epoch=self._epoch,
            stream_created=self._table.stream_created,
            listed=True,
            sequence=self._table.sequence,
            listed_seconds_ago=now - self._listed_at,
            heard_seconds_ago=now - self._heard_at,
            error=self._error,
        )

    def beat(self) -> Beat | None:
        """None if there is more to report."""
        if self._listed_at is None or self._error:
            return None
        now = time.monotonic()
        return Beat(self._epoch, self._table.sequence, now - self._listed_at, now - self._heard_at)

    def occupied_namespaces(self) -> set[str] | None:
        """Those with an object, or None before the first list."""
        if self._listed_at is None:
            return None
        return {as_object(each)["metadata"].get("namespace", "") for each in self._table.live.values()}

    async def run(self) -> NoReturn:
        while True:
            try:
                self._table, self._epoch, self._versions = self._new_table(), secrets.token_hex(8), {}
                self._unselected.clear()
                await self._table.load(
                    self._summarize, slots=None if self._cluster == HUB else self._upkeep.replays
                )
                await race(self._table.maintain(self._upkeep.streams), self._track())
            except BusError as error:
                self._listed_at = None
                await self._back_off(str(error))
            finally:
                self._table.clear()

    def _summarize(self, body: bytes) -> Identity | None:
        try:
            message = orjson.loads(body)
            if message["type"] != "put":
                return None
            obj = message["object"]
            if not self._selector.matches(obj["metadata"].get("labels", {})):
                self._unselected.add(self._subject(obj))
            return identity_of(obj)
        except (ValueError, LookupError, TypeError, AttributeError):
            return None  # Not ours. As a tombstone it gets overwritten or purged.

    def _new_table(self) -> LatestValueWriter[Identity]:
        stream = StreamSpec(
            name=subjects.objects_stream(self._cluster),
            subjects=(f"{subjects.OBJECTS}.{subjects.token(self._cluster)}.>",),
            replicas=self._settings.stream_replicas,
            latest_only=True,
        )
        return LatestValueWriter(self._bus, stream, f"{self._prefix}.>", self._settings.tombstone_seconds)

    async def _track(self) -> NoReturn:
        while True:
            try:
                if not await self._can_resume():
                    await self._list_in_turn()
                await self._watch()
            except BusError:
                raise
            except Expired:
                self._versions, last, self._expired_at = {}, self._expired_at, time.monotonic()
                if self._expired_at - last < MAX_PAUSE_SECONDS + 1:
                    await self._back_off("its watches keep expiring at once")
            except Exception as error:  # Whatever a cluster answers, it must not stop the other watches.
                was_refused = (
                    isinstance(error, KubeError) and error.status and not isinstance(error, NotServed)
                )
                if not was_refused and not isinstance(error, _CutShort):
                    # A server that has been away may come back from a backup, with another history.
                    self._versions = {}
                await self._back_off(self._explain(error))

    def _explain(self, error: Exception) -> str:
        if isinstance(error, NotServed):
            return f"cluster {self._cluster} does not serve {self._resource}: is its CRD installed?"
        if isinstance(error, KubeError | _CutShort):
            return str(error)
        # An aggregated API may serve objects without a UID or a version.
        return f"cannot read the objects of {self._resource}: {error!r}"

    async def _can_resume(self) -> bool:
        """A cluster restored from a backup would meet our version, now in its future, with silence."""
        if not self._versions:
            return False
        if not self._error and time.monotonic() - self._version_checked_at < VERSION_CHECK_SECONDS:
            return True
        self._version_checked_at = time.monotonic()
        namespace, ours = max(self._versions.items(), key=lambda pair: (len(pair[1]), pair[1]))
        async with aclosing(self._kube.pages(self._resource, namespace, size=1)) as pages:
            newest = (await anext(pages))["metadata"]["resourceVersion"]
        return (len(newest), newest) >= (len(ours), ours)

    async def _namespaces(self) -> list[str]:
        chosen = self._settings.hub_namespaces if self._cluster == HUB else []
        return chosen if chosen and await self._kube.is_namespaced(self._resource) else [""]

    async def _list_in_turn(self) -> None:
        """The hub's lists wait for none, and a member that does not answer joins no queue."""
        if self._cluster == HUB:
            return await self._list()
        if self._upkeep.lists.are_taken:
            async with aclosing(self._kube.pages(self._resource, labels=self.labels, size=1)) as pages:
                await anext(pages)
        give_back = await self._upkeep.lists.take()
        try:
            await self._list()
        finally:
            give_back()

    async def _list(self) -> None:
        started, vanished = time.monotonic(), self._table.live.keys() - self._unselected
        self._versions = {}
        versions = {each: await self._list_in(each, vanished) for each in await self._namespaces()}
        await self._publish(
            {subject: ("delete", as_object(self._table.live[subject])) for subject in vanished}
        )
        self._versions, self._listed_at, self._version_checked_at = versions, started, started
        # The pause stays, or watches that keep failing would have it list without rest.
        self._heard_at, self._error = time.monotonic(), None
        LISTS.labels(self._cluster, str(self._resource)).inc()
        log.info("listed", cluster=self._cluster, resource=str(self._resource), objects=len(self._table.live))

    async def _list_in(self, namespace: str, vanished: set[str]) -> str:
        """Takes what it finds out of `vanished`, and returns the list's version."""
        version, pages = "", self._kube.pages(self._resource, namespace, labels=self.labels)
        async with aclosing(one_ahead(pages)) as pages:
            async for page in pages:
                listed, live = {self._subject(obj): obj for obj in page["items"]}, self._table.live
                vanished.difference_update(listed)
                await self._publish(
                    {s: ("put", obj) for s, obj in listed.items() if live.get(s) != identity_of(obj)}
                )
                version = page["metadata"]["resourceVersion"]
        return version

    async def _watch(self) -> None:
        seconds = TRIAL_WATCH_SECONDS if self._error else random.randint(*WATCH_SECONDS)
        namespaces = list(self._versions)
        await for_each(namespaces, lambda each: self._watch_in(each, seconds), at_once=len(namespaces))

    async def _watch_in(self, namespace: str, seconds: int) -> None:
        started = time.monotonic()
        watch = self._kube.watch(
            self._resource,
            self._versions[namespace],
            seconds=seconds,
            labels=self.labels,
            namespace=namespace,
            gather_seconds=GATHER_SECONDS if self._resource in (PODS, SANDBOXES) else 0,
        )
        async with aclosing(watch):
            async for events in watch:
                await self._publish(
                    {
                        self._subject(event["object"]): (
                            "delete" if event["type"] == "DELETED" else "put",
                            event["object"],
                        )
                        for event in events
                        if event["type"] != "BOOKMARK"
                    }
                )
                self._versions[namespace] = events[-1]["object"]["metadata"]["resourceVersion"]
                self._heard()
        if time.monotonic() - started < seconds - 1:
            raise _CutShort("the watch was cut short")
        self._heard()  # It ran its full time, so nothing happened.

    async def _publish(self, changes: dict[str, tuple[str, Json]]) -> None:
        pending = list(changes.items())
        for start in range(0, len(pending), CONCURRENT_PUBLISHES):
            await self._write(pending[start : start + CONCURRENT_PUBLISHES])

    async def _write(self, changes: list[tuple[str, tuple[str, Json]]]) -> None:
        if not self._is_leading():
            raise BusError("this watcher no longer leads")
        max_bytes = min(self._bus.max_body_bytes, MAX_MESSAGE_BYTES)
        messages = {}
        for subject, (type_, obj) in changes:
            identity = identity_of(obj) if type_ == "put" else None
            messages[subject] = encode(type_, self._cluster, self._resource, obj, max_bytes), identity
        await self._table.write_all(messages)
        self._unselected.difference_update(messages)
        for type_, count in collections.Counter(type_ for _, (type_, _) in changes).items():
            PUBLISHED.labels(self._cluster, str(self._resource), type_).inc(count)

    def _subject(self, obj: Json) -> str:
        meta = obj["metadata"]
        return f"{self._prefix}.{subjects.token(meta.get('namespace', ''))}.{subjects.token(meta['name'])}"

    def _heard(self) -> None:
        self._heard_at, self._error, self._failures = time.monotonic(), None, 0

    async def _back_off(self, error: str) -> None:
        if error != self._error:
            log.warning("watch failed", cluster=self._cluster, resource=str(self._resource), error=error)
        ERRORS.labels(self._cluster, str(self._resource)).inc()
        self._error = error
        pause = backoff_seconds(self._failures, first=FIRST_PAUSE_SECONDS, longest=MAX_PAUSE_SECONDS)
        await asyncio.sleep(pause * random.uniform(0.5, 1))
        self._failures += 1
