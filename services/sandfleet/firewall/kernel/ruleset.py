"""The nftables scripts. They hold only numbers and addresses that were parsed, never a caller's text.

The permanent table lets a packet out only if it has a mark, or answers a connection from outside. The owned
table gives the marks, and the kernel removes it when this process ends.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from sandfleet.egress.pod import CONTROL_PORT
from sandfleet.firewall.addresses import EVERYWHERE, IPV4, IPV6, MAPPED, NAT64, Addresses, text_of
from sandfleet.firewall.policy import BOUNDARY, DNS_PORT, HTTP_PORT, HTTPS_PORT, Policy, Rule
from sandfleet.firewall.sockets import OWN_MARK

PERMANENT, OWNED = "inet sandfleet", "inet sandfleet_rules"
UNLOGGED_COUNTER = f"{PERMANENT} unlogged"
# In a user namespace, the kernel takes only about 200 KB in one transaction.
SCRIPT_LENGTH, SPANS_IN_A_SET = 12_000, 200
LOG_GROUP = 1
LOGGED_A_SECOND, LOGGED_AT_ONCE = 20, 200

ALLOWED_MARK = OWN_MARK + 1
INBOUND_MARK = OWN_MARK + 2  # On a connection, where the others are on packets.
DENIED_MARK, SOURCE_MASK = 0x54000000, 0x00FFFFFF  # The low bits say which source denies.

# Where a cluster's name servers are. Cilium turns a resolver's address into one of theirs before we see it.
CLUSTER_RANGES = Addresses.of(("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"))

_SYN = "tcp flags & (syn | ack) == syn"
_LOOPBACK = "meta oiftype loopback"
# Conntrack keeps a port's first decision on a redirect. So the queries that go out directly are not tracked:
# a later one from the same port would miss our name server, and one of ours could be sent back to it.
_OUTWARD_QUERY = f"meta oiftype != loopback udp dport {DNS_PORT}"
_DENIED = f"meta mark & {0xFFFFFFFF ^ SOURCE_MASK} == {DENIED_MARK}"
_NEIGHBOUR_DISCOVERY = "{ nd-router-solicit, nd-neighbor-solicit, nd-neighbor-advert }"
_TCP_OR_UDP = "meta l4proto { 6, 17 }"
_PROTOCOLS = {"tcp": "6", "udp": "17", "sctp": "132", "icmp": "{ 1, 58 }"}

Chains = dict[str, tuple[str, ...]]


class Layout(NamedTuple):
    """What stays the same while the process runs."""

    control_port: int | None  # None if the listener is in another network namespace.
    proxy_port: int
    name_server_port: int
    resolvers: Addresses
    outside: Addresses  # Loopback addresses that lead out of the sandbox.


def closed_script(layout: Layout) -> str:
    """Makes both tables, and closes the sandbox."""
    return _permanent_table(layout) + _owned_table(layout)


def _permanent_table(layout: Layout) -> str:
    untracked_in = untracked_out = only_ours = ""
    if layout.control_port:
        # User code cannot answer in place of a dead firewall.
        only_ours = (
            f"tcp sport {CONTROL_PORT} drop\n"
            f"meta l4proto 6 ct direction reply ct original proto-dst {CONTROL_PORT} drop"
        )
    if layout.control_port == CONTROL_PORT:
        # So the port still answers when user code has filled conntrack's table.
        untracked_in, untracked_out = f"tcp dport {CONTROL_PORT} notrack", f"tcp sport {CONTROL_PORT} notrack"
    return f"""
    add table {PERMANENT}
    flush table {PERMANENT}
    table {PERMANENT} {{
        counter unlogged {{ }}
        chain raw_prerouting {{
            type filter hook prerouting priority -300
            {untracked_in}
            meta iiftype != loopback udp sport {DNS_PORT} notrack
        }}
        chain raw_output {{
            type filter hook output priority -300
            {untracked_out}
            meta mark {OWN_MARK} {_OUTWARD_QUERY} notrack
        }}
        # Only a SYN counts: to conntrack, a late packet of a connection that it forgot starts one too.
        # And user code can forge a source address on loopback, to have the kernel answer it.
        chain input {{
            type filter hook input priority 0
            meta iiftype loopback accept
            {_SYN} ct direction original ct mark set {INBOUND_MARK}
            icmp type echo-request ct mark set {INBOUND_MARK}
            icmpv6 type echo-request ct mark set {INBOUND_MARK}
        }}
        chain forward {{
            type filter hook forward priority 0; policy drop
        }}
        chain inbound {{
            tcp flags & (syn | ack) != syn meta mark set 0 accept
            icmp type echo-reply meta mark set 0 accept
            icmpv6 type echo-reply meta mark set 0 accept
        }}
        chain refuse {{
            meta l4proto 6 reject with tcp reset
            reject with icmpx admin-prohibited
        }}
        chain report {{
            limit rate {LOGGED_A_SECOND}/second burst {LOGGED_AT_ONCE} packets log group {LOG_GROUP} return
            counter name unlogged
        }}
        chain output {{
            type filter hook output priority 0; policy drop
            meta mark {OWN_MARK} accept
            {_lines(f"{match} accept" for match in _own_loopback(layout))}
            {_LOOPBACK} ct direction reply accept
            {only_ours}
            ct status dnat ct direction original accept
            meta mark {ALLOWED_MARK} meta mark set 0 accept
            ct direction reply ct mark {INBOUND_MARK} jump inbound
            icmpv6 type {_NEIGHBOUR_DISCOVERY} meta mark set 0 accept
            # What the kernel sends by itself is no denial, but may quote what user code chose.
            icmp type != echo-request drop
            icmpv6 type != echo-request drop
            meta l4proto 2 drop
            tcp flags & rst == rst drop
            # A stray packet must not have its connection reset.
            meta l4proto 6 ct state invalid drop
            {_DENIED} jump report
            goto refuse
        }}
        # A socket that is bound to a device sends through it even after a redirect.
        chain postrouting {{
            type filter hook postrouting priority 0
            ct status dnat ct direction original meta oiftype != loopback drop
        }}
    }}
    """


def _owned_table(layout: Layout) -> str:
    ports = {layout.proxy_port, layout.name_server_port}
    inward = ""
    if layout.control_port:
        ports |= {CONTROL_PORT, layout.control_port}
        if layout.control_port != CONTROL_PORT:
            inward = f"tcp dport {CONTROL_PORT} redirect to :{layout.control_port}"
    return f"""
    table {OWNED} {{
        flags owner
        chain control {{
            type nat hook prerouting priority -100
            {inward}
        }}
        chain untracked {{
            type filter hook output priority -300
        }}
        chain layers {{ }}
        chain loopback {{
            {_SYN} tcp dport {_set(map(str, sorted(ports)))} reject with tcp reset
            ip daddr 127.0.0.1 udp dport {layout.name_server_port} reject
            ip6 daddr ::1 udp dport {layout.name_server_port} reject
        }}
        chain judge {{
            type filter hook output priority -150
            meta mark {OWN_MARK} accept
            {_lines(f"{match} goto loopback" for match in _own_loopback(layout))}
            ct status dnat accept
            goto layers
        }}
        chain redirects {{
            type nat hook output priority -100
        }}
    }}
    """


def chains_of(policy: Policy, layout: Layout, mark_of: Callable[[str], int]) -> Chains:
    """The owned table's chains that depend on the policy. A layer is named after what it holds."""
    contents = [_boundary(policy.reachable, mark_of(BOUNDARY))]
    contents += [tuple(line for rule in chain for line in _rule(rule, mark_of)) for chain in policy.chains]
    layers = {f"layer_{hash(lines) % 2**64:x}": lines for lines in contents if lines}
    resolvers = () if policy.is_closed else _destinations(layout.resolvers)
    # A connection from before the first header went past the proxy, and its client might keep it for good.
    unproxied = f"tcp dport {HTTPS_PORT} ct direction original ct state established reject with tcp reset"
    return layers | {
        "layers": (
            f"meta mark set {ALLOWED_MARK}",
            *(f"{_TCP_OR_UDP} th dport {DNS_PORT} {match} accept" for match in resolvers),
            *(f"jump {name}" for name in layers),
            *([unproxied] if policy.has_headers else []),
        ),
        "untracked": tuple(f"{_OUTWARD_QUERY} {match} notrack" for match in resolvers),
        "redirects": tuple(_redirects(policy, layout, mark_of(BOUNDARY))),
    }


