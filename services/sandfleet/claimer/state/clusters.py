"""The clusters in which a claim may be served, and the order in which it prefers them."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from prometheus_client import Gauge

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.kube import HUB
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.labels import Selector
from sandfleet.messages.requests import ClaimRequest
from sandfleet.resources.fleet.members import Member
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.clusters.connections import Clusters
from sandfleet.runtime.clusters.link_watch import NO_LINK, LinkWatch
from sandfleet.runtime.clusters.members import MemberClusters
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.telemetry.event_stream import Events

CONNECT_SECONDS = 2
REMEMBERED_CHOICES = 256
# The reason with which its sandboxes end.
CLUSTER_REMOVED = "cluster_removed"

USABLE = Gauge("sandfleet_cluster_takes_claims", "1 if this claimer serves new claims there.", ["cluster"])


@dataclass(eq=False)
class ClusterSelection:
    """Knows which clusters answer, which take new claims, and which a claim prefers."""

    connections: Clusters
    members: MemberClusters
    links: LinkWatch
    loaded: Callable[[str], bool]
    wait_until: Callable[[Callable[[], bool]], Awaitable[None]]
    events: Events
    sandboxes: Cache[CachedSandbox]

    def __post_init__(self) -> None:
        self._has_waited = False
        self._chosen: dict[tuple[object, ...], set[str]] = {}
        """The latest answers of `asked_for`, while the members are `_chosen_among`."""
        self._chosen_among: object = None
        self._told: dict[str, str | None] = {}
        self._collisions: dict[str, set[str]] = {}
        """The directly dialled clusters that have a sandbox at an address, where that is more than one."""
        self.changed: Signal[[]] = Signal()
        """The clusters in which a claim may be served may have changed."""
        self._by_address = self.sandboxes.index(_address_of)

    def problem(self, cluster: str) -> str | None:
        """Why no new claim goes there."""
        found = None if cluster == HUB else self._trouble(cluster)
        return found and f"{found[0]}: {found[1]}"

    def is_unreachable(self, cluster: str) -> bool:
        """Its API server or its sandboxes."""
        return not self.connections.is_reachable(cluster) or self.lacks_link(cluster)

    def lacks_link(self, cluster: str) -> bool:
        """Not just after a start, when the first reports of links are still to come."""
        return self.links.is_settled and not (self.members.is_direct(cluster) or self.links.working(cluster))

    def connected(self) -> list[str]:
        return list(self.connections)

    def reachable(self) -> list[str]:
        """Those whose API servers answer."""
        return list(filter(self.connections.is_reachable, self.connections))

    def served(self) -> list[str]:
        """Those in which owners can use their sandboxes. Elsewhere, none expires or counts as idle."""
        return [cluster for cluster in self.connections if not self.is_unreachable(cluster)]

    def silent(self) -> list[str]:
        return [each.name for each in self._hosting() if not self.connections.is_reachable(each.name)]

    def has_left(self, cluster: str) -> bool:
        """As opposed to a member that cannot be reached."""
        return self.members.has_left(cluster)

    def doubt(self, cluster: str, why: str) -> None:
        self.connections.mark_unreachable(cluster, why)

    def unknown(self) -> list[str]:
        """Members whose sandboxes this claimer may not know of."""
        return [member.name for member in self._hosting() if not self.loaded(member.name)]

    def rank(self, cluster: str) -> tuple[bool, int, str]:
        member = self.members.get(cluster)
        return cluster != HUB, -member.priority if member else 0, cluster

    def asked_for(self, request: ClaimRequest) -> set[str] | None:
        """None if the claim leaves the choice to us."""
        if request.clusters is None and not request.cluster_selector:
            return None
        if self._chosen_among is not self.members.all() or len(self._chosen) >= REMEMBERED_CHOICES:
            self._chosen, self._chosen_among = {}, self.members.all()
        asked = request.cluster_selector, *(request.clusters or ())
        if asked not in self._chosen:
            self._chosen[asked] = self._choose(request)
        return self._chosen[asked]

    def _choose(self, request: ClaimRequest) -> set[str]:
        labels: dict[str, dict[str, str]] = {HUB: {}} | {each.name: each.labels for each in self._hosting()}
        known = f"sandboxes run in {', '.join(labels)}"
        if wrong := sorted(set(request.clusters or ()) - labels.keys()):
            raise SandfleetError(Code.INVALID, f"clusters: there is no {wrong[0]}; {known}")
        selector = Selector.parse(request.cluster_selector or "")
        if not (chosen := {name for name in request.clusters or labels if selector.matches(labels[name])}):
            raise SandfleetError(Code.INVALID, f"clusterSelector: no cluster matches; {known}")
        return chosen

    async def wait_until_connected(self) -> None:
        """For a moment only, so that a silent member holds nothing up. That moment begins once the watcher
        answers, since it alone says which members there are."""

        def has_heard_from_all() -> bool:
            return self.members.cache.loaded(HUB) and all(
                self.connections.why_unreachable(name) is not None for name in self.unknown()
            )

        await self.wait_until(lambda: self.loaded(HUB))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CONNECT_SECONDS):
                await self.wait_until(has_heard_from_all)
        self._has_waited = True

    async def wait_after_start(self) -> None:
        """Or the first answers would leave out what is in members."""
        if not self._has_waited:
            await self.wait_until_connected()

    def on_sandbox_change(self, old: CachedSandbox | None, new: CachedSandbox | None) -> None:
        """Where the hub dials an address alone, two clusters must never have the same one."""
        before, after = _address_of(old) if old else None, _address_of(new) if new else None
        for address in filter(None, (before, after)) if before != after else ():
            self._look_for_collision(address)

    def _look_for_collision(self, address: str) -> None:
        was = self._collisions.pop(address, set())
        clusters = {sandbox.key.cluster for sandbox in self._by_address[address]}
        if len(clusters) > 1 and len(direct := set(filter(self.members.is_direct, clusters))) > 1:
            self._collisions[address] = direct
        for cluster in was | self._collisions.get(address, set()):
            self.review(cluster)

    def _hosting(self) -> list[Member]:
        return [member for member in self.members.all() if member.has_sandboxes]

    def _trouble(self, cluster: str) -> tuple[str, str] | None:
        member = self.members.get(cluster)
        if member and self.lacks_link(cluster):  # First, since its API server may be behind the link too.
            return "NoLink", NO_LINK
        if why := self.connections.why_unreachable(cluster) or self.members.problems.get(cluster):
            return "Unreachable", why
        if not member or not member.takes_pools:
            return "Draining", "the cluster hosts no new sandboxes"
        if member.is_cordoned:
            return "Cordoned", "the cluster takes no new claims"
        for address, clusters in self._collisions.items():
            if cluster in clusters and (preferred := min(clusters, key=self.rank)) != cluster:
                return "AddressOverlap", f"{preferred} has a sandbox at {address} too"
        return None

    def on_member_change(self, old: Member | None, new: Member | None) -> None:
        before, after = (
            each and (each.labels, each.annotations, each.is_leaving, each.finalizers) for each in (old, new)
        )
        if old and new and old.has_connector != new.has_connector:
            there = (each for each in self.sandboxes.values() if each.key.cluster == new.name)
            for address in set(filter(None, map(_address_of, there))):
                self._look_for_collision(address)
        if (changed := new or old) and before != after:
            self.review(changed.name)
            self.changed.emit()

    def review_all(self) -> None:
        for member in self._hosting():
            self.review(member.name)

    def review(self, cluster: str) -> None:
        """Updates the gauge, and announces it if claims now avoid the cluster or use it again."""
        member = self.members.get(cluster)
        if not member or not member.has_sandboxes:
            self._told.pop(cluster, None)
            USABLE.remove_by_labels({"cluster": cluster})
            return
        reason, message = self._trouble(cluster) or (None, "takes claims again")
        USABLE.labels(cluster).set(reason is None)
        if reason != self._told.get(cluster):
            self._told[cluster] = reason
            type_ = "cluster_avoided" if reason else "cluster_usable"
            self.events.emit(type_, message, cluster=cluster, reason=reason)
            self.changed.emit()


def _address_of(sandbox: CachedSandbox) -> str | None:
    return sandbox.ip if sandbox.phase == "Running" and not sandbox.deleting else None
