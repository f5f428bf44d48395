"""The firewall's control port."""

import asyncio
import contextlib
import json
import select
import subprocess
import sys
from pathlib import Path
from unittest.mock import ANY

import pytest

from sandfleet.egress import pod
from sandfleet.egress.caller import FirewallConnection
from sandfleet.egress.encryption import encrypt
from sandfleet.egress.wire import CONFIGURATION_PATH, DENIALS_PATH, MAX_PUSH_BYTES, READY_PATH
from sandfleet.envd.signing import Signer
from sandfleet.firewall.control.http import MAX_CONNECTIONS
from tests.support.firewall_lab import (
    OTHER,
    POD,
    POD_UID,
    PUBLIC,
    SEED,
    Keyring,
    Lab,
    allow,
    answer_of,
    configuration_of,
    deny,
)
from tests.support.waiting import eventually

PORT = 8000


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab, lab.internet.listen("::", PORT):
        waiting = lab.send("GET", READY_PATH)
        assert lab.request("GET", CONFIGURATION_PATH) == (
            200,
            {"podUid": POD_UID, "publicKey": ANY, "revision": 0, "stamp": {}},
        )
        assert not select.select([waiting.sock], [], [], 0)[0]
        assert not is_open(lab)
        lab.push()
        assert answer_of(waiting)[0] == 200
        yield lab


def is_open(lab):
    with contextlib.suppress(ConnectionRefusedError), lab.pod.connect(PUBLIC, PORT):
        return True
    return False


def put(lab, *chains, stamp=None, replaces=None, **options):
    push = {"configuration": configuration_of(*chains), "stamp": stamp or {}}
    return lab.request(
        "PUT", CONFIGURATION_PATH, push | ({"replaces": replaces} if replaces else {}), **options
    )


def test_g14_only_a_signed_push_for_this_pod_is_taken(lab):
    lab.push([deny()])
    for options in ({"signer": False}, {"signer": Signer(Keyring(b"x"))}, {"pod_uid": "another"}):
        assert put(lab, **options)[0] == 401
        assert lab.request("POST", DENIALS_PATH, {"unreported": True, "waitSeconds": 0}, **options)[0] == 401
    assert not is_open(lab)
    assert put(lab)[0] == 200
    assert is_open(lab)


async def test_g14_a_push_crosses_the_network_encrypted_for_one_firewall_process(lab, monkeypatch):
    lab.push([deny()])
    push = {"configuration": configuration_of(headers={"a.test": {"X-Key": "s3cr3t"}}), "stamp": {}}
    reader, writer = await asyncio.open_connection(sock=lab.internet.connect(POD, pod.CONTROL_PORT))
    sent, write = [], writer.write
    monkeypatch.setattr(writer, "write", lambda data: (sent.append(data), write(data)))
    with contextlib.closing(writer):
        firewall = FirewallConnection(reader, writer, POD_UID)
        await firewall.read_status()
        assert await firewall.push(lab.signer, push)
    assert is_open(lab)
    assert b"s3cr3t" not in sent[-1] and SEED.encode() not in sent[-1]

    lab.push([deny()])
    lab.kill()
    lab.start()
    for body in (sent[-1].partition(b"\r\n\r\n")[2], json.dumps(push).encode(), b""):
        code, answer = lab.request("PUT", CONFIGURATION_PATH, body)
        assert (code, "not encrypted to this firewall" in answer["message"]) == (400, True)
    assert not is_open(lab)


def test_an_idle_firewall_has_not_loaded_what_only_the_proxy_needs(lab):
    lab.push([allow(domains=["a.test"]), deny()], headers={"a.test": {"X-Key": "k"}})
    mapped = Path(f"/proc/{lab.firewall.pid}/maps").read_text()
    assert "libnftables" in mapped and "libssl" not in mapped and "libcrypto" not in mapped


def test_g14_an_older_push_never_undoes_a_newer_one(lab):
    lab.push()
    code, status = put(lab, [deny()], stamp={"a": 2, "b": 2})
    assert code == 200
    for stamp in ({"a": 1, "b": 3}, {"a": 3}):
        assert put(lab, stamp=stamp) == (409, status)
    assert put(lab, stamp={"a": 3, "b": 3}, replaces=status["revision"] - 1) == (409, status)
    assert not is_open(lab)
    assert put(lab, stamp={"a": 1}, replaces=status["revision"])[0] == 200
    assert is_open(lab)
    assert put(lab, [deny()], stamp={"a": 1, "c": 0})[0] == 200


