"""What offloading never loses, leaks or loosens, whatever is edited or deleted."""

import pytest

from sandfleet.kube import Resource
from sandfleet.kube.resource import INGRESSES, NAMESPACES, NODES, PODS, SECRETS, VOLUME_CLAIMS
from sandfleet.resources.fleet.origin import Origin, marked
from sandfleet.resources.names import OFFLOADINGS, PEDIA_CLUSTERS, SYSTEM_NAMESPACE
from sandfleet.resources.registration.contexts import cluster_id
from tests.support.clusters import b64
from tests.support.mirrors import ALLOW, MEMBER, SKIP, Mirror, only, remote_pod, uid_of, until
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import condition, is_ready, name_of, pod_template

RUNTIME_CLASSES = Resource("node.k8s.io", "v1", "runtimeclasses")
NODE = "virtual-member-1"


async def bound_volume(mirror):
    """Returns the claim's copy."""
    spec = {
        "storageClassName": "liqo",
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Gi"}},
    }
    placed = {"volume.kubernetes.io/selected-node": NODE}
    await mirror.put(VOLUME_CLAIMS, "PersistentVolumeClaim", "data", annotations=placed, spec=spec)
    await mirror.wait_for_source(VOLUME_CLAIMS, "data", lambda claim: "volumeName" in claim["spec"])
    return await mirror.copy(VOLUME_CLAIMS, "data")


async def wait_until_kept(mirror):
    def ready(found):
        return condition({"status": {"conditions": found["status"]["remoteNamespacesConditions"][MEMBER]}})

    return ready(await until(mirror.offloading, lambda found: ready(found).get("reason") == "Kept"))


async def test_a_mistyped_selector_keeps_the_volumes_until_they_are_deleted_by_name(mirror):
    fleet, volume = mirror.fleet, await bound_volume(mirror)
    await mirror.put(SECRETS, "Secret", "login", annotations=ALLOW)
    await mirror.wait_for_copy(SECRETS, "login")

    await mirror.apply_offloading(clusterSelector=only("member-l"))
    assert f"unoffload {mirror.namespace} --cluster {MEMBER}" in (await wait_until_kept(mirror))["message"]
    await mirror.wait_for_no_copy(SECRETS, "login")
    await mirror.offload()
    await mirror.wait_for_copy(SECRETS, "login")

    # A request for a member that is still selected must not wait for the next mistake.
    word = {"metadata": {"annotations": {"sandfleet.io/delete-mirrors": MEMBER}}}
    await mirror.hub.patch(OFFLOADINGS, mirror.namespace, "offloading", word)
    await until(mirror.offloading, lambda found: not found["metadata"].get("annotations"))

    await mirror.apply_offloading(clusterSelector=only("member-l"))
    await wait_until_kept(mirror)
    kept = await mirror.copy(VOLUME_CLAIMS, "data")
    assert (uid_of(kept), "deletionTimestamp" in kept["metadata"]) == (uid_of(volume), False)

    deleting = ("sandfleet", "unoffload", mirror.namespace, "--cluster", MEMBER)
    assert "Volumes whose data is lost: data" in await fleet.run(*deleting, expect=1)
    await fleet.run(*deleting, "--yes", "--timeout", "0")
    await until(lambda: mirror.told(f"Namespace/{mirror.namespace}"), lambda told: "all in it" in str(told))


async def test_a_mirror_with_a_volume_outlasts_an_offloading_that_merely_is_not_there(mirror):
    volume = await bound_volume(mirror)
    await mirror.fleet.stop("reflector")
    await mirror.hub.patch(OFFLOADINGS, mirror.namespace, "offloading", {"metadata": {"finalizers": None}})
    await mirror.fleet.delete(OFFLOADINGS, "offloading")
    await mirror.fleet.start("reflector")

    await mirror.wait_until_told(f"Namespace/{mirror.namespace}", "mirror_kept")
    await mirror.offload()
    assert uid_of(await mirror.copy(VOLUME_CLAIMS, "data")) == uid_of(volume)


async def test_a_lost_volume_is_replaced_by_an_empty_one_only_when_the_loss_is_accepted(mirror):
    def notes(claim):
        return {key for key in claim["metadata"]["annotations"] if "los" in key}

    first = await bound_volume(mirror)
    await mirror.delete_copy(VOLUME_CLAIMS, "data")
    await mirror.wait_for_event("data", "VolumeLost")
    assert await mirror.copy(VOLUME_CLAIMS, "data") is None
    await mirror.wait_for_source(VOLUME_CLAIMS, "data", lambda it: notes(it) == {"sandfleet.io/volume-lost"})

    accepted = {"metadata": {"annotations": {"sandfleet.io/accept-data-loss": "true"}}}
    await mirror.hub.patch(VOLUME_CLAIMS, mirror.namespace, "data", accepted)
    empty = await mirror.wait_for_copy(VOLUME_CLAIMS, "data", lambda copy: uid_of(copy) != uid_of(first))
    await mirror.wait_for_source(VOLUME_CLAIMS, "data", lambda claim: not notes(claim))
    assert not notes(empty)


@pytest.mark.parametrize("namespace", [SYSTEM_NAMESPACE, "kube-system"])
async def test_the_command_refuses_a_system_namespace(world, namespace):
    refusal = await world.run("sandfleet", "offload", namespace, "--timeout", "0", expect=1)
    assert "is a system namespace" in refusal
    assert await world.kube.get(OFFLOADINGS, namespace, "offloading") is None


