"""A field of our kinds is honoured or refused by name. No request here asks for strict field validation."""

import contextlib
import time

import pytest

from sandfleet.kube import Rejected
from sandfleet.kube.resource import CRDS
from sandfleet.messages.base import format_time
from sandfleet.resources.installation.crds import definitions
from sandfleet.resources.installation.install import install_crds
from sandfleet.resources.names import SANDBOX_CLAIMS, SANDBOX_SETS, SANDBOX_TEMPLATES, SANDBOXES
from sandfleet.resources.sandboxes.sandbox import controlled_by
from sandfleet.resources.sandboxes.templates import sandbox_from, template_of
from tests.support.pools import events_about
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import condition, is_ready, pod_template

KINDS = {SANDBOX_SETS: "SandboxSet", SANDBOX_TEMPLATES: "SandboxTemplate", SANDBOXES: "Sandbox"}
GVISOR = {"runtimeClassName": "gvisor"}


async def create(world, resource, name, spec, **root):
    kind = KINDS.get(resource, "SandboxClaim")
    needed = {"templateName": "pool"} if kind == "SandboxClaim" else {"template": pod_template()}
    obj = {
        "apiVersion": resource.api_version,
        "kind": kind,
        "metadata": {"namespace": world.namespace, "name": name},
        "spec": needed | ({"replicas": 1} if kind == "SandboxSet" else {}) | spec,
    }
    return await world.kube.create(resource, obj | root)


async def refusal(writing):
    try:
        await writing
    except Rejected as error:
        return str(error)
    return "accepted"


async def test_a_confining_field_at_any_wrong_level_is_refused_by_the_api_server(world):
    for resource in KINDS:
        for path, spec, root in (
            ("spec.template.runtimeClassName", {"template": pod_template() | GVISOR}, {}),
            ("spec.runtimeClassName", GVISOR, {}),
            ("runtimeClassName", {}, GVISOR),
            ("spec.securityContext", {"securityContext": {"runAsNonRoot": True}}, {}),
            ("spec.hostUsers", {"hostUsers": False}, {}),
        ):
            said = await refusal(create(world, resource, "bad", spec, **root))
            assert (f" {path}: " in said, "spec.template.spec" in said) == (True, True), said
    assert "spec.runtimeClassName" in await refusal(create(world, SANDBOX_CLAIMS, "bad", GVISOR))


async def test_g14_network_rules_at_a_wrong_level_are_refused_by_the_api_server(world):
    for closing in ({"allowInternetAccess": False}, {"denyOut": ["0.0.0.0/0"]}):
        assert "under spec.network" in await refusal(create(world, SANDBOX_CLAIMS, "bad", closing))
        for resource in KINDS:
            for spec in (closing, {"network": closing}):
                assert "under spec.firewall.defaults" in await refusal(create(world, resource, "bad", spec))


async def test_what_sandfleet_cannot_do_is_refused_by_the_api_server(world):
    for resource, field, value in (
        (SANDBOX_SETS, "persistentContents", ["memory", "ip"]),
        (SANDBOX_SETS, "runtimes", [{"name": "agent-runtime"}, {"name": "traffic-proxy"}]),
        (SANDBOX_SETS, "templateRef", {"name": "base", "apiVersion": "v1"}),
        (SANDBOX_TEMPLATES, "pauseStrategy", {"type": "Hibernate"}),
        (SANDBOXES, "upgradePolicy", {"type": "Recreate"}),
        (SANDBOXES, "lifecycle", {"preUpgrade": {"exec": {"command": ["sync"]}}}),
    ):
        assert f"spec.{field}" in await refusal(create(world, resource, "bad", {field: value}))
    await create(world, SANDBOX_TEMPLATES, "good", {"runtimes": [{"name": "agent-runtime"}]})
    edit = {"spec": {"runtimes": [{"name": "csi"}]}}
    assert "spec.runtimes" in await refusal(
        world.kube.patch(SANDBOX_TEMPLATES, world.namespace, "good", edit)
    )


async def test_a_template_with_a_field_that_no_pod_would_get_makes_no_pod(world):
    spec = {"template": pod_template() | {"runtimeClass": "gvisor"}}
    for resource in KINDS:
        await create(world, resource, "pool", spec)

    async def reasons():
        return [condition(obj).get("reason") for obj in (await world.pool(), await world.sandbox("pool"))]

    await eventually_equal(reasons, ["InvalidSpec", "InvalidTemplate"])
    cold = await world.claim("job", createOnNoStock=True)
    [event] = await eventually(lambda: events_about(world, "SandboxTemplate"))
    for said in (condition(await world.pool()), condition(await world.sandbox("pool")), cold["error"], event):
        assert "spec.template.runtimeClass" in said["message"]
    assert (await world.warm_sandboxes(), await world.pod("pool")) == ([], None)


