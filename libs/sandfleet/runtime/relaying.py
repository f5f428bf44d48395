"""What the services that pass HTTP on have in common."""

from multidict import CIMultiDict, CIMultiDictProxy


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


def end_to_end(headers: CIMultiDictProxy[str], dropped: frozenset[str] = PER_CONNECTION) -> CIMultiDict[str]:
    if "Connection" in headers:
        dropped |= header_names(*",".join(headers.getall("Connection")).split(","))
    return CIMultiDict([pair for pair in headers.items() if pair[0].lower() not in dropped])
