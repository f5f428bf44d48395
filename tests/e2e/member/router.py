"""The member's way out: a router that translates its addresses, and lets nothing in but answers.

hub (HUB_IP) --- (PUBLIC_IP) router --- (PRIVATE_IP) member
"""

from contextlib import contextmanager

from tests.e2e.isolate import POD_RANGE
from tests.e2e.shell import run

HUB_IP, PUBLIC_IP = "192.0.2.5", "192.0.2.6"
ROUTER_IP, PRIVATE_IP = "172.16.0.1", "172.16.0.2"
IN_ROUTER, IN_MEMBER = (("nsenter", f"--net=/run/netns/{name}") for name in ("router", "member"))
ROUTER_RULES = """
    table ip router {
        chain leaving { type nat hook postrouting priority srcnat; oifname hub masquerade; }
        chain answers {
            type filter hook forward priority filter; policy drop
            iifname member accept
            ct state established,related accept
        }
        chain cut { type filter hook forward priority filter; }
    }
"""
MEMBER_RULES = f"""
    table ip pods {{
        chain leaving {{
            type nat hook postrouting priority srcnat; ip saddr {POD_RANGE} oifname router masquerade
        }}
    }}
"""


def start():
    """It also makes the member's network namespace. Each device is named for what it leads to."""
    for name in ("router", "member"):
        run("ip", "netns", "add", name)
    run("ip", "link", "add", "router", "type", "veth", "peer", "name", "hub", "netns", "router")
    run(
        *IN_ROUTER, "ip", "link", "add", "member", "type", "veth", "peer", "name", "router", "netns", "member"
    )
    for way, device, address in (
        ((), "router", HUB_IP),
        (IN_ROUTER, "hub", PUBLIC_IP),
        (IN_ROUTER, "member", ROUTER_IP),
        (IN_MEMBER, "router", PRIVATE_IP),
    ):
        run(*way, "ip", "address", "add", f"{address}/30", "dev", device)
        run(*way, "ip", "link", "set", device, "up")
    for way, gateway, rules in ((IN_ROUTER, HUB_IP, ROUTER_RULES), (IN_MEMBER, ROUTER_IP, MEMBER_RULES)):
        run(*way, "ip", "route", "add", "default", "via", gateway)
        run(*way, "nft", "--file", "-", input=rules)
    run(*IN_ROUTER, "tee", "/proc/sys/net/ipv4/ip_forward", input="1")  # The namespace's own.


def stop():
    for name in ("router", "member"):
        run("ip", "netns", "delete", name)


@contextmanager
def cut():
    """Every packet between the clusters is dropped, and neither end is told."""
    run(*IN_ROUTER, "nft", "add rule ip router cut drop")
    try:
        yield
    finally:
        run(*IN_ROUTER, "nft", "flush chain ip router cut")
