"""What the services that pass HTTP on have in common."""

import re

from multidict import CIMultiDict, CIMultiDictProxy

# How aiohttp reads a byte that is not UTF-8. It cannot write one, and leaves it out.
_UNDECODED = re.compile("[\udc80-\udcff]")


def header_names(*headers: str) -> frozenset[str]:
    return frozenset(name.strip().lower() for name in headers)


PER_CONNECTION = header_names(
    "Connection",
    "Keep-Alive",
    "Proxy-Authenticate",
    "Proxy-Authorization",
    "Proxy-Connection",
    "TE",
    "Trailer",
    "Transfer-Encoding",
    "Upgrade",
)


def unsendable(headers: CIMultiDict[str]) -> str | None:
    """Why these headers cannot be passed on as they came."""
    for name, value in headers.items():
        if not value.isascii() and _UNDECODED.search(value):
            return f"the header {name} has bytes that are not UTF-8, so percent-encode them"
    return None


def end_to_end(headers: CIMultiDictProxy[str], dropped: frozenset[str] = PER_CONNECTION) -> CIMultiDict[str]:
    """The headers that a proxy passes on."""
    if "Connection" in headers:
        dropped |= header_names(*",".join(headers.getall("Connection")).split(","))
    return CIMultiDict([pair for pair in headers.items() if pair[0].lower() not in dropped])