def change_scripts(old: Chains, new: Chains) -> list[str]:
    """Only the last changes any verdict. Those before it fill layers that nothing jumps to yet.

    Base chains stay, since a packet could slip between an old one and its replacement.
    """
    scripts, swap = [""], ""
    for name, lines in new.items():
        if lines == old.get(name):
            continue
        commands = [f"flush chain {OWNED} {name}\n", *(f"add rule {OWNED} {name} {line}\n" for line in lines)]
        if name in ("layers", "redirects", "untracked"):
            swap += "".join(commands)
            continue
        for command in (f"add chain {OWNED} {name}\n", *commands):
            if len(scripts[-1]) > SCRIPT_LENGTH:
                scripts.append("")
            scripts[-1] += command
    swap += "".join(f"delete chain {OWNED} {name}\n" for name in old if name not in new)
    if len(scripts[-1]) + len(swap) > SCRIPT_LENGTH:
        scripts.append("")
    scripts[-1] += swap
    return [script for script in scripts if script]


@lru_cache(maxsize=1)
def _boundary(reachable: Addresses, mark: int) -> tuple[str, ...]:
    return (*(f"{match} return" for match in _destinations(reachable)), f"meta mark set {mark} accept")


def _rule(rule: Rule, mark_of: Callable[[str], int]) -> Iterator[str]:
    verdict = "return" if rule.allows else f"meta mark set {mark_of(rule.source)} accept"
    for destination in _destinations(rule.addresses):
        for ports in _ports(rule):
            yield f"{ports} {destination} {verdict}"


