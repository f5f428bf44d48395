"""The administrator's ranges in each cluster, as its firewalls enforce them."""

import asyncio
from collections.abc import Callable, Iterable
from ipaddress import ip_network
from typing import NoReturn

import structlog

from sandfleet.egress.wire import Boundary
from sandfleet.kube import Denied, Kube, KubeError, NotServed
from sandfleet.kube.resource import SERVICE_CIDRS, SERVICES
from sandfleet.pod_keeper.ipv6_internet import GLOBAL, TUNNELS, ipv6_internet
from sandfleet.pod_keeper.network import api_server_addresses
from sandfleet.pod_keeper.resolvers import API_SERVICE
from sandfleet.pod_keeper.settings import Network, NetworkSettings, parse_ranges
from sandfleet.runtime.signals import KeyedLocks

REFRESH_SECONDS = 10
# Of a Service range that cannot be read. GKE's, which is public, has this length.
ASSUMED_PREFIX = 20

log = structlog.get_logger()


def boundary_of(
    settings: NetworkSettings, api_servers: Iterable[str], api_service: Iterable[str], services: Iterable[str]
) -> Boundary:
    """As the NetworkPolicy has it, except that a firewall sees a Service's address, and not its Pods'."""
    own = [ip_network(each) for each in api_servers]
    front = [ip_network(each) for each in api_service]
    allowed = parse_ranges(settings.allowed_ranges)
    blocked = [*parse_ranges(settings.blocked_ranges), *own, *front]
    ranges = [ip_network(each) for each in services] or [
        each.supernet(new_prefix=ASSUMED_PREFIX) for each in front if each.version == 4
    ]
    blocked += _without([each for each in ranges if each.is_global], allowed)
    # NAT64 needs no range, since the firewall judges those addresses by the IPv4 one inside.
    if any(each == GLOBAL for each, _ in ipv6_internet(own, blocked)):
        blocked += _without(list(TUNNELS), allowed)
        allowed.append(GLOBAL)
    return {"blocked": sorted({*map(str, blocked)}), "allowed": sorted({*map(str, allowed)})}


def _without(ranges: list[Network], holes: list[Network]) -> list[Network]:
    for hole in holes:
        ranges = [rest for each in ranges for rest in _minus(each, hole)]
    return ranges


def _minus(network: Network, hole: Network) -> list[Network]:
    if network.network_address not in hole and hole.network_address not in network:
        return [network]
    if hole.prefixlen <= network.prefixlen:
        return []
    return [rest for half in network.subnets() for rest in _minus(half, hole)]


class Boundaries:
    def __init__(self, settings: NetworkSettings, kube: Callable[[str], Kube]) -> None:
        self._settings = settings
        self._kube = kube
        self._known: dict[str, Boundary] = {}
        self._locks: KeyedLocks[str] = KeyedLocks()

    async def of(self, cluster: str) -> Boundary:
        """Raises `KubeError` only until it has been read once."""
        if cluster not in self._known:
            async with self._locks[cluster]:
                if cluster not in self._known:
                    self._known[cluster] = await self._read(cluster)
        return self._known[cluster]

    async def follow(self, in_use: Callable[[str], bool], on_change: Callable[[str], None]) -> NoReturn:
        try:
            while True:
                await asyncio.sleep(REFRESH_SECONDS)
                self._known = {cluster: known for cluster, known in self._known.items() if in_use(cluster)}
                await asyncio.gather(*(self._refresh(cluster, on_change) for cluster in self._known))
        finally:
            self._known = {}

    async def _refresh(self, cluster: str, on_change: Callable[[str], None]) -> None:
        try:
            now = await self._read(cluster)
        except KubeError as error:
            log.info("cannot read the API server's addresses", cluster=cluster, why=str(error))
            return
        if now != self._known.get(cluster):
            self._known[cluster] = now
            on_change(cluster)

    async def _read(self, cluster: str) -> Boundary:
        kube = self._kube(cluster)
        service = await kube.get(SERVICES, "default", API_SERVICE) or {}
        try:
            ranges = await kube.get(SERVICE_CIDRS, "", API_SERVICE) or {}
        except (NotServed, Denied):  # Before Kubernetes 1.33, or in a member that has not granted it yet.
            ranges = {}
        return boundary_of(
            self._settings,
            await api_server_addresses(kube),
            service.get("spec", {}).get("clusterIPs", ()),
            ranges.get("spec", {}).get("cidrs", ()),
        )
