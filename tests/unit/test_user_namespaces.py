"""What a Pod with `hostUsers: false` is told, and what is said where it cannot have a user namespace."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from sandfleet.agent import main
from sandfleet.agent.http.errors import Failure
from sandfleet.agent.system import root
from sandfleet.agent.system.users import User
from sandfleet.cli.observe.doctor import pool_problems
from sandfleet.envd.user_namespace import CONFINED_BY_VARIABLE, UNAVAILABLE
from sandfleet.kube import Key
from sandfleet.pod_keeper import user_namespaces
from sandfleet.pod_keeper.agent import containers_with_agent
from sandfleet.resources.sandboxes.confinement import dropped_fields
from sandfleet.resources.sandboxes.templates import template_of

USER = User("user", os.geteuid() + 1, 1000, Path("/nonexistent"))
HOST_MAP, POD_MAP = "         0          0 4294967295\n", "         0    2752512      65536\n"


@pytest.fixture
def has_sudo(tmp_path, monkeypatch):
    def start(uid_map, confined_by):
        monkeypatch.setattr(root, "UID_MAP", tmp_path / "uid_map")
        root.UID_MAP.write_text(uid_map)
        root.set_up_user(USER, str(tmp_path / "rule"), confined_by)
        return (tmp_path / "rule").exists()

    return start


def test_sudo_takes_the_pods_word_and_a_rule_from_an_earlier_start_does_not_count(has_sudo):
    assert has_sudo(POD_MAP, "user-namespace")
    assert not has_sudo(HOST_MAP, None)
    assert has_sudo(HOST_MAP, "runtime")
    assert not has_sudo(POD_MAP, None)  # The node may itself be in a user namespace.


def test_the_stock_agent_does_not_start_on_a_node_that_ignores_the_field(has_sudo):
    with pytest.raises(Failure, match=f"{UNAVAILABLE}: the node ignored hostUsers"):
        has_sudo(HOST_MAP, "user-namespace")


async def test_no_agent_with_criu_starts_there_whatever_its_image(tmp_path, monkeypatch):
    monkeypatch.setattr(root, "UID_MAP", tmp_path / "uid_map")
    root.UID_MAP.write_text(HOST_MAP)

    with pytest.raises(Failure, match=f"{UNAVAILABLE}: the node ignored hostUsers"):
        await main._run(SimpleNamespace(criu=True), lambda: None)


@pytest.mark.parametrize(
    ("spec", "told"), [({}, []), ({"hostUsers": True}, []), ({"hostUsers": False}, ["user-namespace"])]
)
def test_only_a_pod_with_a_user_namespace_is_told_that_it_is_confined(spec, told):
    template = template_of({"agent": {}, "template": {"spec": {"containers": [{"name": "a"}], **spec}}}, None)
    [container] = containers_with_agent(template, "keys")
    assert [each["value"] for each in container["env"] if each["name"] == CONFINED_BY_VARIABLE] == told


def test_a_dropped_field_counts_and_one_that_is_written_in_another_way_does_not():
    asked = {"hostUsers": False, "securityContext": None, "resources": {"limits": {"cpu": "1000m"}}}

    dropped = dropped_fields(asked, {"resources": {"limits": {"cpu": "1"}}})

    assert dropped == ["spec.hostUsers"]
    assert UNAVAILABLE in user_namespaces.dropped(dropped)
    assert UNAVAILABLE not in user_namespaces.dropped(["spec.runtimeClassName"])


@pytest.mark.parametrize(
    ("fault", "is_named"),
    [
        ("container main exited with code 128 (StartError); its last output: set MOUNT_ATTR_IDMAP", True),
        ("container main: CreateContainerError: runtime does not support idmap mounts", True),
        ("container main: RunContainerError: no such file", False),
        ("container main exited with code 1 (Error); its last output: no module userns", False),
    ],
)
def test_only_the_runtimes_own_words_are_taken_for_a_refusal(fault, is_named):
    assert (UNAVAILABLE in user_namespaces.named_fault({"hostUsers": False}, fault)) == is_named
    assert user_namespaces.named_fault({}, fault) == fault


def test_the_doctor_names_each_clusters_refused_pools_with_the_cause():
    problems = {
        Key("hub", "a", "full"): "",
        Key("hub", "a", "other"): "other-x: exceeded quota",
        Key("east", "a", "base"): f"base-x: {UNAVAILABLE}: do this",
    }

    [finding] = judge(problems)

    assert (finding.verdict, finding.advice) == ("failed", f"{UNAVAILABLE}: do this")
    assert "east/a/base" in finding.found
    assert [each.verdict for each in judge({Key("hub", "a", "full"): ""})] == ["ok"]


def judge(problems):
    return pool_problems.judge(problems, "user namespaces", UNAVAILABLE)
