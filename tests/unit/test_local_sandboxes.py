"""What the process node decides for a sandbox, and the Python that it gives one."""

import asyncio
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from sandfleet.devstack import Stack, StackError, StackOptions
from sandfleet.devstack.node.sandbox import base_layer, installs
from sandfleet.devstack.node.sandbox.base_layer import copy_public, with_entries
from sandfleet.devstack.node.sandbox.network import DNS_ADDRESS, HOST_ADDRESS, host_ports, resolver_config
from sandfleet.devstack.programs import parse_version


@pytest.mark.parametrize(
    ("ports", "cause"), [([0], "not 0"), ([65536], "not 65536"), (range(1, 66), "at most 64")]
)
def test_bad_host_ports_are_refused_before_anything_starts(tmp_path, ports, cause):
    with pytest.raises(StackError, match=cause):
        Stack(tmp_path).up(StackOptions(host_ports=ports))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("output", ["pasta 2025_05_03.587980c", "pasta 0.0~git20250503.587980c-2"])
def test_the_version_of_pasta_is_its_date(output):
    assert parse_version(output) == (2025, 5, 3)


def test_resolvers_on_the_machines_loopback_are_left_to_pasta():
    machines = "nameserver 127.0.0.53\nnameserver ::1\nnameserver 192.0.2.1\nsearch example.test"
    assert (
        resolver_config(machines) == f"nameserver {DNS_ADDRESS}\nnameserver 192.0.2.1\nsearch example.test\n"
    )


async def test_connections_to_a_host_port_end_with_the_sandbox():
    async def new_socket(family):
        return socket.socket(family)

    accepted = asyncio.Queue()
    async with await asyncio.start_server(lambda *pair: accepted.put_nowait(pair), "127.0.0.1") as server:
        port = server.sockets[0].getsockname()[1]
        async with host_ports(SimpleNamespace(new_socket=new_socket), [port]):
            _, client = await asyncio.open_connection(HOST_ADDRESS, port)
            client.write(b"hello")
            reader, writer = await asyncio.wait_for(accepted.get(), 30)
            assert await reader.readexactly(5) == b"hello"
        try:
            assert await asyncio.wait_for(reader.read(), 30) == b""
        finally:
            client.close()
            writer.close()


def test_the_user_replaces_accounts_with_its_name_or_number():
    machines = "root:x:0:0\nalice:x:1000:1000\nuser:x:1001:1000\n"
    assert with_entries(machines, ["user:x:1000:1000"]) == "root:x:0:0\nuser:x:1000:1000\n"


def test_the_copy_of_etc_leaves_out_what_is_private_and_keeps_what_is_there(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    for directory in (source, target):
        directory.mkdir()
    for name, mode in (("public", 0o644), ("private", 0o640), ("edited", 0o644)):
        (source / name).write_text("machine")
        (source / name).chmod(mode)
    (target / "edited").write_text("sandbox")

    copy_public(source, target)
    assert {path.name: path.read_text() for path in target.iterdir()} == {
        "public": "machine",
        "edited": "sandbox",
    }


def test_a_stack_without_pip_still_gives_sandboxes_one(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(installs, "find_spec", lambda _: None)
        patch.setattr(sys, "path", [])
        installs.make_environment(tmp_path)
    version = subprocess.check_output([tmp_path / "bin/python", "-m", "pip", "--version"], text=True)
    assert ".whl/pip" in version


def test_the_developers_own_profile_is_hidden_from_a_sandboxs_root(tmp_path, monkeypatch):
    home, base = tmp_path / "root", tmp_path / "base"
    home.mkdir()
    (home / ".profile").write_text("PATH=/mine")
    monkeypatch.setattr(base_layer, "ROOT_HOME", home)
    monkeypatch.setattr(base_layer, "OVERLAYS", {home: 1})

    base_layer.build(base)

    assert {each.name: each.read_text() for each in base_layer.below(base, home).iterdir()} == {
        ".profile": ""
    }
