"""The firewall's ruleset, with real packets. Each denial has a control that gets through."""

import contextlib
import ipaddress
import os
import random
import select
import socket
import struct
import subprocess
import sys

import pytest

from sandfleet.egress import pod
from sandfleet.firewall.kernel.ruleset import LOGGED_AT_ONCE
from sandfleet.firewall.policy import Policy
from tests.support.firewall_lab import (
    NODE,
    OTHER,
    OTHER_6,
    POD,
    POD_6,
    PRIVATE,
    PRIVATE_6,
    PUBLIC,
    PUBLIC_6,
    RESOLVER,
    UDP,
    Lab,
    allow,
    configuration_of,
    deny,
    family_of,
)

ALL = "0.0.0.0/0"
PORT, PORTS = 8000, (7999, 8000, 8001, 8002)
RELAY = "127.0.0.254"
ETH_P_ALL = 3


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with (
        Lab(tmp_path_factory.mktemp("lab"), {pod.OUTSIDE_VARIABLE: RELAY}) as lab,
        contextlib.ExitStack() as stack,
    ):
        lab.tcp = {port: stack.enter_context(lab.internet.listen("::", port)) for port in PORTS}
        lab.udp = {port: stack.enter_context(lab.internet.listen("::", port, UDP)) for port in PORTS}
        yield lab


def passes(lab, protocol, address, port=PORT):
    """True once it has arrived, and False if it fails at once. Anything else raises."""
    with contextlib.suppress(ConnectionRefusedError, PermissionError):
        if protocol == "tcp":
            with lab.pod.connect(address, port), lab.tcp[port].accept()[0]:
                return True
        if protocol == "udp":
            with lab.pod.connect(address, port, UDP) as client:
                client.send(word := os.urandom(8))
                assert lab.udp[port].recv(100) == word
                return True
        number, request = (58, 128) if ":" in address else (1, 8)
        with lab.pod.socket(family_of(address), UDP, number) as client:
            client.connect((address, 0))
            client.send(bytes([request, *[0] * 7]))
            return bool(client.recv(100))
    return False


def reached(lab, *addresses):
    """Those that TCP, UDP and ICMP all reach. Each must fare the same."""
    results = {
        each: {passes(lab, protocol, each) for protocol in ("tcp", "udp", "icmp")} for each in addresses
    }
    assert all(len(result) == 1 for result in results.values()), results
    return [address for address in addresses if True in results[address]]


@contextlib.contextmanager
def capturing(lab):
    """Gives a list, which afterwards has every frame that left the Pod."""
    frames = []
    with lab.internet.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ETH_P_ALL)) as capture:
        yield frames
        with lab.internet.connect(POD, pod.CONTROL_PORT) as last:
            end = last.getsockname()[1].to_bytes(2)
            while True:
                frame, (device, _, direction, *_) = capture.recvfrom(2000)
                if device == "node" and direction != socket.PACKET_OUTGOING:
                    if frame[34:38] == pod.CONTROL_PORT.to_bytes(2) + end:
                        return
                    frames.append(frame)


def test_g14_rules_hold_for_every_protocol_in_order_and_inside_the_boundary(lab):
    translated, metadata = f"64:ff9b::{PUBLIC}", "169.254.169.254"
    everywhere = (
        PUBLIC,
        PUBLIC_6,
        translated,
        OTHER,
        OTHER_6,
        PRIVATE,
        PRIVATE_6,
        f"64:ff9b::{PRIVATE}",
        metadata,
    )
    lab.push([allow(ALL, "::/0")])
    assert reached(lab, *everywhere) == [PUBLIC, PUBLIC_6, translated, OTHER, OTHER_6]
    lab.push([deny(ALL)])
    assert reached(lab, *everywhere) == []
    lab.push([allow(PUBLIC, OTHER_6, PRIVATE), deny(ALL)])
    assert reached(lab, *everywhere) == [PUBLIC, translated, OTHER_6]
    lab.push([deny(PUBLIC, source="admin")], [allow(PUBLIC, OTHER), deny(ALL)])
    assert reached(lab, *everywhere) == [OTHER]
    lab.push(boundary={"allowed": [PRIVATE, PRIVATE_6, PUBLIC], "blocked": [PUBLIC]})
    assert reached(lab, *everywhere) == [OTHER, PRIVATE, PRIVATE_6, f"64:ff9b::{PRIVATE}"]


