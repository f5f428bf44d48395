"""The columns of Services and Ingresses."""

from sandfleet.kube import Json
from sandfleet.search.tables.column import AGE, NAME, NONE, WIDE, Column, at, labels, listed, text

MAX_HOSTS_SHOWN = 3


def _balancer_addresses(obj: Json) -> list[str]:
    entries = at(obj, "status.loadBalancer.ingress", [])
    return sorted({address for entry in entries if (address := entry.get("ip") or entry.get("hostname"))})


def _external_ip(service: Json, _: float) -> object:
    own = at(service, "spec.externalIPs", [])
    match at(service, "spec.type"):
        case "ExternalName":
            return at(service, "spec.externalName")
        case "LoadBalancer":
            return listed(_balancer_addresses(service) + own, "<pending>")
    return listed(own)


def _ports(service: Json, _: float) -> str:
    def written(port: Json) -> str:
        on_node = f":{port['nodePort']}" if port.get("nodePort") else ""
        return f"{port['port']}{on_node}/{port['protocol']}"

    return listed(map(written, at(service, "spec.ports", [])))


def _hosts(ingress: Json, _: float) -> str:
    rules = at(ingress, "spec.rules", [])
    named = [(position, rule["host"]) for position, rule in enumerate(rules) if rule.get("host")]
    shown = named[:MAX_HOSTS_SHOWN]
    hosts = listed((host for _, host in shown), "*")
    is_cut = len(shown) == MAX_HOSTS_SHOWN and shown[-1][0] < len(rules) - 1
    return f"{hosts} + {len(rules) - MAX_HOSTS_SHOWN} more..." if is_cut else hosts


SERVICE = (
    NAME,
    text("Type", "spec.type"),
    text("Cluster-IP", "spec.clusterIP", NONE),
    Column("External-IP", _external_ip),
    Column("Port(s)", _ports),
    AGE,
    labels("Selector", "spec.selector", WIDE),
)
INGRESS = (
    NAME,
    text("Class", "spec.ingressClassName", NONE),
    Column("Hosts", _hosts),
    Column("Address", lambda ingress, _: ",".join(_balancer_addresses(ingress))),
    Column("Ports", lambda ingress, _: "80, 443" if at(ingress, "spec.tls") else "80"),
    AGE,
)