async def test_a_sandbox_claim_is_refused_what_a_request_is_refused(world):
    await world.full_pool(1)
    cases = {
        "skipInitRuntime rules out": {"skipInitRuntime": True, "envVars": {"A": "b"}},
        "256 KiB": {"envVars": dict.fromkeys("ABC", "x" * 100000)},
        "spec.shutdownTime": {"shutdownTime": format_time(time.time() + 31 * 86400)},
        "mountID": {"dynamicVolumesMount": [{"pvName": "a", "mountPath": "/a", "mountID": "one"}]},
        "spec.inplaceUpdate.resources": {"inplaceUpdate": {"resources": {"limits": {"cpu": "1"}}}},
        "spec.inplaceUpdate.timeout": {"waitReadyTimeout": "9s", "inplaceUpdate": {"timeout": "5s"}},
        "spec.runtimes": {"runtimes": [{"name": "csi"}]},
        "agent": {"runtimes": [{"name": "agent-runtime"}]},
    }
    for number, spec in enumerate(cases.values()):
        await create(world, SANDBOX_CLAIMS, f"job-{number}", spec)

    for number, cause in enumerate(cases):

        async def outcome(name=f"job-{number}"):
            found = condition(await world.kube.get(SANDBOX_CLAIMS, world.namespace, name), "Completed")
            return found.get("status") == "True" and found

        found = await eventually(outcome)
        assert (found["reason"], cause in found["message"]) == ("InvalidSpec", True), found
    assert await world.locks() == {}
    edit = {"spec": {"labels": {"late": "yes"}}}
    with pytest.raises(Rejected, match=r"spec\.labels"):
        await world.kube.patch(SANDBOX_CLAIMS, world.namespace, "job-0", edit)


def without_rules(schema):
    if isinstance(schema, list):
        return [without_rules(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    return {key: without_rules(value) for key, value in schema.items() if key != "x-kubernetes-validations"}


@contextlib.asynccontextmanager
async def crds_that_refuse_nothing(world):
    async def wait_until_refused(expected):
        async def refused():
            found = []
            for resource, kind in KINDS.items():
                obj = {"apiVersion": resource.api_version, "kind": kind, "metadata": {"name": "probe"}}
                obj["spec"] = {"replicas": 0, "persistentContents": ["ip"]}
                call = world.kube.call("POST", resource.path(world.namespace), obj, query={"dryRun": "All"})
                found.append(await refusal(call) != "accepted")
            return found

        await eventually_equal(refused, [expected] * len(KINDS))

    try:
        for crd in definitions():
            if crd["spec"]["names"]["kind"] in KINDS.values():
                await world.kube.apply(CRDS, without_rules(crd))
        await wait_until_refused(False)
        yield
    finally:
        await install_crds(world.kube, KINDS)
        await wait_until_refused(True)


async def store_with_a_member(world, name, spec):
    """As a release that refused neither left them."""
    pool = await create(world, SANDBOX_SETS, name, spec)
    template = template_of(pool["spec"], None)
    member = sandbox_from(template, world.namespace, name, f"{name}-member")
    member["metadata"]["ownerReferences"] = controlled_by("SandboxSet", name, pool["metadata"]["uid"])
    await world.kube.create(SANDBOXES, member)
    status = {"status": {"updateRevision": template.revision}}
    await world.kube.patch(SANDBOX_SETS, world.namespace, name, status, subresource="status")


@pytest.mark.system
async def test_g11_stored_pools_keep_their_members_but_hand_out_none_that_lacks_what_was_asked(world):
    await world.stop("pool-scaler")
    named = pod_template() | {"metadata": {"name": "worker"}}
    async with crds_that_refuse_nothing(world):
        await store_with_a_member(world, "pool", {"template": named, "persistentContents": ["ip"]})
        await store_with_a_member(world, "unconfined", {"template": pod_template() | GVISOR})
    await world.start("pool-scaler")

    await world.scale(2)
    await world.wait_until_full(2)
    ready = await world.wait_for_reason("InvalidMembers", "unconfined")

    assert "pool-member" in await world.warm_names()
    ignored = condition(await world.pool(), "FieldsIgnored")["message"]
    assert ignored.endswith("spec.persistentContents, spec.template.metadata.name")
    assert is_ready(await world.sandbox((await world.claim("job"))["sandbox"]["name"]))

    async def is_refused():
        error = (await world.claim("other", pool="unconfined", wait=False))["error"]
        return error["code"] == "invalid" and ready["message"] in error["message"]

    await eventually(is_refused)
    assert "spec.template.runtimeClassName" in ready["message"]
    assert await world.warm_names("unconfined") == {"unconfined-member"}