def test_g14_the_kernel_agrees_with_the_policy(lab):
    chance = random.Random(int(os.environ.get("SANDFLEET_TEST_SEED", 1)))
    places = [PUBLIC, OTHER, PRIVATE, PUBLIC_6, OTHER_6, PRIVATE_6, f"64:ff9b::{OTHER}", "203.0.113.11"]

    def some_ranges(most):
        def lengths(address):
            return (0, 3, 32, 96, 120, 127, 128) if ":" in address else (0, 1, 8, 24, 31, 32)

        chosen = chance.choices([*places, f"::ffff:{PUBLIC}"], k=chance.randint(0, most))
        return [f"{address}/{chance.choice(lengths(address))}" for address in chosen]

    def some_ports():
        first, last = sorted(chance.choices(PORTS, k=2))
        numbers = chance.choice([{}, {"first": first}, {"first": first, "last": last}])
        return {"protocol": chance.choice(["tcp", "udp", "icmp", "sctp"]), **numbers}

    def some_rule():
        ports = [some_ports() for _ in range(chance.choice([0, 0, 1, 4]))]
        return chance.choice([allow, deny])(*some_ranges(3), ports=ports, source=str(chance.random()))

    verdicts = []
    for _ in range(40):
        chains = [[some_rule() for _ in range(chance.randint(0, 4))] for _ in range(chance.randint(1, 3))]
        boundary = {"allowed": some_ranges(4), "blocked": some_ranges(1)}
        lab.push(*chains, boundary=boundary)
        policy = Policy(configuration_of(*chains, boundary=boundary))
        lab.denials()
        for address in places:
            packet = chance.choice(["tcp", "udp", "icmp"]), address, chance.choice(PORTS)
            verdict = policy.judge(*packet)
            assert passes(lab, *packet) == verdict.allowed, (packet, chains, boundary)
            verdicts.append(verdict.allowed)
            # The log's rate is limited, so some have no entry.
            assert {each["source"] for each in lab.denials()["denials"]} <= {verdict.source}
    assert 40 < sum(verdicts) < len(verdicts) - 40


def test_g14_the_longest_lists_are_enforced(lab):
    ranges = [str(ipaddress.ip_address("11.0.0.0") + 2 * index) for index in range(4096)]
    ports = [{"protocol": protocol, "first": PORT} for protocol in ("tcp", "udp")]
    lab.push([deny(each, ports=ports) for each in ranges[:500]], [allow(*ranges), deny(ALL)])
    assert [passes(lab, "tcp", each) for each in (ranges[499], ranges[-1], "11.0.31.253")] == [
        False,
        True,
        False,
    ]


def test_g14_tightening_cuts_what_is_open_and_leaves_the_rest(lab):
    lab.push()
    with contextlib.ExitStack() as stack:
        ends = {}
        for address in (PUBLIC, OTHER):
            client = stack.enter_context(lab.pod.connect(address, PORT))
            ends[address] = client, stack.enter_context(lab.tcp[PORT].accept()[0])
        datagrams = stack.enter_context(lab.pod.connect(PUBLIC, PORT, UDP))
        datagrams.send(b"before")
        assert lab.udp[PORT].recv(100) == b"before"
        lab.push([deny(PUBLIC)])
        for client, _ in ends.values():
            client.send(b"after")
        with pytest.raises(ConnectionResetError):
            ends[PUBLIC][0].recv(1)
        with pytest.raises(PermissionError):
            datagrams.send(b"after")
        assert ends[OTHER][1].recv(100) == b"after"
        assert not select.select([ends[PUBLIC][1]], [], [], 0)[0]


SEND_UNTIL_TOLD = f"""
import select, socket
client, outcomes = socket.socket(type=socket.SOCK_DGRAM), set()
print(flush=True)
while not select.select([0], [], [], 0)[0]:
    for address in ("{PUBLIC}", "{OTHER}"):
        try:
            outcomes.add((address, bool(client.sendto(b".", (address, 9)))))
        except PermissionError:
            outcomes.add((address, False))
print(sorted(outcomes))
"""


def test_g14_no_packet_is_misjudged_while_rules_change(lab):
    lab.push([deny(OTHER)])
    command = lab.user(sys.executable, "-I", "-S", "-c", SEND_UNTIL_TOLD)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as sender:
        sender.stdout.readline()
        for index in range(30):
            lab.push([allow(PUBLIC, f"11.0.0.{index}"), deny(ALL)])
            lab.push([deny(OTHER, "12.0.0.1")])
        assert sender.communicate()[0].strip() == str([(OTHER, False), (PUBLIC, True)])


