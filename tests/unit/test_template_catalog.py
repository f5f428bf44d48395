"""The catalog's decisions: references, policy, the Pod, and which builds stay."""

import base64
import json
import math
import random
import re
import uuid
from dataclasses import replace

import pytest

from sandfleet.kube import HUB
from sandfleet.messages.base import format_precise_time
from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.templates import Reference, RegisterBuildRequest, RegistryLogin, StartBuildRequest
from sandfleet.resources.schemas.template_models import REPOSITORIES_PATTERN, Environment, TemplatePolicy
from sandfleet.resources.templates.objects import Build, TemplateId
from sandfleet.resources.templates.resolving import resolve
from sandfleet.template_builder.catalog import retention
from sandfleet.template_builder.catalog.credentials import docker_config
from sandfleet.template_builder.policy import Policy, inherited_runtime_class
from sandfleet.template_builder.pool_spec import new_pool, pod_spec, pool_name, under_policy
from sandfleet.template_builder.settings import TemplateBuilderSettings

ID = "0b9c1a52-7d0e-4c57-9a55-1f2e3d4c5b6a"
DAY = 86400
DEFAULT = Policy(
    allowed_images=tuple(TemplateBuilderSettings.model_fields["default_allowed_images"].default.split(",")),
    max_cpu_count=8,
    max_memory_mb=16384,
    disk_mb=10240,
    runtime_class_name=None,
    max_templates=10,
    max_builds=10,
)


def build(at=1, tags=("default",), phase="Ready", pool="pool", owner="alice", cpus=2, **recipe):
    """`tags` may say when each was given or removed."""
    name, time = str(uuid.uuid4()), format_precise_time(at)
    meta = {"name": name, "uid": name, "namespace": "n", "resourceVersion": "1", "creationTimestamp": time}
    spec = {"owner": owner, "template": "app", "tags": list(tags), "cpuCount": cpus, "memoryMB": 1024}
    if isinstance(tags, dict):
        spec["taggedAt"] = {tag: format_precise_time(given) for tag, given in tags.items()}
    status = {"phase": phase, "completionTime": time} | ({"pool": pool} if phase == "Ready" else {})
    return Build.read(HUB, {"metadata": meta, "spec": spec | {"recipe": recipe}, "status": status})


def refusal(work, *arguments):
    with pytest.raises(SandfleetError) as caught:
        work(*arguments)
    return str(caught.value)


def test_bad_names_tags_sizes_steps_and_credentials_are_refused_by_name():
    for fields, words in [
        ({"template": "App"}, "the name 'App'"),
        ({"template": "team/app"}, "the name"),
        ({"template": "app\n"}, "the name"),
        ({"template": "app:"}, "the tag"),
        ({"template": f"app:{ID}"}, "must not be a UUID"),
        ({"tags": [ID]}, "must not be a UUID"),
        ({"cpuCount": 3}, "1 or even"),
        ({"cpuCount": 34}, "cpuCount"),
        ({"memoryMB": 129}, "must be even"),
        ({"memoryMB": 126}, "memoryMB"),
        ({"id": "1"}, "UUID"),
    ]:
        assert words in refusal(RegisterBuildRequest.check, {"id": ID, "template": "app"} | fields).replace(
            '"', "'"
        )
    for fields, words in [
        ({"fromTemplate": "base"}, "give one of"),
        ({"steps": [{"type": "ENV", "args": ["A", "1", "B"]}]}, "steps.0: ENV takes pairs"),
        ({"steps": [{"type": "COPY", "args": ["a", "b"]}]}, "filesHash"),
        ({"steps": [{"type": "RUN", "args": ["a\0"]}]}, "NUL"),
        ({"registry": {"type": "aws"}}, "aws are not supported"),
        ({"registry": {"password": "s3cret"}}, "takes username and password"),
    ]:
        said = refusal(StartBuildRequest.check, {"build": ID, "fromImage": "python"} | fields)
        assert words in said and "s3cret" not in said
    request = RegisterBuildRequest.check({"id": ID, "template": "app:v1", "tags": ["a.b", "v1"]})
    assert request.all_tags == ["v1", "a.b"]