async def test_a_system_namespace_is_refused_and_what_was_copied_of_it_is_taken_back(fleet):
    hub_id = await cluster_id(fleet.kube)

    def marks(kind, name):
        fields = marked(Origin(MEMBER, kind, SYSTEM_NAMESPACE, name, ""), hub_id, {}, {}, None)
        return {"metadata": {part: fields[f"metadata/{part}"] for part in ("labels", "annotations")}}

    async with Mirror(fleet, SYSTEM_NAMESPACE) as mirror:
        mirror.remote = remote = f"old-{fleet.namespace}"
        await mirror.member.create(NAMESPACES, {"metadata": {"name": remote}})
        await mirror.put_in_member(SECRETS, "Secret", "keys")
        await mirror.member.patch(SECRETS, remote, "keys", marks("secret", "keys"))
        await mirror.apply_offloading(namespaceMappingStrategy="SelectedName", remoteNamespaceName=remote)
        await mirror.wait_for_phase("Refused")

        await mirror.member.patch(NAMESPACES, "", remote, marks("namespace", SYSTEM_NAMESPACE))
        await wait_until_kept(mirror)
        await mirror.wait_for_no_copy(SECRETS, "keys")
        assert [each async for each in mirror.member.items(SECRETS, remote)] == []


async def test_a_secret_is_copied_while_it_is_used_and_before_its_user(mirror):
    async def copied():
        return {name_of(each) async for each in mirror.member.items(SECRETS, mirror.remote)} - {"pod-token"}

    for name in ("unused", "optional", "tls", "pod-token"):
        await mirror.put(SECRETS, "Secret", name, data={"key": b64("value")})
    await mirror.put(SECRETS, "Secret", "skipped", annotations=SKIP | ALLOW)
    await mirror.put(SECRETS, "Secret", "opted-in", annotations=ALLOW)
    await mirror.wait_for_copy(SECRETS, "opted-in")
    await mirror.settle()
    assert await copied() == {"opted-in"}

    sources = [{"secretRef": {"name": name, "optional": True}} for name in ("optional", "skipped", "absent")]
    await mirror.run_pod(envFrom=sources)
    backend = {"service": {"name": "web", "port": {"number": 80}}}
    spec = {"defaultBackend": backend, "tls": [{"secretName": "tls"}]}
    await mirror.put(INGRESSES, "Ingress", "web", spec=spec)
    ingress = await mirror.wait_for_copy(INGRESSES, "web")
    assert await copied() == {"opted-in", "optional", "tls"}
    secret = await mirror.copy(SECRETS, "tls")
    assert int(secret["metadata"]["resourceVersion"]) < int(ingress["metadata"]["resourceVersion"])
    assert "key" not in (await mirror.copy(SECRETS, "pod-token"))["data"]

    await mirror.put_in_member(
        PODS, "Pod", "theirs", **pod_template(envFrom=[{"secretRef": {"name": "tls"}}])
    )
    await mirror.fleet.delete(INGRESSES, "web")
    await mirror.fleet.delete(PODS, "pod")
    await mirror.wait_for_event("tls", "FailedReflection", "the member's pod theirs")
    await eventually_equal(copied, {"opted-in", "tls"})


async def test_a_pod_runs_in_its_runtime_class_or_not_at_all(mirror):
    name = mirror.namespace
    runtime_class = {"metadata": {"name": name}, "handler": "runsc"}
    await mirror.hub.create(RUNTIME_CLASSES, runtime_class)
    await mirror.put(PODS, "Pod", "pod", **remote_pod(spec={"runtimeClassName": name}))
    waiting = await mirror.wait_for_source(
        PODS, "pod", lambda pod: "reason" in pod["status"] or "startTime" in pod["status"]
    )
    assert (waiting["status"].get("reason"), await mirror.copy(PODS, "pod")) == ("OffloadingBackOff", None)
    await mirror.wait_for_event("pod", "FailedReflection", "RuntimeClass")

    await mirror.member.create(RUNTIME_CLASSES, runtime_class)
    assert (await mirror.wait_for_copy(PODS, "pod"))["spec"]["runtimeClassName"] == name


async def test_a_virtual_node_has_a_provider_id_that_is_no_clouds(fleet):
    node = await eventually(lambda: fleet.kube.get(NODES, "", NODE))
    assert node["spec"].get("providerID") == f"sandfleet://{NODE}"


async def test_a_member_is_removed_under_its_pods_only_on_an_explicit_word(fleet, clusters):
    name = clusters.name
    await clusters.apply()
    opened = {"metadata": {"annotations": {"sandfleet.io/open-to": fleet.namespace}}}
    await fleet.kube.patch(PEDIA_CLUSTERS, "", name, opened)
    async with Mirror(fleet) as mirror:
        await mirror.offload(clusterSelector=only(name))
        await mirror.put(PODS, "Pod", "web", **remote_pod(name))
        await mirror.wait_until_ready("web")
        try:
            asked = await fleet.run("sandfleet", "clusters", "remove", name, expect=1)
            assert ("1 offloaded pod" in asked, "--yes" in asked) == (True, True)
            assert "deletionTimestamp" not in (await clusters.get())["metadata"]

            await fleet.kube.call("DELETE", PEDIA_CLUSTERS.path("", name))
            await clusters.wait_for("Draining", "InUse", message="1 offloaded pod")
            node = await until(
                lambda: fleet.kube.get(NODES, "", f"virtual-{name}"),
                lambda node: "sandfleet.io/closed" in str(node["spec"]["taints"]),
            )
            assert is_ready(node)
            await mirror.hub.patch(PODS, mirror.namespace, "web", {"metadata": {"labels": {"still": "yes"}}})
            await mirror.wait_for_copy(PODS, "web", lambda copy: "still" in copy["metadata"]["labels"])
        finally:
            await fleet.run("sandfleet", "clusters", "remove", name, "--yes")
            await mirror.member.call("DELETE", NAMESPACES.path("", mirror.remote))
        assert await clusters.get() is None