def test_g14_a_malformed_push_is_named_and_changes_nothing(lab):
    lab.push([deny()])
    before = lab.request("GET", CONFIGURATION_PATH), (lab.state / "configuration.json").read_bytes()
    for rule, words in [
        (allow("1.2.3.4 accept; flush ruleset"), "is not an address"),
        (allow("1.2.3.4/33"), "is not a range"),
        (allow(ports=[{"protocol": "tcp", "first": "1 accept"}]), "ports run"),
        (allow(ports=[{"protocol": "gre"}]), "a protocol"),
        (deny(domains=["a.test"]), "not denied"),
        ({"action": "allow"}, "'source' is missing"),
        (allow(4), "wrong type"),
    ]:
        code, answer = put(lab, [rule])
        assert (code, words in answer["message"]) == (400, True), answer
    assert lab.request("PUT", CONFIGURATION_PATH, encrypt(b"{", before[0][1]["publicKey"]))[0] == 400
    assert lab.request("PUT", CONFIGURATION_PATH, bytes(MAX_PUSH_BYTES + 1))[0] == 413
    assert (lab.request("GET", CONFIGURATION_PATH), (lab.state / "configuration.json").read_bytes()) == before
    assert not is_open(lab)


async def test_one_caller_waits_for_denials_and_one_who_left_takes_none(lab):
    def refuses_to_wait():
        return lab.request("POST", DENIALS_PATH, query | {"waitSeconds": 0.001})[0] == 409

    query = {"unreported": True, "waitSeconds": 100}
    lab.push([deny()])
    lab.denials()
    with contextlib.closing(lab.send("POST", DENIALS_PATH, query)):
        await eventually(refuses_to_wait)
    await eventually(lambda: not refuses_to_wait())
    waiting = lab.send("POST", DENIALS_PATH, query)
    assert not is_open(lab)
    assert [each["address"] for each in answer_of(waiting)[1]["denials"]] == [PUBLIC]


def test_g14_neither_the_sandbox_nor_a_neighbour_keeps_a_push_out(lab):
    for address, port in [
        (POD, pod.CONTROL_PORT),
        *((host, each) for host in ("127.0.0.1", "::1") for each in pod.PORTS),
    ]:
        with pytest.raises(ConnectionRefusedError):
            lab.pod.connect(address, port)
    with contextlib.ExitStack() as stack:
        claimer = stack.enter_context(lab.internet.connect(POD, pod.CONTROL_PORT))
        held = []
        for index in range(3 * MAX_CONNECTIONS):
            held.append(neighbour := stack.enter_context(lab.internet.socket()))
            neighbour.bind((OTHER, 0))
            neighbour.connect((POD, pod.CONTROL_PORT))
            head = b"PUT /configuration HTTP/1.1\r\nHost: a\r\nContent-Length: 1000000\r\n\r\n"
            with contextlib.suppress(ConnectionError):
                neighbour.sendall([b"", b"\0\xff\r\n\r\n", head + bytes(300_000)][index % 3])
        lab.push([deny()])
        assert not is_open(lab)
        assert len(select.select(held, [], [], 0)[0]) >= 2 * MAX_CONNECTIONS
        claimer.send(b"GET /ready HTTP/1.1\r\nHost: a\r\n\r\n")
        assert claimer.recv(100).startswith(b"HTTP/1.1 200")


def test_it_says_why_it_cannot_start(lab):
    def last_line(*prefix, arguments=(), **variables):
        command = [*lab.pod.enter, "unshare", "--net", *prefix, sys.executable, "-m", "sandfleet.firewall"]
        done = subprocess.run(
            [*command, *arguments], env=lab.variables | variables, capture_output=True, text=True
        )
        assert bool(done.returncode) == bool(done.stderr)
        return done.stderr.strip().rpartition("\n")[2]

    assert "NET_ADMIN" in last_line("setpriv", "--bounding-set=-all", arguments=["--check"])
    assert pod.PUBLIC_KEYS_VARIABLE in last_line(**{pod.PUBLIC_KEYS_VARIABLE: "nonsense"})


def test_a_check_closes_nothing(lab):
    command = [*lab.internet.enter, sys.executable, "-m", "sandfleet.firewall", "--check"]
    subprocess.run(command, env=lab.variables, check=True)
    assert lab.request("GET", READY_PATH)[0] == 200
