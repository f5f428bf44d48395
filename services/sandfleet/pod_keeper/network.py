"""The NetworkPolicy that each namespace with sandboxes gets, in whichever cluster."""

import asyncio
import contextlib
import ipaddress
import time
from collections.abc import Iterable
from typing import NoReturn

from sandfleet.egress.ranges import NOT_THE_INTERNET
from sandfleet.kube import HUB, Conflict, Forbidden, Json, Kube, Unavailable
from sandfleet.kube.resource import ENDPOINT_SLICES, NETWORK_POLICIES
from sandfleet.pod_keeper import resolvers
from sandfleet.pod_keeper.callers import CALLERS, Callers
from sandfleet.pod_keeper.ipv6_internet import ipv6_internet
from sandfleet.pod_keeper.settings import Network, NetworkSettings, parse_ranges
from sandfleet.resources import names
from sandfleet.resources.fleet.connector import POD_LABELS
from sandfleet.resources.fleet.members import Member
from sandfleet.runtime.clusters.members import MemberClusters
from sandfleet.runtime.signals import Signal

NAME = "sandfleet-sandboxes"
CHECK_SECONDS = 5
# A policy sees the Pod's port, not the Service's, and these Pods listen on 5353.
OPENSHIFT_RESOLVER = {"podSelector": {"matchLabels": {"dns.operator.openshift.io/daemonset-dns": "default"}}}


def policy_spec(
    settings: NetworkSettings,
    cluster: str,
    api_servers: Iterable[str],
    *,
    hub_ranges: Iterable[Network] = (),
    has_connector: bool = False,
    resolver: Iterable[resolvers.Address] = (),
) -> Json:
    own = [ipaddress.ip_network(each) for each in api_servers]
    blocked = [*parse_ranges(settings.blocked_ranges), *own]
    closed = [*map(ipaddress.ip_network, NOT_THE_INTERNET), *blocked]
    internet = [
        _block(*each) for each in [(ipaddress.ip_network("0.0.0.0/0"), closed), *ipv6_internet(own, closed)]
    ]
    dns_ranges = dict.fromkeys([*parse_ranges(settings.dns_ranges), *map(ipaddress.ip_network, resolver)])
    name_servers = [_namespace("kube-system"), *map(_block, dns_ranges)]
    egress = [
        {"to": name_servers, "ports": _dns_ports(53)},
        {"to": [_namespace("openshift-dns") | OPENSHIFT_RESOLVER], "ports": _dns_ports(5353)},
        {"to": [*internet, *(_block(each, blocked) for each in parse_ranges(settings.allowed_ranges))]},
    ]
    if cluster == HUB:
        ours = {"key": names.COMPONENT_LABEL, "operator": "In", "values": list(CALLERS)}
        callers = [_namespace(settings.system_namespace) | {"podSelector": {"matchExpressions": [ours]}}]
        callers += map(_block, parse_ranges(settings.gateway_ranges))
    elif has_connector:  # Here, the hub's ranges may be anybody's.
        callers = [_namespace(names.SYSTEM_NAMESPACE) | {"podSelector": {"matchLabels": POD_LABELS}}]
    else:
        callers = [_block(each) for each in hub_ranges]
    spec = {
        "podSelector": {"matchExpressions": [{"key": names.SANDBOX_ID_LABEL, "operator": "Exists"}]},
        "policyTypes": ["Ingress", "Egress"],
        "egress": egress,
    }
    # A rule with no peers would admit everyone.
    return spec | {"ingress": [{"from": callers}]} if callers else spec


def _dns_ports(port: int) -> list[Json]:
    return [{"port": port, "protocol": each} for each in ("UDP", "TCP")]


def _namespace(name: str) -> Json:
    return {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}


def _block(network: Network, without: Iterable[Network] = ()) -> Json:
    """Kubernetes takes only exceptions that lie strictly inside the range."""
    inside = {
        str(each)
        for each in without
        if each.prefixlen > network.prefixlen and each.network_address in network
    }
    return {"ipBlock": {"cidr": str(network), **({"except": sorted(inside)} if inside else {})}}


