"""Starts it, and reads what has arrived there."""

import json
import sys
from collections import namedtuple
from functools import partial
from pathlib import Path

from tests.e2e import node
from tests.e2e.internet import hosts
from tests.e2e.shell import run

NAMESPACE = "internet"
INSIDE = ("nsenter", f"--net=/run/netns/{NAMESPACE}")
# The two ends of the link: the node's, and the internet's.
LINKS = {4: ("192.0.2.1", "192.0.2.2", 30), 6: ("2001:db8:ffff::1", "2001:db8:ffff::2", 64)}

Arrival = namedtuple("Arrival", "kind source address text")


def start():
    _issue_certificates()
    _connect()
    hosts.ARRIVALS.touch()
    node.start(*INSIDE, sys.executable, "-m", "tests.e2e.internet.servers", label=NAMESPACE)
    for address in (hosts.API, hosts.API_6):
        node.wait_for(partial(run, "bash", "-c", f"exec 3<> /dev/tcp/{address}/443 && echo up"))


def arrivals(mark=""):
    """Those whose text holds `mark`."""
    *lines, _ = hosts.ARRIVALS.read_text().split("\n")
    return [each for line in lines if mark in (each := Arrival(**json.loads(line))).text]


def _connect():
    run("ip", "netns", "add", NAMESPACE)
    run("ip", "link", "add", "uplink", "type", "veth", "peer", "name", "downlink", "netns", NAMESPACE)
    for device, way in (("uplink", ()), ("downlink", INSIDE), ("lo", INSIDE)):
        run(*way, "ip", "link", "set", device, "up")
    for version, (near, far, length) in LINKS.items():
        at_once = ("nodad",) if version == 6 else ()
        run("ip", "address", "add", f"{near}/{length}", "dev", "uplink", *at_once)
        run(*INSIDE, "ip", "address", "add", f"{far}/{length}", "dev", "downlink", *at_once)
        run(*INSIDE, "ip", f"-{version}", "route", "add", "default", "via", near)
        for address in hosts.ADDRESSES:
            if (":" in address) == (version == 6):
                run(*INSIDE, "ip", "address", "add", address, "dev", "lo", *at_once)
                run("ip", "route", "add", address, "via", far)
    Path("/proc/sys/net/ipv6/conf/all/forwarding").write_text("1")  # The namespace's own.


def _issue_certificates():
    hosts.FOLDER.mkdir()
    new = (
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-days",
        "2",
    )
    signing_key, names = hosts.FOLDER / "authority.key", ",".join(f"DNS:{name}" for name in hosts.NAMES)
    run(
        *(*new, "-subj", "/CN=Our internet", "-addext", "keyUsage=critical,keyCertSign"),
        *("-keyout", signing_key, "-out", hosts.AUTHORITY),
    )
    run(
        *(*new, "-subj", "/CN=server", "-CA", hosts.AUTHORITY, "-CAkey", signing_key),
        *("-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE"),
        *("-keyout", hosts.KEY, "-out", hosts.CERTIFICATE),
    )
