from dataclasses import replace

import pytest
from pydantic import ValidationError

from sandfleet.egress import pod as firewall
from sandfleet.envd.pod import IDLE_COMMAND, SNAPSHOT_SCOPE_VARIABLE, TRUST_DIRECTORY_VARIABLE
from sandfleet.pod_keeper.donors import can_donate, needed_revision
from sandfleet.pod_keeper.errors import Blocked
from sandfleet.pod_keeper.firewall.boundary import boundary_of
from sandfleet.pod_keeper.firewall.status import firewall_status
from sandfleet.pod_keeper.pod_faults import FIREWALL_DOWN, fault_of
from sandfleet.pod_keeper.pods import Pod, pod_for
from sandfleet.pod_keeper.settings import PodKeeperSettings
from sandfleet.pod_keeper.status import PAUSING, KeptSandbox, observe
from sandfleet.resources.sandboxes.pauses import Pause, SavedState
from sandfleet.resources.sandboxes.sandbox import START_FAILED
from sandfleet.resources.sandboxes.templates import InvalidSpec, sandbox_from, template_of
from tests.support.objects import NOW, sandbox_object
from tests.support.previews import self_signed_certificate

BUNDLE = "/run/sandfleet-trust/bundle.pem"
SAVED = SavedState(name="a", uid="a", at=NOW, images=("shop:1",), digest="", exact_image="shop@sha256:1")
PAUSE = Pause(id="a", mode="files", step="kept", at=NOW)


def spec_with(container=None, pod=None, **fields):
    containers = [{"name": "main", "image": "shop:1", **(container or {})}, {"name": "side", "image": "s:1"}]
    return {"template": {"spec": {"containers": containers, **(pod or {})}}, "firewall": {}} | fields


def sandbox_of(spec, name="a", **fields):
    """As a pool would make it."""
    template = template_of(spec, None)
    made = sandbox_from(template, "default", "pool", name)["spec"]
    obj = sandbox_object(name, revision=template.revision) | {"spec": made}
    return replace(KeptSandbox.read("hub", obj), **fields)


def pod_of(spec, image="agent:1", **fields):
    return pod_for(sandbox_of(spec, **fields), template_of(spec, None), "keys", image)


def running(obj, **status):
    obj["metadata"] |= {"uid": "pod", "resourceVersion": "1"}
    return Pod.read("hub", obj | {"status": {"phase": "Running", "podIP": "10.0.0.1", **status}})


def variables(container):
    return {each["name"]: each.get("value") for each in container["env"]}


def adding(*names):
    return {"securityContext": {"capabilities": {"add": list(names)}}}


def test_g14_the_firewall_starts_first_and_no_other_container_can_touch_it():
    own = {"env": [{"name": "PIP_CERT", "value": "/own.pem"}], **adding("SYS_PTRACE")}
    given = spec_with(own, {"initContainers": [{"name": "setup"}]}, runtimes=[{"name": "agent-runtime"}])

    spec = pod_of(given)["spec"]

    first, *others = [*spec["initContainers"], *spec["containers"]]
    assert (first["name"], first["restartPolicy"]) == (firewall.CONTAINER, "Always")
    assert first["startupProbe"]["httpGet"] == {"port": firewall.CONTROL_PORT, "path": "/ready"}
    assert [each["name"] for each in others] == ["agent-runtime", "setup", "main", "side"]
    for container in others:
        assert {"NET_ADMIN", "NET_RAW"} <= {*container["securityContext"]["capabilities"]["drop"]}
        mounts = {each["name"]: each.get("readOnly") for each in container["volumeMounts"]}
        assert mounts[firewall.TRUST_VOLUME] is True and firewall.STATE_VOLUME not in mounts
        assert variables(container)["SSL_CERT_FILE"] == BUNDLE
    main = spec["containers"][0]
    assert variables(main)["PIP_CERT"] == "/own.pem"
    assert main["securityContext"]["capabilities"]["add"] == ["SYS_PTRACE"]
    assert "sandfleet" not in variables(main)[SNAPSHOT_SCOPE_VARIABLE]
    assert "drop" not in own["securityContext"]["capabilities"]
    with pytest.raises(Blocked, match="--agent-image"):
        pod_of(spec_with(), image="")


