"""The decisions around CRIU that need no node. tests/e2e/test_criu.py has the rest."""

import copy
import sys
from pathlib import Path

import pytest
import yaml

from sandfleet.agent.snapshots.criu.obstacles import is_in_next_pod, pinned_sockets
from sandfleet.agent.snapshots.criu.program import PIDS_FOR_CRIU, causes_in, has_room_after
from sandfleet.resources.sandboxes.templates import InvalidSpec, template_of

EXAMPLE = yaml.safe_load((Path(__file__).parents[2] / "deploy/examples/criu-pool.yaml").read_text())["spec"]
DATA = {"volumeMounts": [{"name": "data", "mountPath": "/data", "readOnly": True}]}


def pool(pod=None, container=None, **fields):
    spec = copy.deepcopy(EXAMPLE) | fields
    spec["template"]["spec"] |= pod or {}
    spec["template"]["spec"]["containers"][0] |= container or {}
    return spec


def capabilities(**lists):
    return {"securityContext": {"capabilities": lists}}


def limits(amounts):
    return {"resources": {"limits": amounts}}


@pytest.mark.parametrize(
    "spec",
    [
        pool(),
        pool(container=capabilities(add=["ALL"])),
        pool(container=limits({"memory": "2Gi", "ephemeral-storage": "3G"})),
        pool({"volumes": [{"name": "data", "configMap": {}}]}, DATA),
        pool({"hostUsers": True}, agent={"criu": False}),
    ],
)
def test_a_pool_that_grants_what_criu_needs_is_accepted(spec):
    assert template_of(spec, None).agent == spec["agent"]


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        (pool({"hostUsers": None}), "hostUsers: false"),
        (pool({"securityContext": {"runAsUser": 0}}), "Unconfined"),
        (
            pool({"securityContext": "root"}, {"securityContext": [], "volumeMounts": 1}),
            "runAsUser: 0.*a list",
        ),
        (pool(container={"securityContext": {"seccompProfile": {"type": "RuntimeDefault"}}}), "Unconfined"),
        (pool(container={"securityContext": {"runAsUser": 1000}}), "runAsUser: 0"),
        (
            pool(container=capabilities(add=["SYS_ADMIN", "SYS_PTRACE"])),
            "capabilities SYS_RESOURCE, SYS_TIME$",
        ),
        (pool(container=capabilities(add=["ALL"], drop=["SETPCAP"])), "capabilities SETPCAP$"),
        (pool(container=capabilities(add=["SYS_ADMIN"], drop=["ALL"])), "SYS_TIME, CHOWN"),
        (pool(container=limits({"memory": "2Gi", "ephemeral-storage": "2G"})), "above its memory limit"),
        (pool(container=limits({"ephemeral-storage": "9Gi"})), "above its memory limit"),
        (pool({"shareProcessNamespace": True}), "shareProcessNamespace"),
        (pool(container={"livenessProbe": {"exec": {}}, "tty": True}), "no tty; no livenessProbe"),
        (pool({"volumes": [{"name": "data", "nfs": {}}]}, DATA), "read-only mount of data"),
        (
            pool(
                {"volumes": [{"name": "data", "persistentVolumeClaim": {"readOnly": True}}]},
                {"volumeMounts": [{"name": "data", "mountPath": "/data"}]},
            ),
            "read-only mount of data",
        ),
        (pool({"volumes": [{"name": "sandfleet-criu"}]}), "for itself"),
        (pool(runtimes=[{"name": "agent-runtime"}]), "starts the agent itself"),
    ],
)
def test_a_pool_that_does_not_is_told_what_it_lacks(spec, named):
    with pytest.raises(InvalidSpec, match=f"spec.agent.criu needs .*{named}"):
        template_of(spec, None)


@pytest.mark.skipif(sys.byteorder != "little", reason="the tables are in the machine's byte order")
def test_only_sockets_that_would_be_bound_to_the_old_address_are_obstacles():
    def table(*rows):
        lines = (f"0: {local} 0:0 {state} 0:0 0:0 0 0 0 {inode}" for inode, (local, state) in enumerate(rows))
        return "\n".join(["heading", *lines])

    rows = ("00000000:1F40", "0A"), ("0200007F:1F40", "0A"), ("0500F40A:1F40", "0A"), ("0500F40A:0035", "01")
    listener = {"socket:[2]": "10.244.0.5 port 8000"}
    assert pinned_sockets("tcp", table(*rows)) == listener
    assert pinned_sockets("udp", table(*rows)) == listener | {"socket:[3]": "10.244.0.5 port 53"}
    addresses = (
        "0" * 32,
        "0" * 24 + "01000000",
        "0" * 16 + "FFFF00000100007F",
        "000000FD" + "0" * 16 + "05000000",
    )
    rows = ((f"{address}:0050", "0A") for address in addresses)
    assert pinned_sockets("tcp6", table(*rows)) == {"socket:[3]": "fd00::5 port 80"}


def test_an_open_file_must_be_one_that_the_next_pod_has():
    mounts, saved = {"/", "/dev", "/dev/shm", "/etc/hosts", "/data", "/data/nfs"}, {"/", "/data"}
    there = (
        "/",
        "/etc/hosts2",
        "/data/nfs2/a",
        "/dev/null",
        "/dev/pts/3",
        "/dev/shm/a",
        "/dev/zero (deleted)",
    )
    missing = ("/etc/hosts", "/data/nfs", "/data/nfs/a", "/dev/mine", "/dev/nullx")

    assert tuple(path for path in there + missing if is_in_next_pod(path, mounts, saved)) == there


def test_criu_is_started_where_it_takes_no_pid_that_it_must_restore():
    taken = {1, 7, 300}
    starts = [pid for pid in range(1, 302) if has_room_after(pid, taken)]

    assert starts == [*range(7, 300 - PIDS_FOR_CRIU), 300, 301]


def test_a_failure_is_told_by_the_first_errors_that_matter():
    log = """Warn  (criu/kerndat.c:1): No cache
Error (criu/util.c:2): rlimit: Can't setup RLIMIT_NOFILE for self: Operation not permitted
    11: Error (criu/files-reg.c:3): Can't open file data/x
Error (criu/cr-restore.c:4): Restoring FAILED.
"""
    assert causes_in(log) == "Can't open file data/x; Restoring FAILED."
    assert causes_in("sh: /opt/criu/criu: not found\n") == "sh: /opt/criu/criu: not found"
