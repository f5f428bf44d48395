"""Whether the pod addresses of two clusters can collide, as far as their Nodes say."""

from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_network

from sandfleet.kube import Denied, Kube
from sandfleet.kube.resource import NODES


async def overlapping_ranges(first: Kube, second: Kube) -> str | None:
    """Many networks give a Node no range, so None proves nothing."""
    ours, theirs = await _ranges(first), await _ranges(second)
    found = (one for one in ours for other in theirs if one.version == other.version and one.overlaps(other))
    return next(map(str, found), None)


async def _ranges(kube: Kube) -> list[IPv4Network | IPv6Network]:
    with suppress(Denied):
        nodes = [node async for node in kube.items(NODES)]
        return [ip_network(text, strict=False) for node in nodes for text in node["spec"].get("podCIDRs", ())]
    return []