def test_no_variable_hides_the_images_own_where_the_agent_starts_every_program():
    main, side = pod_of(spec_with({"command": list(IDLE_COMMAND)}, agent={}))["spec"]["containers"]

    assert "SSL_CERT_FILE" not in variables(main) and TRUST_DIRECTORY_VARIABLE in variables(main)
    assert "SSL_CERT_FILE" in variables(side) and TRUST_DIRECTORY_VARIABLE not in variables(side)


def test_the_firewall_has_the_limits_that_a_quota_asks_of_the_others_and_keeps_the_qos_class():
    def resources(**own):
        template = {"spec": {"containers": [{"name": "main", "resources": own}]}}
        return pod_of(spec_with(template=template))["spec"]["initContainers"][0]["resources"]

    assert "cpu" not in resources()["limits"]
    assert [resources(limits={"cpu": cpu})["limits"]["cpu"] for cpu in ("500m", 4)] == ["500m", "1"]
    guaranteed = resources(limits={"cpu": "2", "memory": "1Gi"})
    assert guaranteed["requests"] == guaranteed["limits"]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (spec_with({"securityContext": {"privileged": True}}), "no privileged in the container 'main'"),
        (spec_with(pod={"initContainers": [{"name": "i", **adding("cap_net_admin")}]}), "NET_ADMIN"),
        (spec_with(adding("NET_RAW"), {"hostUsers": False}), "no capability NET_RAW"),
        (spec_with(adding("ALL")), "no capability ALL"),
        (spec_with(adding("SYS_ADMIN")), "hostUsers: false for SYS_ADMIN"),
        *(
            (spec_with(pod={name: True}), name)
            for name in ("hostNetwork", "hostPID", "shareProcessNamespace")
        ),
        (spec_with({"volumeMounts": [{"name": firewall.STATE_VOLUME}]}), "no mount of"),
        (spec_with(pod={"volumes": [{"name": firewall.TRUST_VOLUME}]}), "for itself"),
        (spec_with({"name": firewall.CONTAINER}), "another name"),
        (spec_with({"env": "A=b"}), "a list of objects as env"),
        (spec_with({"securityContext": {"capabilities": {"drop": "ALL"}}}), "well-formed"),
        (spec_with(firewall={"denyOut": []}), "spec.firewall.denyOut: unknown field"),
        (spec_with(firewall={"defaults": {"denyOut": ["10.0.0.0/33"]}}), "spec.firewall.defaults.denyOut"),
        (
            spec_with(firewall={"defaults": {"rules": {"a.com": [{"transform": {"headers": {"a": "b"}}}]}}}),
            "cannot set headers",
        ),
    ],
)
def test_g14_what_would_get_past_the_firewall_is_refused_by_name(spec, cause):
    with pytest.raises(InvalidSpec, match=cause):
        template_of(spec, None)


def test_g14_a_sandbox_with_malformed_defaults_is_closed_and_each_firewall_is_a_revision():
    malformed = sandbox_object("a") | {"spec": spec_with(firewall={"defaults": {"denyout": ["1.1.1.1"]}})}
    assert KeptSandbox.read("hub", malformed).firewall.defaults.denies_all

    forms = (None, {}, {"defaults": {"allowInternetAccess": False}})
    sandboxes = [sandbox_of(spec_with(firewall=each)) for each in forms]
    assert len({each.revision for each in sandboxes}) == 3
    assert [each.features for each in sandboxes] == [(), ("firewall",), ("firewall",)]


@pytest.mark.parametrize(
    ("settings", "cluster", "blocked", "allowed"),
    [
        (
            {"blocked_ranges": "1.1.1.0/24", "allowed_ranges": "10.0.0.0/8"},
            (["10.1.0.2"], ["10.96.0.1"], ["10.96.0.0/12"]),
            ["1.1.1.0/24", "10.1.0.2/32", "10.96.0.1/32"],
            ["10.0.0.0/8"],
        ),
        ({}, ([], ["34.118.224.1"], []), ["34.118.224.0/20", "34.118.224.1/32"], []),
        (
            {"allowed_ranges": "34.0.0.64/26"},
            ([], [], ["34.0.0.0/24"]),
            ["34.0.0.0/26", "34.0.0.128/25"],
            ["34.0.0.64/26"],
        ),
        ({}, (["fd00::1"], [], ["fd01::/108"]), ["2001::/32", "2002::/16", "fd00::1/128"], ["2000::/3"]),
        ({}, (["2600::1"], [], []), ["2600::1/128"], []),
    ],
)
def test_g14_the_boundary_closes_the_api_server_and_a_public_service_range(
    settings, cluster, blocked, allowed
):
    assert boundary_of(PodKeeperSettings(**settings), *cluster) == {"blocked": blocked, "allowed": allowed}


