"""The parts of the local stack that need no servers."""

import os
import socket
import subprocess
import sys
from ipaddress import IPv4Network
from itertools import combinations
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sandfleet.cli.local.dev import app
from sandfleet.devstack import Stack, StackError, StackOptions, addresses, programs
from sandfleet.devstack.node.environment import ConfigError, expand
from sandfleet.devstack.node.images import can_pull
from sandfleet.devstack.node.pod_ips import PodIps
from sandfleet.devstack.node.simulated_status import needs_report, next_status
from sandfleet.devstack.node.status import condition_is_true, needs_deleting
from sandfleet.devstack.node.volumes import Mount, link_into, make_source, mount_path
from sandfleet.devstack.processes import Process, ProcessTable, inherited_env
from sandfleet.devstack.state import STATE_FILE, State
from sandfleet.kube import Json


def test_no_slot_overlaps_the_ephemeral_ports() -> None:
    ephemeral = range(15_000, 61_000)
    slots = addresses.slots_outside(ephemeral)
    assert slots
    assert not any(port in ephemeral for slot in slots for port in addresses.slot_ports(slot))


def test_no_two_clusters_share_a_pod_address() -> None:
    slots, clusters = (0, 1, addresses.SLOTS - 1), range(addresses.MAX_MEMBERS + 1)
    networks = [addresses.pod_network(slot, cluster) for slot in slots for cluster in clusters]
    assert all(network.is_loopback for network in networks)
    assert not any(one.overlaps(other) for one, other in combinations(networks, 2))


def test_a_held_slot_cannot_be_taken() -> None:
    slot, holder = addresses.take_free_slot()
    with holder:
        assert addresses.hold_slot(slot) is None


def test_a_pod_address_is_reused_last() -> None:
    ips = PodIps(IPv4Network("127.64.0.0/29"))
    ips.adopt("old", "127.64.0.1")
    assert ips.assign("new") == ips.assign("new") == "127.64.0.2"
    ips.release("old")
    assert [ips.assign(str(number)) for number in range(6)][-2:] == ["127.64.0.1", None]


def test_a_pid_that_was_reused_is_left_alone(tmp_path: Path) -> None:
    (tmp_path / "pids").mkdir()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        (tmp_path / "pids/nats.identity").write_text(str(Process(stranger.pid, "an-earlier-start")))
        table = ProcessTable(tmp_path)
        assert table.running() == []
        table.stop(["nats"], grace_seconds=0)
        table.kill_all()
        assert stranger.poll() is None


def test_another_stacks_variables_are_not_inherited(monkeypatch: pytest.MonkeyPatch) -> None:
    foreign = {"NATS_URL", "KUBECONFIG", "SANDFLEET_GATEWAY_URL", "KUBERNETES_SERVICE_HOST"}
    for name in foreign:
        monkeypatch.setenv(name, "elsewhere")
    assert not foreign & inherited_env().keys()
    assert "PATH" in inherited_env()


@pytest.mark.parametrize(
    ("output", "taken"),
    [("v1.34.3", True), ("v1.29.0", False), ("v1.34.4-dispatcher", False), ("broken", False)],
)
def test_only_a_supported_program_is_taken_from_path(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, output: str, taken: bool
) -> None:
    (tmp_path / "kubectl").write_text(f"#!/bin/sh\necho Client Version: {output}\n")
    (tmp_path / "kubectl").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert bool(programs.on_path(programs.KUBECTL)) == taken


def test_a_directory_that_is_not_a_stacks_is_never_wiped(tmp_path: Path) -> None:
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/precious").touch()
    with pytest.raises(StackError, match="not a stack's directory"):
        Stack(tmp_path).up()
    assert not Stack(tmp_path).down()
    assert (tmp_path / "logs/precious").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [(StackOptions(members=99), "from 0 to 8"), (StackOptions(services=["clamer"]), "no service 'clamer'")],
)
def test_bad_options_are_refused_before_anything_is_made(
    tmp_path: Path, options: StackOptions, message: str
) -> None:
    with pytest.raises(StackError, match=message):
        Stack(tmp_path / "new").up(options)
    assert not (tmp_path / "new").exists()


@pytest.fixture
def earlier(tmp_path: Path) -> State:
    """A stack with one member that has run here, and left a file."""
    slot, holder = addresses.take_free_slot()
    holder.close()
    state = State(
        slot=slot,
        node="process",
        clusters=["hub", "member-1"],
        settings={},
        external_nats_url=None,
        owner=None,
    )
    state.admin_tokens["hub"] = "token"
    state.port("nats")
    state.save(tmp_path)
    (tmp_path / "nats").mkdir()
    (tmp_path / "nats/precious").touch()
    return state


def test_what_cannot_carry_on_with_the_earlier_stack_is_refused(tmp_path: Path, earlier: State) -> None:
    def refuses(cause: str, **options) -> None:
        with pytest.raises(StackError, match=f"{cause}.*--fresh"):
            Stack(tmp_path).up(StackOptions(services=[], owner_pid=os.getpid(), **options))
        assert (tmp_path / "nats/precious").exists()

    refuses("has the process node", node="simulated")
    refuses("has --members 1", members=0)
    for port in (addresses.slot_ports(earlier.slot)[0], earlier.port("nats")):
        with socket.create_server((addresses.LOOPBACK, port)):
            refuses(f"needs port {port}")
    (tmp_path / STATE_FILE).write_text("{")
    refuses("is damaged")