async def api_server_addresses(kube: Kube) -> list[str]:
    found = await kube.get(ENDPOINT_SLICES, "default", resolvers.API_SERVICE) or {}
    return [address for each in found.get("endpoints") or () for address in each["addresses"]]


class NetworkPolicies:
    def __init__(self, settings: NetworkSettings, hub: Kube, members: MemberClusters) -> None:
        self._settings = settings
        self._members = members
        self._callers = Callers(hub, settings.system_namespace)
        self._checks: dict[tuple[str, str], tuple[float, asyncio.Task[None]]] = {}
        self.callers_changed: Signal[[]] = Signal()
        """Members' policies may have to admit others."""

    async def ensure(self, kube: Kube, cluster: str, namespace: str, *, afresh: bool = False) -> None:
        """Raises `KubeError`. The sandboxes of a namespace share one check, and its outcome for a while."""
        if not self._settings.network_policy:
            return
        now = time.monotonic()
        if afresh or self._checks.get((cluster, namespace), (0, None))[0] < now:
            self._checks = {place: check for place, check in self._checks.items() if check[0] >= now}
            task = asyncio.create_task(self._check(kube, cluster, namespace))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())  # All may have left.
            self._checks[cluster, namespace] = (now + CHECK_SECONDS, task)
        await asyncio.shield(self._checks[cluster, namespace][1])

    async def follow_callers(self) -> NoReturn:
        await self._callers.follow(self._note_other_callers)

    def on_member_change(self, old: Member | None, new: Member | None) -> None:
        if old and new and old.has_connector != new.has_connector:
            self._note_other_callers()

    def _note_other_callers(self) -> None:
        self._checks.clear()
        self.callers_changed.emit()

    def _has_connector(self, cluster: str) -> bool:
        if cluster != HUB and not self._members.get(cluster):
            raise Unavailable(f"cluster {cluster} is no longer a member")
        return not self._members.is_direct(cluster)

    async def _hub_ranges(self) -> list[Network]:
        given = parse_ranges(self._settings.hub_ranges or self._settings.gateway_ranges)
        return given or [ipaddress.ip_network(each) for each in await self._callers.addresses()]

    async def _check(self, kube: Kube, cluster: str, namespace: str) -> None:
        present = await kube.get(NETWORK_POLICIES, namespace, NAME)
        if present and present["metadata"].get("labels", {}).get(names.MANAGED_BY_LABEL) != names.MANAGER:
            return  # Somebody's own policy stands in for ours.
        api_servers = await api_server_addresses(kube)
        own = resolvers.in_own_pod(self._settings.resolv_conf) if cluster == HUB else []
        resolver = own or await resolvers.in_cluster(kube)
        has_connector = self._has_connector(cluster)
        hub_ranges = [] if cluster == HUB or has_connector else await self._hub_ranges()
        spec = policy_spec(
            self._settings,
            cluster,
            api_servers,
            hub_ranges=hub_ranges,
            has_connector=has_connector,
            resolver=resolver,
        )
        is_reachable = (
            bool(self._settings.gateway_ranges) or await self._callers.exist()
            if cluster == HUB
            else has_connector or bool(hub_ranges)
        )
        # A first policy that admits nobody would cut off the sandboxes that already run.
        if present is None and is_reachable:
            meta = {"namespace": namespace, "name": NAME, "labels": {names.MANAGED_BY_LABEL: names.MANAGER}}
            with contextlib.suppress(Conflict):
                await kube.create(NETWORK_POLICIES, {"metadata": meta, "spec": spec})
        elif present and present["spec"] != spec:
            version = int(present["metadata"]["resourceVersion"])
            await kube.set_fields(NETWORK_POLICIES, namespace, NAME, version, {"spec": spec})
        if not is_reachable:
            raise Forbidden(
                f"nothing could reach it, since {self._settings.system_namespace} has no Pod of the gateway "
                "or the claimer; give the pod keeper their addresses with --gateway-ranges"
            )