def test_every_templates_object_has_a_name_of_its_own_that_fits_a_label():
    wanted = [("a", "b_c"), ("a", "b-c"), ("A", "b-c"), ("a", "_"), ("a", "x" * 128), ("a", "x" * 127)]
    names = {TemplateId("n", owner, name).key.name for owner, name in wanted}
    assert len(names) == len(wanted)
    assert all(re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name) for name in names)


def test_by_default_public_registries_are_allowed_and_nothing_that_looks_like_one():
    digest = "@sha256:" + "0" * 64
    for image in ("python:3.11-slim", "e2bdev/base", f"ghcr.io/a/b/c:1{digest}", "index.docker.io/ubuntu"):
        DEFAULT.check_image(Environment(image=image))
    for image in (
        *("localhost/a", "10.0.0.1/a", "registry:5000/a", "registry.default.svc/a", "Registry/a"),
        *("ghcr.io.example.com/a", "ghcr.io:8080/a", "example.com/ghcr.io/a", "europe-docker.pkg.dev/a/b/c"),
    ):
        assert refusal(DEFAULT.check_image, Environment(image=image)).startswith("forbidden")
    DEFAULT.check_image(Environment(image="localhost/a", provided=True))

    narrow = DEFAULT.overridden_by(
        {"templates": {"allowedImages": ["ghcr.io/acme/**", "docker.io/library/*"]}}
    )
    for image in ("ghcr.io/acme/a/b", "python:3"):
        narrow.check_image(Environment(image=image))
    for image in ("ghcr.io/acme", "ghcr.io/acme2/a", "ghcr.io/acme/../b/c", "library/a/b", "e2bdev/base"):
        refusal(narrow.check_image, Environment(image=image))
    for pattern in ("python", "python:*", "docker.io/library/python:3", "acme/*", "ghcr.io"):
        assert not re.fullmatch(REPOSITORIES_PATTERN, pattern)
    assert all(re.fullmatch(REPOSITORIES_PATTERN, each) for each in (*DEFAULT.allowed_images, "**", "a:50/*"))


def test_every_field_of_an_owners_policy_can_be_set():
    counts = {field.alias: 2048 for field in TemplatePolicy.model_fields.values()}
    own = counts | {"allowedImages": [], "runtimeClassName": "kata", "maxCpuCount": 1}
    assert DEFAULT.overridden_by({"templates": own}) == Policy(
        allowed_images=(),
        max_cpu_count=1,
        runtime_class_name="kata",
        **dict.fromkeys(("max_memory_mb", "disk_mb", "max_templates", "max_builds"), 2048),
    )


def test_a_templates_pod_is_confined_and_borrows_no_image_or_credentials():
    chosen = Environment(image="python", user="root", env={"SANDFLEET_AGENT_CONFINED_BY": "runtime"})
    pod = new_pool(build(), chosen, DEFAULT)["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert pod.keys() == {
        *("hostUsers", "automountServiceAccountToken", "enableServiceLinks"),
        *("securityContext", "imagePullSecrets", "containers"),
    }
    assert (pod["hostUsers"], pod["automountServiceAccountToken"]) == (False, False)
    assert container.keys() == {"name", "image", "imagePullPolicy", "command", "securityContext", "resources"}
    assert (container["image"], container["imagePullPolicy"]) == ("docker.io/library/python", "Always")
    assert container["resources"]["limits"] == {
        "cpu": "2",
        "memory": "1024Mi",
        "ephemeral-storage": "10240Mi",
    }

    provided = pod_spec(Environment(image="sandbox:1", provided=True), 2, 1024, DEFAULT)
    assert (
        "imagePullSecrets" not in provided and provided["containers"][0]["imagePullPolicy"] == "IfNotPresent"
    )

    vouching = replace(DEFAULT, isolating_runtime_classes=("kata",))
    isolated = under_policy(pod, replace(vouching, runtime_class_name="kata"))
    assert "hostUsers" not in isolated and isolated["containers"][0]["env"][0]["value"] == "runtime"
    assert under_policy(isolated, vouching) == isolated
    assert under_policy(isolated, replace(vouching, runtime_class_name="")) == pod
    assert under_policy(isolated, replace(vouching, runtime_class_name="runc")) == pod | {
        "runtimeClassName": "runc"
    }


