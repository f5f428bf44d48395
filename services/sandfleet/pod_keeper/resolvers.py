"""The addresses at which a cluster's Pods resolve names. They are read from configuration, never probed."""

import contextlib
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from sandfleet.kube import Json, Kube
from sandfleet.kube.resource import SERVICES

DNS_SERVICE = "kube-dns"
# The name of the API server's Service, of its EndpointSlice, and of the first ServiceCIDR.
API_SERVICE = "kubernetes"
# Where the Pods of a GKE cluster with Cloud DNS resolve names.
CLOUD_DNS = "169.254.169.254"

Address = IPv4Address | IPv6Address


def in_own_pod(resolv_conf: Path) -> list[Address]:
    return in_resolv_conf(resolv_conf.read_text(errors="replace")) if resolv_conf.exists() else []


def in_resolv_conf(text: str) -> list[Address]:
    """Empty unless a kubelet wrote it for a Pod, which the search domain of the cluster's Services shows."""
    lines = [line.split() for line in text.splitlines()]
    if not any(domain.startswith("svc.") for line in lines if line[:1] == ["search"] for domain in line):
        return []
    return _addresses(line[1] for line in lines if len(line) > 1 and line[0] == "nameserver")


async def in_cluster(kube: Kube) -> list[Address]:
    """For a cluster in which we have no Pod to look from."""
    dns = await kube.get(SERVICES, "kube-system", DNS_SERVICE)
    api = await kube.get(SERVICES, "default", API_SERVICE)
    return inferred((await kube.call("GET", "/version"))["gitVersion"], dns, api)


def inferred(version: str, dns_service: Json | None, api_service: Json | None) -> list[Address]:
    # With no Service it runs on each node, as on EKS Auto Mode, at the tenth address of the Service range.
    found = _cluster_ips(dns_service) or [first + 9 for first in _cluster_ips(api_service)]
    # GKE keeps the Service when Cloud DNS takes over, so that does not tell the two apart.
    return [*found, ip_address(CLOUD_DNS)] if "-gke." in version else found


def _cluster_ips(service: Json | None) -> list[Address]:
    return _addresses(service["spec"].get("clusterIPs", ()) if service else ())


def _addresses(texts: Iterable[str]) -> list[Address]:
    found = []
    for text in texts:
        with contextlib.suppress(ValueError):  # Such as the None of a headless Service.
            found.append(ip_address(text.partition("%")[0]))
    return found