def test_fresh_deletes_the_earlier_stack(
    tmp_path: Path, earlier: State, monkeypatch: pytest.MonkeyPatch
) -> None:
    # An etcd that exits ends `up` soon after the deletion.
    (programs_folder := tmp_path / "programs").mkdir()
    (programs_folder / "etcd").write_text("#!/bin/sh\necho etcd Version: 3.5.0\n")
    (programs_folder / "etcd").chmod(0o700)
    monkeypatch.setenv("PATH", f"{programs_folder}:{os.environ['PATH']}")

    result = CliRunner().invoke(app, ["up", "--fresh", "--node", "simulated", "--dir", str(tmp_path)])

    assert "hub-etcd exited" in result.output
    assert not (tmp_path / "nats/precious").exists()


def test_other_systems_are_pointed_to_docker_compose(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(StackError, match=r"docker-compose\.yml"):
        Stack()


def test_the_command_says_when_there_is_no_stack(tmp_path: Path) -> None:
    result = CliRunner().invoke(app, ["start", "nats", "--dir", str(tmp_path)])
    assert result.exit_code == 1
    assert "there is no stack" in result.output


@pytest.mark.parametrize(
    ("text", "expanded"),
    [("$(A)-$(A)", "1-1"), ("$(B)", "$(B)"), ("$$(A)", "$(A)"), ("$$$(A)", "$1"), ("$A $(A", "$A $(A")],
)
def test_references_expand_as_in_kubernetes(text: str, expanded: str) -> None:
    assert expand(text, {"A": "1"}) == expanded


def reported_pod(**spec: object) -> Json:
    containers = [{"name": "main", "image": "a:1"}, {"name": "helper", "image": "b:1"}]
    pod: Json = {"metadata": {"uid": "1"}, "spec": {"containers": containers, **spec}}
    pod["status"] = {"phase": "Pending"}
    assert needs_report(pod)
    pod["status"] = next_status(pod, "127.64.0.1")
    return pod


def test_the_simulated_node_reports_once_and_leaves_later_changes_alone() -> None:
    pod = reported_pod()
    assert pod["status"]["phase"] == "Running"
    assert condition_is_true(pod, "Ready")
    for change in ({}, {"conditions": []}, {"phase": "Failed"}, {"phase": "Pending"}):
        assert not needs_report({**pod, "status": pod["status"] | change})


def test_the_simulated_node_restarts_only_the_container_whose_image_changed() -> None:
    pod = reported_pod()
    pod["spec"]["containers"][0]["image"] = "a:2"
    assert needs_report(pod)
    statuses = next_status(pod, "127.64.0.1")["containerStatuses"]
    assert [(each["image"], each["restartCount"]) for each in statuses] == [("a:2", 1), ("b:1", 0)]


def test_the_simulated_node_leaves_alone_a_pull_failure_that_someone_else_set() -> None:
    pod = reported_pod()
    waiting = {"reason": "ErrImagePull", "message": 'failed to pull image "a:0"'}
    pod["status"]["containerStatuses"][0]["state"] = {"waiting": waiting}
    assert not needs_report(pod)


def test_the_simulated_node_reports_a_failed_pull_once() -> None:
    pod = reported_pod()
    pod["spec"]["containers"][0]["image"] = "registry.invalid/a:2"
    assert needs_report(pod)
    assert not needs_report(pod | {"status": next_status(pod, "127.64.0.1")})


@pytest.mark.parametrize("image", ["app.invalid:1", "host/app.invalid", "a.invalid.example/app"])
def test_only_the_end_of_the_registrys_host_makes_an_image_unpullable(image: str) -> None:
    assert can_pull(image)


def test_an_unmet_readiness_gate_keeps_a_pod_unready() -> None:
    pod = reported_pod(readinessGates=[{"conditionType": "example.com/open"}])
    assert condition_is_true(pod, "ContainersReady")
    assert not condition_is_true(pod, "Ready")


@pytest.mark.parametrize("path", ["/", "//", ".", "..", "/data/../../up"])
def test_a_mount_path_stays_below_the_root(path: str) -> None:
    with pytest.raises(ConfigError):
        mount_path(path)


@pytest.mark.parametrize("sub_path", ["..", "a/../../beside", "link", "link/new", "{beside}/new"])
def test_a_sub_path_stays_inside_its_volume(tmp_path: Path, sub_path: str) -> None:
    volume, beside = tmp_path / "volume", tmp_path / "beside"
    make_source(volume, "")
    (volume / "link").symlink_to(beside)
    with pytest.raises(ConfigError):
        make_source(volume, sub_path.format(beside=beside))
    assert not beside.exists()


def test_links_neither_leave_the_home_nor_replace_its_files(tmp_path: Path) -> None:
    home, beside, volume = (make_source(tmp_path, name) for name in ("home", "beside", "volume"))
    (home / "away").symlink_to(beside)
    (home / "taken").write_text("mine")
    link_into(home, [Mount(volume, mount_path(path)) for path in ("/away/data", "/taken", "//free/data")])

    assert not list(beside.iterdir())
    assert (home / "taken").read_text() == "mine"
    assert (home / "free/data").readlink() == volume


@pytest.mark.parametrize(
    ("fields", "now", "expected"),
    [
        ({"deletionGracePeriodSeconds": 5}, 60, True),
        ({"deletionGracePeriodSeconds": 0}, 61, False),
        ({"deletionGracePeriodSeconds": 0}, 65, True),
        ({"deletionGracePeriodSeconds": 0, "finalizers": ["example.com/hold"]}, 65, False),
    ],
)
def test_a_node_repeats_a_deletion_that_the_api_server_left_half_done(fields, now, expected):
    assert needs_deleting({"deletionTimestamp": "1970-01-01T00:01:00Z", **fields}, now) is expected