def _ports(rule: Rule) -> Iterator[str]:
    if not rule.ports:
        yield ""
    for protocol in dict.fromkeys(ports.protocol for ports in rule.ports):
        # Merged as addresses are, because the spans of a set may not overlap.
        spans = tuple((ports.first, ports.last + 1) for ports in rule.ports if ports.protocol == protocol)
        numbers = _spans(Addresses(spans) | Addresses(), str)
        yield f"meta l4proto {_PROTOCOLS[protocol]}" + ("" if protocol == "icmp" else f" th dport {numbers}")


def _redirects(policy: Policy, layout: Layout, boundary_mark: int) -> Iterator[str]:
    to_proxy, to_name_server = f"redirect to :{layout.proxy_port}", f"redirect to :{layout.name_server_port}"
    if policy.has_domains:
        yield f"tcp dport {{ {HTTP_PORT}, {HTTPS_PORT} }} {_DENIED} meta mark != {boundary_mark} {to_proxy}"
    if policy.has_headers:
        yield f"tcp dport {HTTPS_PORT} meta mark {ALLOWED_MARK} {to_proxy}"
    if policy.is_closed:
        # Not TCP to any address: programs dial a public name server to learn whether they are online.
        yield f"udp dport {DNS_PORT} {_DENIED} {to_name_server}"
    for match in _destinations(layout.resolvers | CLUSTER_RANGES):
        yield f"{_TCP_OR_UDP} th dport {DNS_PORT} {_DENIED} {match} {to_name_server}"


def _own_loopback(layout: Layout) -> list[str]:
    return [f"{_LOOPBACK} {match}" for match in _destinations(EVERYWHERE - layout.outside)]


@lru_cache(maxsize=8)
def _destinations(addresses: Addresses) -> list[str]:
    """A packet goes to one of the addresses if it matches any of these."""
    if addresses == EVERYWHERE:
        return [""]
    ipv4 = addresses & IPV4
    translated = tuple((first - MAPPED + NAT64, end - MAPPED + NAT64) for first, end in ipv4.spans)
    ipv6 = addresses & IPV6 | Addresses(translated)
    return [
        f"{family} daddr {_spans(Addresses(spans[start : start + SPANS_IN_A_SET]), text)}"
        for family, spans, text in (("ip", ipv4.spans, text_of), ("ip6", ipv6.spans, _ipv6_text))
        for start in range(0, len(spans), SPANS_IN_A_SET)
    ]


def _ipv6_text(number: int) -> str:
    """Never with a dotted end, which nftables reads only in some places."""
    return number.to_bytes(16).hex(":", 2)


def _spans(numbers: Addresses, text: Callable[[int], str]) -> str:
    return _set(
        text(first) if end - first == 1 else f"{text(first)}-{text(end - 1)}" for first, end in numbers.spans
    )


def _set(elements: Iterable[str]) -> str:
    first, *others = elements
    return f"{{ {', '.join((first, *others))} }}" if others else first


def _lines(lines: Iterable[str]) -> str:
    return "\n".join(lines)
