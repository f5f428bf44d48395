"""What stands for the internet in a cluster whose own addresses are IPv6. Pure."""

from ipaddress import IPv4Network, IPv6Network

NAT64 = IPv6Network("64:ff9b::/96")
GLOBAL = IPv6Network("2000::/3")
UNIQUE_LOCAL = IPv6Network("fc00::/7")
# 6to4 and Teredo, whose addresses carry an IPv4 one inside.
TUNNELS = (IPv6Network("2002::/16"), IPv6Network("2001::/32"))

Network = IPv4Network | IPv6Network


def ipv6_internet(api_servers: list[Network], closed: list[Network]) -> list[tuple[Network, list[Network]]]:
    """Ranges, each with what to leave out of it.

    Where the cluster's addresses are global, its neighbours look like the internet, so only NAT64 is open.
    """
    own = [each for each in api_servers if isinstance(each, IPv6Network)]
    if not own:
        return []
    translated = [
        IPv6Network((int(NAT64.network_address) + int(each.network_address), 96 + each.prefixlen))
        for each in closed
        if each.version == 4
    ]
    ranges = [NAT64, GLOBAL] if all(each.subnet_of(UNIQUE_LOCAL) for each in own) else [NAT64]
    left_out: list[Network] = [*closed, *translated, *TUNNELS]
    shut = [each for each in left_out if isinstance(each, IPv6Network)]
    return [(each, left_out) for each in ranges if not any(each.subnet_of(other) for other in shut)]