def test_only_equal_builds_of_one_owner_share_a_pool():
    plain = Environment(image="a", env={"A": "1", "B": "2"})
    assert pool_name(build(), plain) == pool_name(
        build(2, ["v1"]), Environment(image="a", env={"B": "2", "A": "1"})
    )
    others = [
        plain.model_copy(update={field: "x"}) for field in ("image", "snapshot", "user", "ready_command")
    ]
    names = [pool_name(build(), each) for each in (plain, *others)]
    names += [pool_name(each, plain) for each in (build(owner="bob"), build(cpus=4))]
    assert len(set(names)) == len(names)


def test_credentials_are_for_their_images_registry_alone():
    def auths(image, **login):
        return json.loads(base64.b64decode(docker_config(image, RegistryLogin.check(login))))["auths"]

    key = {"username": "_json_key", "password": "{}"}
    assert auths("gcr.io/a/b:1", type="gcp", serviceAccountJson="{}") == {"gcr.io": key}
    assert list(auths("acme/app", username="u", password="p")) == ["docker.io", "https://index.docker.io/v1/"]


def test_a_build_cancels_only_an_older_different_one_whose_tags_it_takes():
    run = {"type": "RUN", "args": ["make"]}
    old = build(1, ["a", "b"], "Building", fromImage="python", steps=[run])
    assert retention.supersedes(build(2, ["a", "b", "c"], fromImage="python"), old)
    assert retention.supersedes(build(2, ["a", "b"], cpus=4, fromImage="python", steps=[run]), old)
    assert not retention.supersedes(build(2, ["a"], fromImage="python"), old)
    assert not retention.supersedes(build(0.5, ["a", "b"], fromImage="python"), old)
    forced = build(2, ["a", "b"], fromImage="python", steps=[run | {"force": True}], force=True)
    assert not retention.supersedes(forced, old)


def test_an_old_build_is_kept_from_when_it_was_replaced_and_while_its_pool_is_in_use():
    first = build(10, pool="first")
    second = build(20, {"default": 20, "prod": 20}, pool="second")
    third = build(30, {"default": 30, "prod": 90 * DAY}, pool="third")
    failed, running = build(40, phase="Error"), build(50, phase="Building")
    builds = [first, second, third, failed, running]

    def times(*in_use):
        return {each.id: at for each, at in retention.removal_times(builds, DAY, in_use.__contains__)}

    assert times() == {first.id: 20 + DAY, second.id: 91 * DAY, failed.id: 40 + DAY}
    assert times("first", "third") == times() | {first.id: math.inf}


def test_g12_removing_old_builds_changes_what_no_tag_stands_for_and_bounds_their_number():
    chance, tags = random.Random(7), ["default", "a", "b"]
    for _ in range(10):
        builds = [
            build(
                at,
                {tag: at + chance.choice([0, 0, 500]) for tag in chance.sample(tags, chance.randint(0, 2))},
                chance.choice(["Ready", "Ready", "Error"]),
                chance.choice("xyz"),
            )
            for at in range(1, 120)
        ]
        gone = {each.id for each, at in retention.removal_times(builds, DAY, "x".__eq__) if at < 3600}
        left = [each for each in builds if each.id not in gone]
        for tag in tags:
            assert resolve(Reference("app", tag), left) is resolve(Reference("app", tag), builds)
        assert len(left) <= retention.MAX_SPARE_BUILDS + len(tags) + 1
        assert any(each.pool == "x" for each in left)


@pytest.mark.parametrize(
    ("pools", "inherited"),
    [
        ([], None),
        ([(None, "gvisor"), (None, "")], None),
        ([(None, "kata"), (None, "gvisor")], "gvisor"),
        ([(None, "kata"), ("bob", "")], "kata"),
        ([(None, "kata"), ("alice", "")], None),
        ([("bob", "kata")], "kata"),
    ],
)
def test_an_owner_whose_pools_are_all_confined_gets_no_template_that_is_not(pools, inherited):
    assert inherited_runtime_class("alice", pools) == inherited


def test_spare_builds_go_early_before_they_leave_their_owner_no_room():
    builds = [build(1), build(2)]
    for room_used, seconds in ((0.4, DAY), (0.6, retention.SHORTEST_SECONDS)):
        assert retention.removal_times(builds, DAY, lambda _: False, room_used) == [(builds[0], 2 + seconds)]
