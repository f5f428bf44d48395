"""Addresses, ranges and domains as people type them, and the one spelling that rules keep."""

import ipaddress
import re
from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Network

from sandfleet.messages.labels import quoted

ALL_IPV4 = "0.0.0.0/0"
ALL_IPV6 = "::/0"
MAX_DOMAIN_CHARS = 253

# IPv4-mapped and NAT64 addresses, which are judged by the IPv4 address in them.
_HOLDING_IPV4 = (IPv6Network("::ffff:0:0/96"), IPv6Network("64:ff9b::/96"))
_RANGE = re.compile(r"[0-9A-Fa-f:.]+(?:/[0-9]{1,3})?")
_LABEL = re.compile(r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")


def destination(text: str) -> str:
    """An address, a range, a domain or a wildcard. Raises `ValueError`, as the others here do."""
    return _range(text) or _domain(text, "an address, a range, a domain or a wildcard such as *.example.com")


def address_range(text: str) -> str:
    """An address or a range. A range loses its host bits."""
    if found := _range(text):
        return found
    name = _domain(text, "an address or a range such as 192.0.2.0/24")
    raise ValueError(
        f"{quoted(name)} is a domain, which cannot be denied, since a program can dial its address; "
        f"deny {ALL_IPV4}, and allow what is needed"
    )


def address(text: str) -> str:
    found = _range(text)
    if not found or ipaddress.ip_network(found).num_addresses > 1:
        raise ValueError(f"{_shown(text)} is not an IP address")
    return found.partition("/")[0]


def domain(text: str) -> str:
    """A domain or a wildcard, in lower-case ASCII and without a final dot."""
    return _domain(text, "a domain or a wildcard such as *.example.com")


def is_range(spelt: str) -> bool:
    """Whether a result of `destination` is an address or a range."""
    return ":" in spelt or "/" in spelt or spelt.rpartition(".")[2].isdecimal()


def covers_ipv4(ranges: Iterable[str]) -> bool:
    networks = (IPv4Network(each) for each in ranges if ":" not in each)
    return any(each.prefixlen == 0 for each in ipaddress.collapse_addresses(networks))


def _range(text: str) -> str | None:
    text = _trimmed(text)
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    if not _RANGE.fullmatch(text):
        return None
    try:
        network = ipaddress.ip_network(text, strict=False)
    except ValueError:
        return None
    if isinstance(network, IPv6Network) and any(map(network.subnet_of, _HOLDING_IPV4)):
        network = IPv4Network((int(network.network_address) & 0xFFFFFFFF, network.prefixlen - 96))
    return str(network if "/" in text else network.network_address)


def _domain(text: str, expected: str) -> str:
    name = _trimmed(text)
    wildcard = "*." if name.startswith("*.") else ""
    name = _in_ascii(name.removeprefix(wildcard)).lower().removesuffix(".")
    labels = name.split(".")
    is_name = all(map(_LABEL.fullmatch, labels)) and not _NUMBER.fullmatch(labels[-1])
    if is_name and len(wildcard + name) <= MAX_DOMAIN_CHARS:
        return wildcard + name
    hint = ""
    if name == "*":
        hint = f"; {ALL_IPV4} stands for every address"
    elif re.search(r"://|[a-z]/|^[^:]+:[0-9]+$", name):
        hint = "; leave out the scheme, the port and the path"
    raise ValueError(f"{_shown(text)} is not {expected}{hint}")


def _in_ascii(name: str) -> str:
    """By IDNA 2008, as curl and browsers do. A name that has no such form comes back empty."""
    if name.isascii():
        return name
    import idna  # Its tables take long to load, and few names need them.

    try:
        return idna.encode(name, uts46=True).decode()
    except UnicodeError:
        return ""


def _trimmed(text: str) -> str:
    return text.strip().removeprefix("\ufeff").strip()


def _shown(text: str) -> str:
    """A pasted URL may hold a password or a key."""
    return quoted(re.sub(r"[^/]*@", "...@", re.sub(r"\?.*", "?...", text[:1024], flags=re.DOTALL)))
