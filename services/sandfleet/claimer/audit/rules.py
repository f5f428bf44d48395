"""The audit events of policies and keys, which change in Kubernetes without a request to any service."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import structlog
from pydantic import ValidationError

from sandfleet.bus import BusError
from sandfleet.kube import HUB, Conflict, Json, Key, Kube, KubeError, NotFound
from sandfleet.kube.resource import CONFIG_MAPS
from sandfleet.messages.actors import ADMINISTRATOR, KUBECTL, UNKNOWN
from sandfleet.messages.base import Model, parse_time
from sandfleet.messages.event_types import Act
from sandfleet.resources.keys.api_keys import ApiKey
from sandfleet.resources.keys.notes import KeyNote
from sandfleet.runtime.audit.callers import Callers
from sandfleet.runtime.audit.key_directory import KeyDirectory
from sandfleet.runtime.audit.log import AuditLog, Entry
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.tasks import wait_for_event

CONFIG_MAP = "sandfleet-audited"
KEY, SECRET_SET = "Key", "SecretSet"
READ_KEYS_SECONDS = 5
MAX_UNSTORED = 10_000

log = structlog.get_logger()


class Audited(Model):
    """An object or a key, as of its last audit event."""

    kind: str
    name: str
    namespace: str = ""
    owner: str | None = None
    generation: int = 1

    @property
    def about(self) -> dict[str, str | None]:
        return {
            "namespace": self.namespace or None,
            "owner": self.owner,
            "object": f"{self.kind}/{self.name}",
        }


@dataclass(eq=False)
class RuleAudit:
    """A ConfigMap has what was audited, so that a claimer finds what changed while none ran."""

    log: AuditLog
    hub: Kube
    system_namespace: str
    callers: Callers
    serves: Callable[[str], bool]
    kept_seconds: float
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self._caches: dict[str, Cache[Any]] = {}
        self._audited: dict[str, Audited] | None = None
        self._seen: dict[tuple[str, int], Audited] = {}
        """By UID and generation, in order."""
        self._keys: KeyDirectory | None = None
        self._first_run_at = 0
        self._unsaved: Json = {}
        self._due = asyncio.Event()

    def follow(
        self, kind: str, cache: Cache[Any], owner_of: Callable[[Any], str | None] = lambda _: None
    ) -> None:
        self._caches[kind] = cache
        cache.on_change(partial(self._on_change, kind, owner_of))

    def _on_change(self, kind: str, owner_of: Callable[[Any], str | None], old: Any, new: Any) -> None:
        if new and len(self._seen) < MAX_UNSTORED:
            _, namespace, name = new.key
            generation = 1 if kind == SECRET_SET else new.generation  # Its own trail has its changes.
            self._seen[new.uid, generation] = Audited(
                kind=kind, name=name, namespace=namespace, owner=owner_of(new), generation=generation
            )
        self._due.set()

    async def run(self) -> NoReturn:
        while True:
            self._due.clear()
            try:
                await self._review()
            except (BusError, KubeError) as error:
                log.debug("audit events of policies and keys are postponed", why=str(error))
            await wait_for_event(self._due, READ_KEYS_SECONDS)

    async def _review(self) -> None:
        if self._audited is None:
            self._audited = await self._load()
        audited = self._audited
        for (uid, generation), seen in list(self._seen.items()):
            if uid not in audited or audited[uid].generation < generation:
                await self._store_change(uid, seen)
                self._remember(uid, seen)
            del self._seen[uid, generation]
        for uid, known in list(audited.items()):
            if await self._is_gone(uid, known):
                await self.log.store(_deletion(uid, known, self.now()))
                self._remember(uid, None)
        try:
            await self._review_keys(audited)
        finally:
            await self._save()

    async def _store_change(self, uid: str, seen: Audited) -> None:
        """Nobody knows when an object last changed that is older than the first claimer that audits."""
        if seen.kind == SECRET_SET:
            return
        is_news = True
        if uid not in (self._audited or ()):
            found = await self.hub.get(self._caches[seen.kind].resource, seen.namespace, seen.name) or {}
            meta = found.get("metadata", {})
            made_at = (meta.get("uid") == uid and parse_time(meta["creationTimestamp"])) or self.now()
            await self._store(
                Entry(f"{uid}-1", Act.POLICY_CREATED, KUBECTL, made_at, "created it", seen.about)
            )
            is_news = seen.generation > 1 and made_at >= self._first_run_at
        if is_news:
            name = f"{uid}-{seen.generation}"
            await self._store(
                Entry(name, Act.POLICY_CHANGED, KUBECTL, self.now(), "changed its spec", seen.about)
            )

    async def _is_gone(self, uid: str, known: Audited) -> bool:
        cache, key = self._caches.get(known.kind), Key(HUB, known.namespace, known.name)
        if cache is None or not cache.fresh(HUB) or (known.namespace and not self.serves(known.namespace)):
            return False
        if (cached := cache.get(key)) and cached.uid == uid:
            return False
        found = await cache.get_live(key)
        return found is None or found.uid != uid

    async def _review_keys(self, audited: dict[str, Audited]) -> None:
        if (keys := await self.callers.keys()) is self._keys or not keys.version:
            return
        for name, key in keys.valid.items():
            if name not in audited:
                await self._store(next(_key_entries(name, key, self.now())))
                self._remember(name, _audited_key(key))
        for name, key in keys.revoked.items():
            for entry in _key_entries(name, key, self.now()):
                await self._store(entry)
        for name, note in keys.notes.items():
            await self._store(_noted_entry(name, note))
        for name, known in list(audited.items()):
            if known.kind == KEY and name not in keys.valid:
                if name not in keys.revoked:
                    await self.log.store(_deletion(name, known, self.now()))
                self._remember(name, None)
        self._keys = keys

    async def _store(self, entry: Entry) -> None:
        if entry.at > self.now() - self.kept_seconds and not self.log.has_stored(entry.subject):
            await self.log.store(entry)

    def _remember(self, name: str, audited: Audited | None) -> None:
        assert self._audited is not None
        self._unsaved[name] = audited and audited.model_dump_json(exclude_defaults=True)
        if audited:
            self._audited[name] = audited
        else:
            del self._audited[name]

    async def _load(self) -> dict[str, Audited]:
        found = await self.hub.get(CONFIG_MAPS, self.system_namespace, CONFIG_MAP)
        self._first_run_at, audited = 0 if found else int(self.now()), {}
        for name, text in (found or {}).get("data", {}).items():
            with contextlib.suppress(ValidationError):
                audited[name] = Audited.model_validate_json(text)
        return audited

    async def _save(self) -> None:
        if not self._unsaved:
            return
        place, patch = (self.system_namespace, CONFIG_MAP), {"data": self._unsaved}
        try:
            await self.hub.patch(CONFIG_MAPS, *place, patch)
        except NotFound:
            with contextlib.suppress(Conflict):
                await self.hub.create(CONFIG_MAPS, {"metadata": {"namespace": place[0], "name": CONFIG_MAP}})
            await self.hub.patch(CONFIG_MAPS, *place, patch)
        self._unsaved = {}


def _audited_key(key: ApiKey) -> Audited:
    return Audited(kind=KEY, name=key.name, namespace=key.namespace, owner=key.owner)


def _key_entries(name: str, key: ApiKey, now: float) -> Iterator[Entry]:
    """Only `sandfleet keys` and `sandfleet owners` note the times."""
    about, made_at = _audited_key(key).about, parse_time(key.created_at)
    if made_at:
        yield Entry(f"{name}-1", Act.KEY_CREATED, ADMINISTRATOR, made_at, "created it", about)
    else:  # By hand, or with an earlier release.
        yield Entry(f"{name}-1", Act.KEY_CREATED, UNKNOWN, now, "created it at some time before this", about)
    if revoked_at := parse_time(key.revoked_at):
        yield Entry(f"{name}-end", Act.KEY_REVOKED, ADMINISTRATOR, revoked_at, "revoked it", about)


def _noted_entry(name: str, note: KeyNote) -> Entry:
    act, message = (Act.KEY_REVOKED, "revoked it") if note.is_revoked else (Act.KEY_CREATED, "created it")
    return Entry(name, act, ADMINISTRATOR, note.at, message, {"owner": note.owner, "object": note.object})


def _deletion(name: str, known: Audited, now: float) -> Entry:
    act = {KEY: Act.KEY_REVOKED, SECRET_SET: Act.SECRET_DELETED}.get(known.kind, Act.POLICY_DELETED)
    return Entry(f"{name}-end", act, KUBECTL, now, "deleted it", known.about)