def test_the_administrators_authorities_reach_the_firewall_without_a_key():
    certificate, marker, rest = self_signed_certificate().partition("-----BEGIN PRIVATE KEY")
    key = marker + rest
    text = PodKeeperSettings(firewall_authorities=f"\ufeff{key}\r\n{certificate}").firewall_authorities

    spec = pod_for(sandbox_of(spec_with()), template_of(spec_with(), None), "keys", "agent:1", text)["spec"]

    assert variables(spec["initContainers"][0])[firewall.AUTHORITIES_VARIABLE] == certificate
    with pytest.raises(ValidationError, match="certificates in PEM"):
        PodKeeperSettings(firewall_authorities="/etc/ca.pem")


def test_the_firewalls_faults_are_not_taken_for_the_sandboxs():
    def fault(phase, state, main=None, **more):
        status = {
            "phase": phase,
            "initContainerStatuses": [{"name": firewall.CONTAINER, "state": state, **more}],
        }
        return fault_of(status | {"containerStatuses": [{"name": "main", "state": main or {}}]}, "node-1")

    failed = {"terminated": {"exitCode": 1, "message": "no nftables here"}}
    looping = {"waiting": {"reason": "CrashLoopBackOff"}}
    for reason, message in (fault("Pending", failed), fault("Pending", looping, lastState=failed)):
        assert reason == "FirewallUnavailable"
        assert all(part in message for part in ("node-1", "gVisor", "spec.firewall", "no nftables here"))
    assert fault("Pending", {"running": {}}) == ("", "")
    assert fault("Running", looping, lastState=failed) == ("", FIREWALL_DOWN)
    assert fault("Running", {"running": {}}, started=True, lastState=failed) == ("", "")
    assert fault("Running", {}, {"waiting": {"reason": "ErrImagePull"}}, started=True)[0] == START_FAILED
    assert fault("Failed", failed, {"terminated": {"exitCode": 137, "reason": "OOMKilled"}})[0] == "OOMKilled"

    restarted = running(
        pod_of(spec_with()), initContainerStatuses=[{"name": firewall.CONTAINER, "restartCount": 3}]
    )
    assert sandbox_of(spec_with()).restarts_in(restarted).times == 0


async def test_g14_the_status_names_only_a_present_pod_that_has_the_sidecar():
    class Boundaries:
        async def of(self, cluster):
            return cluster

    sandbox, starting = sandbox_of(spec_with()), running(pod_of(spec_with()), phase="Pending")

    async def shown(pod, seen=None):
        return await firewall_status(sandbox, seen or observe(sandbox, pod), pod, Boundaries())

    assert await shown(starting) == {"boundary": "hub", "podIP": "10.0.0.1", "podUID": "pod"}
    assert await shown(starting, PAUSING) is None
    assert await shown(replace(starting, deleting=True)) is None
    assert await shown(running(pod_of(spec_with(firewall=None)))) is None


def test_g14_a_pod_that_lacks_its_sidecar_is_never_ready():
    def seen(pod_spec, **fields):
        found = observe(sandbox_of(spec_with(), **fields), replace(running(pod_of(pod_spec)), ready=True))
        return found.phase, found.reason

    assert seen(spec_with()) == ("Running", "PodReady")
    assert seen(spec_with(firewall=None), pool="pool") == ("Failed", "FirewallUnavailable")
    assert seen(spec_with(firewall=None)) == ("Running", "FirewallUnavailable")


def test_g14_a_warm_pod_goes_only_to_a_sandbox_that_stays_unready_until_it_has_its_rules():
    spec = spec_with(agent={})
    donor, pod = sandbox_of(spec, pod_uid="pod"), replace(running(pod_of(spec)), ready=True)

    def is_given(**fields):
        return can_donate(donor, pod, sandbox_of(spec, "b", **fields), needed_revision(spec), NOW)

    assert is_given(pause=PAUSE, saved=SAVED) and not is_given()
    exact = pod_of(spec, pause=PAUSE.model_copy(update={"needs_exact_image": True}), saved=SAVED)["spec"]
    assert [exact[group][0]["image"] for group in ("initContainers", "containers")] == [
        "agent:1",
        "shop@sha256:1",
    ]
