"""The claimer's view of pools."""

import asyncio
import contextlib
import difflib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from sandfleet.claimer.model.policy import matches_any
from sandfleet.claimer.scheduling.stock import Stock
from sandfleet.claimer.state.clusters import ClusterSelection
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.kube import HUB, Key, Kube
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import PoolInfo, State
from sandfleet.resources import conditions, names
from sandfleet.resources.sandboxes.features import features_of
from sandfleet.resources.sandboxes.last_good import (
    INVALID_MEMBERS,
    INVALID_SPEC,
    ROLLOUT_STUCK,
    TEMPLATE_NOT_FOUND,
    last_good,
)
from sandfleet.resources.sandboxes.network_holds import NETWORK_REFUSALS
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.resources.sandboxes.sandbox import Sandbox
from sandfleet.resources.sandboxes.templates import InvalidSpec, Template, fetch_template, images_of
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.signals import Signal

LOOKUPS_AT_ONCE = 4
MAX_ALLOWED_CHARS = 500
MAX_PROBLEM_CHARS = 2000


@dataclass(eq=False)
class Pools:
    """Finds pools and their copies in member clusters, and says which of them a claim can use."""

    kube: Callable[[str], Kube]
    can_write: Callable[[str], bool]
    hub_namespaces: Sequence[str]
    cache: Cache[Pool]
    index: SandboxIndex
    clusters: ClusterSelection
    owns: Callable[[str], bool]
    """Whether a namespace is this shard's."""

    def __post_init__(self) -> None:
        self._lookups = asyncio.Semaphore(LOOKUPS_AT_ONCE)
        self._by_id = self.cache.index(lambda pool: pool.id)
        self._by_home = self.cache.index(lambda pool: pool.home)
        self._invalid = self.cache.index(lambda pool: pool.home if _why_invalid(pool) else None)
        self._ranked: dict[Key, tuple[object, list[Key]]] = {}
        """The keys of each pool's copies in the order of preference, and the members that this went by."""
        self._named_in = self.cache.index(lambda pool: None if pool.is_built else pool.key[:2])
        self._starting = self.index.cache.index(_pool_if_starting)
        self.gone: Signal[[Pool]] = Signal()
        self.places_changed: Signal[[Key]] = Signal()
        """With a pool that has come to a cluster, or left one."""

    async def find(self, key: Key, owner: str) -> Pool:
        """Another owner's pool gets the very answer that an unknown one does."""
        pool = self.cache.get(key)
        served = self.hub_namespaces
        if served and key.cluster == HUB and key.namespace not in served:
            raise SandfleetError(Code.UNKNOWN_POOL, f"namespace {key.namespace} is not a watched namespace")
        if pool is None and not self.owns(key.namespace):  # As when a snapshot's name has just moved there.
            raise SandfleetError(Code.UNAVAILABLE, f"namespace {key.namespace} belongs to another shard")
        if pool is None:
            async with self._lookups:  # It may have been applied a moment ago.
                pool = await self.cache.get_live(key)
        if pool is None or not pool.is_open_to(owner):
            hint = self.hint(key, owner)
            raise SandfleetError(Code.UNKNOWN_POOL, f"namespace {key.namespace} has no pool {key.name}{hint}")
        if pool.deleting:
            raise SandfleetError(Code.UNKNOWN_POOL, f"pool {key.name} is being deleted")
        return pool

    def visible(self, key: Key, owner: str) -> Pool | None:
        pool = self.cache.get(key)
        return pool if pool and pool.is_open_to(owner) else None

    def hint(self, key: Key, owner: str) -> str:
        """For the end of a message about an unknown name."""
        siblings = [each.key.name for each in self._named_in[key[:2]] if each.is_open_to(owner)]
        return "".join(
            f"; did you mean {near}?" for near in difflib.get_close_matches(key.name, siblings, n=1)
        )

    async def template(self, pool: Pool) -> Template:
        """What a sandbox of the pool is made from now."""
        if _is_stuck(pool) and (good := last_good(pool.status)):
            return good
        (cluster, namespace, name), spec = pool.key, pool.spec
        kube = self.kube(cluster)
        if not spec.keys() & {"template", "templateRef"}:  # Too large for NATS, so cached without it.
            spec = (await kube.get(names.SANDBOX_SETS, namespace, name) or {}).get("spec", spec)
        template = await fetch_template(kube, namespace, spec)
        template.check_for_pool(pool.status)
        return template

    def check_sandboxes_valid(self, pool: Pool) -> None:
        """The field that a pool's warm sandboxes lack may be the one that confines them."""
        if invalid := self._invalid.first(pool.key):
            raise SandfleetError(Code.INVALID, f"pool {pool.key.name} is not usable: {_why_invalid(invalid)}")

    async def check_image(self, pool: Pool, image: str) -> None:
        patterns = pool.spec.get("allowedImages", [])
        if matches_any(image, patterns):
            return
        own: tuple[str, ...] = ()
        with contextlib.suppress(InvalidSpec):
            async with self._lookups:
                own = images_of((await self.template(pool)).pod)[:1]
        if image not in own:
            allowed = ", ".join([*own, *patterns])[:MAX_ALLOWED_CHARS] or "none"
            allowed += " (a * does not match a /)" if "/" in image and "*" in allowed else ""
            raise SandfleetError(
                Code.FORBIDDEN,
                f"image {image} is not among the allowedImages of pool {pool.key.name}, which has: {allowed}",
            )

    async def features(self, pool: Pool) -> tuple[str, ...]:
        if pool.spec.keys() >= {"agent", "firewall"} or "templateRef" not in pool.spec:
            return features_of(pool.spec)
        try:
            async with self._lookups:
                return features_of((await self.template(pool)).fields)
        except InvalidSpec as error:
            raise SandfleetError(Code.INVALID, f"pool {pool.key.name} is not usable: {error}") from error

    def is_current(self, pool: Pool) -> bool:
        now = self.cache.get(pool.key)
        return now is not None and now.uid == pool.uid and not now.deleting

    def usable(self, home: Key, clusters: set[str] | None) -> Iterator[Pool]:
        """The pool itself and its copies, in the order of preference. Each is judged when it is reached."""
        for key in self._in_order(home):
            pool = self.cache.get(key) if clusters is None or key.cluster in clusters else None
            if pool and not self.why_avoided(pool):
                yield pool

    def _in_order(self, home: Key) -> list[Key]:
        members = self.clusters.members.all()
        ranked_by, keys = self._ranked.get(home, (None, []))
        if ranked_by is not members:
            keys = sorted(
                (pool.key for pool in self._by_home[home]), key=lambda key: self.clusters.rank(key.cluster)
            )
            if len(keys) > 1:
                self._ranked[home] = members, keys
        return keys

    def first_writable(self, home: Key, clusters: set[str] | None) -> Pool | None:
        """Where to create a sandbox. A stale cache may hide stock, so nothing is created on its word."""
        return next((p for p in self.usable(home, clusters) if self.can_write(p.key.cluster)), None)

    def why_avoided(self, pool: Pool) -> str | None:
        if pool.withdrawn or pool.deleting:
            return "Withdrawn: it goes when its claimed sandboxes have ended"
        home = self.cache.get(pool.home) if pool.home and pool.home != pool.key else None
        if home and "firewall" in home.spec and home.spec["firewall"] != pool.spec.get("firewall"):
            return "Outdated: it lacks the hub's spec.firewall. If that lasts, install the new CRDs there"
        return self.clusters.problem(pool.key.cluster) or _network_refusal(pool)

    def check_confined(self, home: Key, clusters: set[str] | None) -> None:
        """Fails if every cluster holds the pool's sandboxes back until an administrator acts."""
        everywhere = self._everywhere(home, clusters)
        if everywhere and all(map(_network_refusal, everywhere)):
            message = f"pool {home.name} hands out no sandbox: {self.problem(home, clusters)}"
            raise SandfleetError(Code.SETUP_FAILED, message)

    def problem(self, home: Key, clusters: set[str] | None = None) -> str | None:
        problems = {pool.key.cluster: self._problem_in(pool) for pool in self._everywhere(home, clusters)}
        problems |= dict.fromkeys((clusters or set()) - problems.keys(), "it is not reflected there")
        if problems.keys() <= {HUB}:
            return problems.get(HUB)
        return (
            "; ".join(f"{name}: {why}" for name, why in sorted(problems.items()) if why)[:MAX_PROBLEM_CHARS]
            or None
        )

    def _everywhere(self, home: Key, clusters: set[str] | None) -> list[Pool]:
        return [pool for pool in self._by_home[home] if clusters is None or pool.key.cluster in clusters]

    def _problem_in(self, pool: Pool) -> str | None:
        ready = conditions.find(pool.status, "Ready")
        return self.why_avoided(pool) or (
            f"{ready['reason']}: {ready['message']}" if ready.get("message") else None
        )

    def is_listed(self, pool: Pool, owner: str, stock: Stock) -> bool:
        """A built template's pool is left out while it is idle."""
        if not pool.is_built or not pool.is_open_to(owner):
            return pool.is_open_to(owner)
        is_wanted = pool.replicas or pool.status.get("replicas") or stock.waiting(pool.id)
        return bool(is_wanted or self.index.by_pool.count(pool.key))

    def describe(self, pool: Pool, stock: Stock) -> PoolInfo:
        return PoolInfo(
            cluster=pool.key.cluster,
            namespace=pool.home_namespace,
            name=pool.key.name,
            owner=pool.owner,
            desired=pool.replicas,
            available=stock.available(pool.id),
            updated=pool.status.get("updatedAvailableReplicas", 0),
            revision=pool.status.get("updateRevision") or None,
            last_good_revision=pool.status.get("currentRevision"),
            starting=self._starting.count(pool.id),
            claimed=self.index.by_pool.count(pool.key),
            waiting=stock.waiting(pool.id),
            problem=self._problem_in(pool),
        )

    def current_revision(self, pool_id: str) -> str:
        pool = self._by_id.first(pool_id)
        if pool is None:
            return ""
        good = pool.status.get("currentRevision") if _is_stuck(pool) else None
        return str(good or pool.status.get("updateRevision", ""))

    def on_pool_change(self, old: Pool | None, new: Pool | None) -> None:
        if not (old and new and old.home == new.home):
            for home in [each.home for each in (old, new) if each and each.home]:
                self._ranked.pop(home, None)
        if old and not self.is_current(old):
            self.gone.emit(old)
        before, after = (
            pool and (pool.uid, pool.withdrawn, pool.deleting, _network_refusal(pool)) for pool in (old, new)
        )
        if (changed := new or old) and changed.home and before != after:
            self.places_changed.emit(changed.home)


def _why_invalid(pool: Pool) -> str | None:
    ready = conditions.find(pool.status, "Ready")
    message: str = ready.get("message", "")
    is_invalid = ready.get("reason") == INVALID_MEMBERS or message.startswith("spec.firewall")
    return (message or INVALID_MEMBERS) if is_invalid else None


def _network_refusal(pool: Pool) -> str | None:
    ready = conditions.find(pool.status, "Ready")
    is_current = pool.status.get("observedGeneration") == pool.generation
    if ready.get("reason") in NETWORK_REFUSALS and is_current and not pool.status.get("availableReplicas"):
        return f"{ready['reason']}: {ready['message']}"
    return None


def _is_stuck(pool: Pool) -> bool:
    reason = conditions.find(pool.status, "Ready").get("reason")
    return reason in (ROLLOUT_STUCK, INVALID_SPEC, TEMPLATE_NOT_FOUND)


def _pool_if_starting(sandbox: Sandbox) -> str | None:
    # Judged as at its creation, because an index's value must not change with the clock.
    is_starting = sandbox.warm_pool_id and sandbox.state(sandbox.created_at) is State.STARTING
    return sandbox.warm_pool_id if is_starting else None
