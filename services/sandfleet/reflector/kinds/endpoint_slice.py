import ipaddress
from collections.abc import Iterable

from sandfleet.kube import HUB, Json, Key
from sandfleet.kube.resource import ENDPOINT_SLICES, NODES, SERVICES
from sandfleet.reflector.copying.errors import Refused
from sandfleet.reflector.fields import annotations_of, copied
from sandfleet.reflector.job import Job
from sandfleet.reflector.kinds.base import Kind, Trigger
from sandfleet.reflector.kinds.service import API_SERVICE
from sandfleet.reflector.model.items import Collection, Item
from sandfleet.reflector.model.kind_spec import KindSpec
from sandfleet.reflector.policy import ALLOW_ANNOTATION, SKIP_ANNOTATION, Policy, is_set
from sandfleet.reflector.settings import CommonSettings
from sandfleet.reflector.state.notices import NOT_ROUTED, WHY_NOT_ROUTED
from sandfleet.reflector.state.reflector_state import ReflectorState
from sandfleet.resources.fleet.offloading import NODE_PREFIX, node_name

SERVICE_LABEL = "kubernetes.io/service-name"
MANAGED_BY = {"endpointslice.kubernetes.io/managed-by": "endpointslice.reflection.liqo.io"}
_HUB_SERVICES = Collection(SERVICES, in_hub=True)
_MEMBER_SERVICES = Collection(SERVICES, in_hub=False)
_HUB_NODES = Collection(NODES, in_hub=True)


class EndpointSlices(Kind):
    """Tells a member of the endpoints that are elsewhere. It makes the slices of its own pods itself."""

    name = "endpointslice"
    resource = ENDPOINT_SLICES
    source_kind = "EndpointSlice"
    policy = None

    def also_reads(self, settings: CommonSettings, enabled: Iterable[KindSpec]) -> Iterable[Collection]:
        return _HUB_SERVICES, _MEMBER_SERVICES, _HUB_NODES

    def triggers(self, state: ReflectorState) -> Iterable[tuple[Collection, Trigger]]:
        def on_service(old: Item | None, new: Item | None) -> Iterable[Key]:
            changed = new or old
            assert changed
            cluster, namespace, _ = changed.key
            link = state.links.into(cluster, namespace)
            return (
                state.keys_in(self, link.namespace if link else namespace) if link or cluster == HUB else ()
            )

        def on_node(old: Item | None, new: Item | None) -> Iterable[Key]:
            return () if old and new else state.keys_of_sources(self, state.caches[self.sources].values())

        return (_HUB_SERVICES, on_service), (_MEMBER_SERVICES, on_service), (_HUB_NODES, on_node)

    async def reflect(self, job: Job) -> float | None:
        if source := await self.source_or_clean_up(job):
            service = source["metadata"].get("labels", {}).get(SERVICE_LABEL, "")
            await self.put_unless(await self._exclusion(source, service, job), source, job)
        return None

    async def _exclusion(self, source: Json, service: str, job: Job) -> str | None:
        if (job.namespace, service) == API_SERVICE:
            return "leads to the hub's own API server"
        there = job.state.caches[_MEMBER_SERVICES].get(job.copy_key._replace(name=service))
        if there and not there.origin:
            return f"would add endpoints to the member's own Service {service}"
        own = annotations_of(source)
        if is_set(own, SKIP_ANNOTATION) and is_set(own, ALLOW_ANNOTATION):
            raise Refused(f"it is annotated both {SKIP_ANNOTATION} and {ALLOW_ANNOTATION}")
        if is_set(own, SKIP_ANNOTATION) or is_set(own, ALLOW_ANNOTATION):
            return Policy.DENY_LIST.exclusion(own)
        settings, services = job.state.settings, job.state.caches[_HUB_SERVICES]
        policy = settings.policy_of(self.name) or settings.policy_of("service")
        assert policy
        key = job.source_key._replace(name=service)
        here = services.get(key)
        # A copy is never deleted just because the cache lacks the Service.
        whole = (
            await job.read(services, here)
            if here
            else service and job.copy and await services.get_live_json(key)
        )
        why = policy.exclusion(annotations_of(whole) if isinstance(whole, dict) else {})
        return why and (f"belongs to a Service that {why}" if here else why)

    def metadata(self, source: Json, job: Job) -> Json:
        fields = super().metadata(source, job)
        fields["metadata/labels"] |= MANAGED_BY
        return fields

    def translate(self, source: Json, copy: Json | None, job: Job) -> Json:
        def is_elsewhere(node: str | None) -> bool:
            is_known = node is None or job.state.caches[_HUB_NODES].get(Key(HUB, "", node))
            return bool(is_known) and node != node_name(job.member)

        endpoints = [each for each in source.get("endpoints") or () if is_elsewhere(each.get("nodeName"))]
        reachable = [each for each in endpoints if _can_reach(each, job)]
        if len(reachable) < len(endpoints) and not job.link.is_routed:
            job.report.warn_once(f"endpoints in other clusters are left out: {WHY_NOT_ROUTED}", NOT_ROUTED)
        return copied(source, "addressType", "ports") | {"endpoints": list(map(_endpoint, reachable))}


def _can_reach(endpoint: Json, job: Job) -> bool:
    """Without a routed network, an address of another cluster's may well be that of a Pod in this one."""
    node, links = endpoint.get("nodeName") or "", job.state.links
    if not job.link.is_routed:
        return not (node or endpoint.get("targetRef")) and all(map(_is_public, endpoint["addresses"]))
    host = node.removeprefix(NODE_PREFIX)
    is_in_member = host != node and links.virtual_node(host) is not None
    return not is_in_member or links.is_routed(host)


def _is_public(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_global
    except ValueError:  # A domain.
        return True


def _endpoint(source: Json) -> Json:
    endpoint: Json = {
        field: source[field] for field in ("addresses", "hostname", "zone", "hints") if field in source
    }
    ready = source.get("conditions", {}).get("ready")
    endpoint |= {"conditions": {} if ready is None else {"ready": ready}, "nodeName": HUB}
    if target := source.get("targetRef"):
        endpoint["targetRef"] = target | {"kind": f"Remote{target.get('kind', '')}"}
    return endpoint
