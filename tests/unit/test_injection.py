import pytest

from sandfleet.envd import pod
from sandfleet.pod_keeper.errors import Blocked
from sandfleet.pod_keeper.images import Applied, image_patch
from sandfleet.pod_keeper.pods import pod_for
from sandfleet.resources.sandboxes.sandbox import Sandbox
from sandfleet.resources.sandboxes.templates import InvalidSpec, sandbox_from, template_of
from sandfleet.resources.sandboxes.unhonoured import ignored_fields
from tests.support.objects import sandbox_object

INJECT = [{"name": "agent-runtime"}]


def spec_with(container=None, pod_spec=None, **fields):
    containers = [{"name": "main", "image": "shop:1", **(container or {})}, {"name": "side", "image": "s:1"}]
    return {"template": {"spec": {"containers": containers, **(pod_spec or {})}}, "runtimes": INJECT} | fields


def pod_of(spec, image="agent:1"):
    """By way of the Sandbox that a pool would make."""
    member = sandbox_from(template_of(spec, None), "default", "pool", "a")
    return pod_for(Sandbox.read("hub", sandbox_object("a")), template_of(member["spec"], None), "k", image)


def test_the_container_gains_a_hook_and_keeps_its_entrypoint_environment_and_user():
    own = {"env": [{"name": "A", "value": "b"}], "volumeMounts": [{"name": "data", "mountPath": "/data"}]}
    given = spec_with(own, {"initContainers": [{"name": "setup"}], "volumes": [{"name": "data"}]})

    spec = pod_of(given)["spec"]

    main, side = spec["containers"]
    added = {"env", "volumeMounts", "lifecycle", "stdin", "terminationMessagePolicy"}
    assert main.keys() == {"name", "image", *added}
    assert main["lifecycle"] == {"postStart": {"exec": {"command": list(pod.HOOK_COMMAND)}}}
    assert [each for each in main["env"] if not each["name"].startswith("SANDFLEET_AGENT_")] == own["env"]
    assert [mount["mountPath"] for mount in main["volumeMounts"]] == ["/data", pod.BUNDLE_DIRECTORY]
    assert side == {"name": "side", "image": "s:1", "terminationMessagePolicy": "FallbackToLogsOnError"}
    assert [(each["name"], each.get("image")) for each in spec["initContainers"]] == [
        ("agent-runtime", "agent:1"),
        ("setup", None),
    ]
    assert [volume["name"] for volume in spec["volumes"]] == ["data", "agent-runtime"]


def test_the_agent_goes_into_the_container_that_the_pool_names():
    main, side = pod_of(spec_with(agent={"container": "side"}))["spec"]["containers"]
    assert "lifecycle" in side and "lifecycle" not in main


def test_the_templates_own_hooks_and_stdin_stand():
    hooks = {"postStart": {"exec": {"command": ["touch", "x"]}}, "preStop": {"sleep": {"seconds": 1}}}

    main, _ = pod_of(spec_with({"lifecycle": hooks, "stdin": False}))["spec"]["containers"]

    assert main["lifecycle"]["postStart"]["exec"]["command"] == [*pod.HOOK_COMMAND, "touch", "x"]
    assert (main["lifecycle"]["preStop"], main["stdin"]) == (hooks["preStop"], False)


def test_the_copy_asks_for_the_containers_cpu_and_memory_but_no_device():
    resources = {"requests": {"cpu": "1"}, "limits": {"memory": "1Gi", "example.com/gpu": 1}}
    [copier] = pod_of(spec_with({"resources": resources}))["spec"]["initContainers"]
    assert copier["resources"] == {"requests": {"cpu": "1"}, "limits": {"memory": "1Gi"}}


def test_injection_implies_the_agent_also_on_a_lone_sandbox():
    assert Sandbox.read("hub", sandbox_object("a") | {"spec": spec_with()}).runs_agent
    assert not Sandbox.read("hub", sandbox_object("a") | {"spec": spec_with(runtimes=[])}).runs_agent


def test_switching_injection_on_rolls_a_pool_and_another_runtime_does_not():
    def revision(*names):
        return template_of(spec_with(agent={}, runtimes=[{"name": name} for name in names]), None).revision

    assert revision() == revision("csi") != revision("agent-runtime") == revision("csi", "agent-runtime")


def test_an_image_change_touches_only_the_image():
    patch = image_patch(Applied.read(pod_of(spec_with())), {"main": "c1"}, {"main": "shop:2", "side": "s:1"})
    assert patch["spec"] == {"containers": [{"name": "main", "image": "shop:2"}]}


def test_without_an_agent_image_the_sandbox_waits_and_names_the_setting():
    with pytest.raises(Blocked, match="--agent-image"):
        pod_of(spec_with(), image="")


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (spec_with({"lifecycle": {"postStart": {"httpGet": {"port": 1}}}}), "postStart"),
        (spec_with({"lifecycle": {"postStart": {"exec": {"command": "ls"}}}}), "postStart"),
        (spec_with({"lifecycle": "soon"}), "postStart"),
        (spec_with({"name": "agent-runtime"}), "containers has the name"),
        (spec_with({"volumeMounts": [{"mountPath": pod.BUNDLE_DIRECTORY}]}), "has the mountPath"),
        (spec_with({"volumeMounts": ["/data"]}), "volumeMounts must be a list"),
        (spec_with(None, {"initContainers": 3}), "initContainers must be a list"),
        (spec_with(None, {"volumes": [{"name": "agent-runtime"}]}), "volumes has the name"),
    ],
)
def test_a_template_that_cannot_take_the_agent_is_refused_with_the_cause(spec, cause):
    with pytest.raises(InvalidSpec, match=cause):
        template_of(spec, None)


@pytest.mark.parametrize(
    ("spec", "ignored"),
    [
        ({"runtimes": INJECT}, ()),
        ({"runtimes": [*INJECT, {"name": "csi"}]}, ("spec.runtimes",)),
    ],
)
def test_other_runtimes_are_named_as_ignored(spec, ignored):
    assert ignored_fields(spec) == ignored


def test_the_agent_is_told_where_it_can_write_to_the_sandboxs_own_volumes():
    mounts = [{"name": name, "mountPath": f"/{name}"} for name in ("scratch", "work", "data")]
    mounts.append({"name": "work", "mountPath": "/view", "readOnly": True})
    size = {"resources": {"requests": {"storage": "1Gi"}}}
    claims = [{"metadata": {"name": name}, "spec": size} for name in ("work", "data")]
    given = spec_with(
        {"volumeMounts": mounts}, {"volumes": [{"name": "scratch"}]}, volumeClaimTemplates=claims
    )

    main, _ = pod_of(given)["spec"]["containers"]

    assert {"name": pod.VOLUMES_VARIABLE, "value": "/work:/data"} in main["env"]
