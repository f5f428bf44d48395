from sandfleet.kube import Json
from sandfleet.kube.resource import SERVICES
from sandfleet.reflector.copying.errors import Superseded
from sandfleet.reflector.fields import annotations_of, copied
from sandfleet.reflector.job import Job
from sandfleet.reflector.kinds.base import Kind

FORCE_NODE_PORT_ANNOTATION = "liqo.io/force-remote-node-port"
API_SERVICE = ("default", "kubernetes")
HEADLESS = "None"
_WITH_NODE_PORTS = ("NodePort", "LoadBalancer")
_COPIED = (
    "type",
    "selector",
    "externalName",
    "externalTrafficPolicy",
    "internalTrafficPolicy",
    "ipFamilyPolicy",
    "sessionAffinity",
    "publishNotReadyAddresses",
    "loadBalancerSourceRanges",
    "allocateLoadBalancerNodePorts",
)


class Services(Kind):
    name = "service"
    resource = SERVICES
    source_kind = "Service"

    def exclusion(self, source: Json, job: Job) -> str | None:
        if (job.namespace, job.name) == API_SERVICE:
            return "stands for the hub's own API server"
        return super().exclusion(source, job)

    def translate(self, source: Json, copy: Json | None, job: Job) -> Json:
        spec = source["spec"]
        fields = copied(source, *(f"spec/{field}" for field in _COPIED))
        fields["spec/ports"] = _ports(source, copy)
        if spec["type"] not in _WITH_NODE_PORTS:
            # The source has one only for its externalIPs, and without those it is invalid.
            fields["spec/externalTrafficPolicy"] = None
        if spec.get("clusterIP") == HEADLESS:
            fields["spec/clusterIP"] = HEADLESS
        if spec["type"] == "LoadBalancer" and (balancer_class := job.link.options.load_balancer_class):
            fields["spec/loadBalancerClass"] = balancer_class
        return fields

    async def put(self, source: Json, copy: Json | None, job: Job) -> Json:
        # The API server would take the request for an address, and ignore it.
        needs_address = source["spec"].get("clusterIP") not in (None, HEADLESS)
        if needs_address and copy and copy["spec"].get("clusterIP") == HEADLESS and job.copy:
            await job.writer.delete(job.copy, "it is headless, unlike its source, and is made again")
            raise Superseded
        return await super().put(source, copy, job)


def _ports(source: Json, copy: Json | None) -> list[Json]:
    """With the node ports that the member has chosen, unless the source insists on its own."""
    ports: list[Json] = source["spec"].get("ports", [])
    if annotations_of(source).get(FORCE_NODE_PORT_ANNOTATION, "").lower() == "true":
        return ports
    has_node_ports = copy and source["spec"]["type"] in _WITH_NODE_PORTS
    present = copy["spec"].get("ports", ()) if copy and has_node_ports else ()
    chosen = {port.get("name"): {"nodePort": port["nodePort"]} for port in present if "nodePort" in port}
    return [
        {field: value for field, value in port.items() if field != "nodePort"}
        | chosen.get(port.get("name"), {})
        for port in ports
    ]
