"""Sets of addresses, as sorted spans of numbers. An IPv4 address has the number of its IPv4-mapped form."""

import socket
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass

Span = tuple[int, int]  # The first number, and the one after the last.

MAPPED = 0xFFFF << 32
NAT64 = 0x64FF9B << 96
IPV4_SIZE = 2**32


def number_of(address: str) -> int:
    """An IPv4-mapped or NAT64 address has the number of its IPv4 address."""
    number = _parse(address)
    return number - NAT64 + MAPPED if NAT64 <= number < NAT64 + IPV4_SIZE else number


def is_ipv4(number: int) -> bool:
    return MAPPED <= number < MAPPED + IPV4_SIZE


def text_of(number: int) -> str:
    if is_ipv4(number):
        return socket.inet_ntop(socket.AF_INET, (number - MAPPED).to_bytes(4))
    return socket.inet_ntop(socket.AF_INET6, number.to_bytes(16))


def _parse(address: str) -> int:
    try:
        if ":" in address:
            return int.from_bytes(socket.inet_pton(socket.AF_INET6, address))
        return MAPPED + int.from_bytes(socket.inet_pton(socket.AF_INET, address))
    except (OSError, ValueError):
        raise ValueError(f"{address[:60]!r} is not an address") from None


@dataclass(frozen=True, slots=True)
class Addresses:
    spans: tuple[Span, ...] = ()

    @staticmethod
    def of(ranges: Iterable[str]) -> "Addresses":
        """From addresses and CIDRs. An IPv6 range such as `::/0` holds no IPv4 address."""
        return _merged(span for text in ranges for span in _spans_of(text))

    def __contains__(self, number: int) -> bool:
        index = bisect_right(self.spans, number, key=lambda span: span[0])
        return index > 0 and number < self.spans[index - 1][1]

    def __bool__(self) -> bool:
        return bool(self.spans)

    def __or__(self, other: "Addresses") -> "Addresses":
        return _merged((*self.spans, *other.spans))

    def __invert__(self) -> "Addresses":
        edges = [0, *(edge for span in self.spans for edge in span), 2**128]
        return Addresses(
            tuple(span for span in zip(edges[::2], edges[1::2], strict=True) if span[0] < span[1])
        )

    def __sub__(self, other: "Addresses") -> "Addresses":
        return ~(~self | other)

    def __and__(self, other: "Addresses") -> "Addresses":
        return ~(~self | ~other)

    @property
    def size(self) -> int:
        return sum(end - first for first, end in self.spans)


def _spans_of(text: str) -> tuple[Span, ...]:
    address, slash, prefix = text.partition("/")
    bits = 128 if ":" in address else 32
    if slash and not (prefix.isascii() and prefix.isdigit() and len(prefix) < 4 and int(prefix) <= bits):
        raise ValueError(f"{text[:60]!r} is not a range")
    size = 1 << (bits - int(prefix)) if slash else 1
    first = (number_of(address) if size <= IPV4_SIZE else _parse(address)) // size * size
    spans = ((first, first + size),)
    return spans if size <= IPV4_SIZE else (Addresses(spans) & IPV6).spans


def _merged(spans: Iterable[Span]) -> Addresses:
    merged: list[Span] = []
    for first, end in sorted(spans):
        if merged and first <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((first, end))
    return Addresses(tuple(merged))


IPV4 = Addresses(((MAPPED, MAPPED + IPV4_SIZE),))
IPV6 = ~(IPV4 | Addresses(((NAT64, NAT64 + IPV4_SIZE),)))
EVERYWHERE = IPV4 | IPV6
