"""The agent's decisions that depend on a kind of machine that the tests may not be on."""

import os
import pwd
from pathlib import Path

import pytest

from sandfleet.agent.files.watcher import is_network_mount
from sandfleet.agent.http.errors import Failure
from sandfleet.agent.system.usage import Usage, read_usage
from sandfleet.agent.system.users import Users

ROOT = pwd.struct_passwd(("root", "", 0, 0, "", "/root", ""))
USER = pwd.struct_passwd(("user", "", 1000, 1000, "", "/home/user", ""))
APP = pwd.struct_passwd(("app", "", 500, 500, "", "/app", ""))


def users_of(monkeypatch, uid, *accounts):
    monkeypatch.setenv("HOME", "/from/env")
    monkeypatch.setattr(os, "geteuid", lambda: uid)
    monkeypatch.setattr(pwd, "getpwnam", {account.pw_name: account for account in accounts}.__getitem__)
    monkeypatch.setattr(pwd, "getpwuid", {account.pw_uid: account for account in accounts}.__getitem__)
    return Users(None)


@pytest.mark.parametrize(
    ("uid", "accounts", "expected"),
    [
        (0, [ROOT, USER], (1000, "/home/user")),
        (0, [ROOT], (0, "/from/env")),
        (500, [ROOT, USER, APP], (500, "/from/env")),
        (12345, [ROOT, USER], (12345, "/from/env")),
    ],
)
def test_the_default_user_is_user_if_the_agent_can_be_that_and_else_its_own(
    monkeypatch, uid, accounts, expected
):
    users = users_of(monkeypatch, uid, *accounts)
    assert (users.default.uid, str(users.default.home)) == expected
    assert users.named("user") == users.named("") == users.default


def test_an_agent_that_is_not_root_refuses_to_act_as_root(monkeypatch):
    with pytest.raises(Failure, match="not root, so it cannot act as 'root'"):
        users_of(monkeypatch, 500, ROOT, APP).named("root")


def test_usage_is_the_containers_where_it_has_a_cgroup(tmp_path):
    files = {
        "cpu.max": "50000 100000",
        "cpu.stat": "usage_usec 2500000\nuser_usec 1",
        "memory.max": "1000",
        "memory.current": "700",
        "memory.stat": "anon 400\nfile 200",
    }
    machine = read_usage(tmp_path)
    for name, text in files.items():
        Path(tmp_path, name).write_text(text + "\n")
    assert read_usage(tmp_path) == Usage(0.5, 2.5, memory_used=500, memory_total=1000, memory_cache=200)
    (tmp_path / "memory.max").write_text("max\n")
    assert read_usage(tmp_path).memory_total == machine.memory_total


def test_network_mounts_are_told_from_local_ones():
    mountinfo = (
        "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
        "2 1 0:50 / /a rw shared:1 - nfs4 server:/ rw\n"
        "3 1 0:51 / /b rw - fuse.s3fs s3fs rw\n"
    )
    devices = [os.makedev(8, 1), os.makedev(0, 50), os.makedev(0, 51)]
    assert [is_network_mount(device, mountinfo) for device in devices] == [False, True, True]