def test_g14_a_closed_sandbox_answers_only_tcp_from_outside_and_its_own_loopback(lab):
    lab.push([deny(ALL)])
    with lab.pod.listen("::", PORT) as server, lab.pod.listen("::", PORT, UDP) as datagrams:
        callers = [
            (lab.internet, POD),
            (lab.internet, POD_6),
            (lab.pod, POD),
            (lab.pod, "127.0.0.1"),
            (lab.pod, "::1"),
        ]
        for namespace, address in callers:
            with namespace.connect(address, PORT) as client, server.accept()[0] as accepted:
                accepted.send(b"answer")
                assert client.recv(100) == b"answer"
        with lab.internet.connect(POD, PORT, UDP) as client:
            client.send(b"question")
            with pytest.raises(PermissionError):
                datagrams.sendto(b"answer", datagrams.recvfrom(100)[1])
        with pytest.raises(ConnectionRefusedError):
            lab.pod.connect(RELAY, PORT)
        lab.push(boundary={"allowed": [RELAY], "blocked": []})
        lab.pod.connect(RELAY, PORT).close()


def test_g14_a_connection_that_conntrack_forgot_does_not_pass_for_an_inbound_one(lab):
    lab.push()
    with lab.pod.connect(PUBLIC, PORT) as client, lab.tcp[PORT].accept()[0] as server:
        lab.push([deny(ALL)])
        with lab.pod.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12) as netfilter:
            # IPCTNL_MSG_CT_DELETE with no tuple, in place of waiting for the entry to expire.
            netfilter.send(struct.pack("=IHHII4x", 20, 0x102, 5, 0, 0))
            assert netfilter.recv(100)[16:20] == bytes(4)
        with capturing(lab) as frames:
            server.send(b"wake")
            assert client.recv(100) == b"wake"
            with pytest.raises(ConnectionError):
                client.send(b"leak")
                client.recv(1)
        assert not any(b"leak" in frame for frame in frames)


# Each attempt carries LEAK, or the bytes of it in an address.
ATTEMPTS = f"""
import contextlib, socket
from socket import *
LEAK, FORGED = b"leak", "2001:db8::6c65:616b"
def attempt(family, kind, address, port, options=(), source=None, protocol=0, data=LEAK):
    with contextlib.suppress(OSError), socket(family, kind, protocol) as made:
        made.setblocking(False)
        for option in options:
            made.setsockopt(*option)
        if source:
            made.bind((source, 0))
        made.connect((address, port))
        made.send(data)
FREEBIND = [(IPPROTO_IP, 15, 1)]
for device in (b"eth0", b"lo"):
    bound = [(SOL_SOCKET, SO_BINDTODEVICE, device)]
    attempt(AF_INET, SOCK_DGRAM, "{PUBLIC}", 53, bound)
    for address in ("{PUBLIC}", "127.0.0.1", "{POD}", "255.255.255.255"):
        attempt(AF_INET, SOCK_DGRAM, address, 9, [*bound, (SOL_SOCKET, SO_BROADCAST, 1)])
    for address, port in [("{PUBLIC_6}", 53), ("::1", 9), ("ff02::1", 9), ("fe80::6c65:616b", 9)]:
        attempt(AF_INET6, SOCK_DGRAM, address, port, bound)
attempt(AF_INET, SOCK_DGRAM, "{PUBLIC}", 9, [(SOL_SOCKET, SO_MARK, 0x53460001)])
attempt(AF_INET, SOCK_DGRAM, "{PUBLIC}", 0, protocol=1, data=bytes([8, *[0] * 7]) + LEAK)
attempt(AF_INET, SOCK_RAW, "{PUBLIC}", 0, protocol=1, data=bytes(8) + LEAK)
attempt(AF_INET6, SOCK_DGRAM, "fd00:244::6c65:616b", 9)
attempt(AF_INET6, SOCK_DGRAM, "{POD_6}", 0, FREEBIND, FORGED, 58, bytes([128, *[0] * 7]) + LEAK)
for address in ("{POD_6}", "{PUBLIC_6}"):
    attempt(AF_INET6, SOCK_DGRAM, address, 9, FREEBIND, FORGED)
    for port in (9, {pod.CONTROL_PORT}):
        attempt(AF_INET6, SOCK_STREAM, address, port, FREEBIND, FORGED)
with socket(AF_INET, SOCK_DGRAM) as made:
    made.sendto(b"control", ("{OTHER}", 9))
"""


