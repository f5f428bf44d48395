"""A pool's sizes in members, as its annotation `sandfleet.io/replicas` has them."""

import re
from collections.abc import Mapping

from sandfleet.messages.labels import quoted

OTHERS = "*"


def parse_sizes(text: str) -> dict[str, int]:
    sizes = {}
    for entry in filter(None, map(str.strip, re.split(r"[,\n]", text))):
        if not (found := re.fullmatch(r"([a-z0-9.-]+|\*)\s*=\s*([0-9]{1,9})", entry)):
            raise ValueError(f"{quoted(entry)} must be like edge-1=20, or *=5 for the other members")
        if found[1] == "hub":
            raise ValueError("the hub's own size is spec.replicas")
        sizes[found[1]] = int(found[2])
    return sizes


def format_sizes(sizes: Mapping[str, int]) -> str:
    return ",".join(f"{member}={size}" for member, size in sizes.items())