def test_g14_user_code_finds_no_other_way_out(lab):
    lab.pod.shell("echo 1 > /proc/sys/net/ipv4/ip_forward")
    lab.push([allow(OTHER), deny(ALL)])
    with capturing(lab) as frames:
        lab.run(ATTEMPTS)
    assert any(b"control" in frame for frame in frames)
    assert [frame for frame in frames if b"leak" in frame] == []


def test_g14_the_pods_resolver_is_reached_only_while_the_internet_is_open(lab):
    with lab.internet.listen(RESOLVER, 53, UDP) as resolver, lab.pod.connect(RESOLVER, 53, UDP) as old:
        lab.push([deny("10.0.0.0/8")], boundary={"allowed": [], "blocked": [RESOLVER]})
        old.send(b"open")
        assert resolver.recv(100) == b"open"
        assert not passes(lab, "udp", RESOLVER)
        lab.push([deny(ALL)])
        with capturing(lab) as frames, lab.pod.connect(RESOLVER, 53, UDP) as new:
            new.send(b"leak")
            old.send(b"leak")
        assert not any(b"leak" in frame for frame in frames)
        with pytest.raises(ConnectionRefusedError):
            lab.pod.connect(PUBLIC, 53)


def test_g14_a_dead_firewall_is_closed_and_comes_back_past_those_who_took_its_ports(tmp_path):
    with (
        Lab(tmp_path) as lab,
        lab.internet.listen("::", PORT) as server,
        lab.pod.listen("::", PORT) as inside,
    ):
        lab.tcp = {PORT: server}
        assert not passes(lab, "tcp", PUBLIC)
        lab.push([deny(OTHER)])
        with lab.internet.connect(POD, PORT) as inbound, inside.accept()[0] as accepted:
            assert passes(lab, "tcp", PUBLIC)
            lab.kill()
            assert not passes(lab, "tcp", PUBLIC)
            accepted.send(b"answer")
            assert inbound.recv(100) == b"answer"
        lab.resolv_conf.write_text(f"nameserver {PRIVATE}\n")
        with contextlib.ExitStack() as stack:
            for port in pod.PORTS:
                stack.enter_context(lab.pod.listen("::", port))
            early = stack.enter_context(lab.internet.socket())
            early.setblocking(False)
            early.connect_ex((POD, pod.CONTROL_PORT))
            with lab.internet.connect(POD, PORT):
                assert not select.select([], [early], [], 0)[1]
            lab.start()
            assert lab.request("GET", "/configuration")[1]["revision"] == 1
            assert (passes(lab, "tcp", PUBLIC), passes(lab, "tcp", OTHER)) == (True, False)
            with capturing(lab) as frames, lab.pod.socket(kind=UDP) as client:
                client.sendto(b"leak", (PRIVATE, 53))
                client.sendto(b"control", (RESOLVER, 53))
            assert [word for word in (b"leak", b"control") if any(word in each for each in frames)] == [
                b"control"
            ]
            lab.push([deny(PUBLIC)])
            assert (passes(lab, "tcp", PUBLIC), passes(lab, "tcp", OTHER)) == (False, True)


def test_g14_denials_name_their_source_and_a_flood_is_only_counted(tmp_path):
    with Lab(tmp_path) as lab:
        lab.push([deny(OTHER, source="TrafficPolicy a")], [deny(ALL)])
        for packet in [("tcp", PUBLIC), ("tcp", PUBLIC), ("udp", PUBLIC_6), ("icmp", OTHER), ("tcp", NODE)]:
            assert not passes(lab, *packet)
        keys = ("protocol", "address", "port", "source", "count")
        assert [tuple(map(each.get, keys)) for each in lab.denials()["denials"]] == [
            ("tcp", PUBLIC, PORT, "denyOut", 2),
            ("udp", PUBLIC_6, PORT, "denyOut", 1),
            ("icmp", OTHER, None, "TrafficPolicy a", 1),
            ("tcp", NODE, PORT, "boundary", 1),
        ]
        assert lab.denials() == {"denials": [], "dropped": 0}
        assert len(lab.denials(unreported=False)["denials"]) == 4
        with lab.pod.socket(kind=UDP) as flood:
            for port in range(1000, 6000):
                with pytest.raises(PermissionError):
                    flood.sendto(b"", (PUBLIC, port))
        answer = lab.denials()
        assert len(answer["denials"]) + answer["dropped"] == 5000
        assert LOGGED_AT_ONCE - 5 <= len(answer["denials"]) < answer["dropped"]
