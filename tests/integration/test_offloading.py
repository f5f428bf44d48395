"""NamespaceOffloading, the commands for it, and what survives a restart."""

import json

import pytest

from sandfleet.kube import Rejected, Resource
from sandfleet.kube.resource import CONFIG_MAPS, NAMESPACES, NODES, PODS, SECRETS, SERVICES
from sandfleet.resources.names import OFFLOADINGS, PEDIA_CLUSTERS
from sandfleet.runtime.tasks import for_each
from tests.support.clusters import b64
from tests.support.mirrors import ALLOW, MEMBER, Mirror, only, uid_of, until, version_of
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import is_ready

OPEN_TO = "sandfleet.io/open-to"


def reasons(status):
    return {
        member: [each["reason"] for each in entries]
        for member, entries in status["remoteNamespacesConditions"].items()
    }


async def test_the_commands_offload_narrow_and_unoffload(fleet):
    async with Mirror(fleet) as mirror:
        namespace = fleet.namespace
        shown = json.loads(await fleet.run("sandfleet", "offload", namespace, "-o", "json"))
        mirror.remote = remote = shown["status"]["remoteNamespaceName"]
        assert remote.startswith(f"{namespace}-hub-")
        assert reasons(shown["status"]) == {
            member: ["ClusterSelected", "NamespaceCreated"] for member in fleet.members
        }
        await mirror.run_pod("web")

        for option, code, message in (
            ("--cluster=member-l", 1, "no member 'member-l'; the members are: member-1, member-2"),
            ("--selector=regoin=eu", 1, "selects no member"),
            ("--remote-name=Bad_Name", 2, "cannot be the name of a namespace"),
        ):
            assert message in await fleet.run("sandfleet", "offload", namespace, option, "-y", expect=code)
        assert (await mirror.offloading())["metadata"]["generation"] == 1
        closing = ("clusters", "add", "--context", "member-2", "--open-to", "others")
        assert f"{remote} and its volumes are kept" in await fleet.run("sandfleet", *closing, expect=1)

        asked = await fleet.run("sandfleet", "offload", namespace, "--cluster", MEMBER, expect=1)
        assert ("In member-2, this ends" in asked, "In member-1" in asked, "--yes" in asked) == (
            True,
            False,
            True,
        )
        assert "member-2  Kept" in await fleet.run(
            "sandfleet", "offload", namespace, "--cluster", MEMBER, "-y"
        )

        asked = await fleet.run("sandfleet", "unoffload", namespace, expect=1)
        assert f"In member-1, this deletes the namespace {remote}" in asked
        assert "Pods that stop: web" in asked
        assert "deletionTimestamp" not in (await mirror.offloading())["metadata"]
        assert await fleet.metric("reflector", "sandfleet_reflection_items_total", namespace=namespace)

        assert "no longer offloaded" in await fleet.run("sandfleet", "unoffload", namespace, "--yes")
        for member in fleet.members.values():
            assert await member.get(NAMESPACES, "", remote) is None
        await eventually_equal(
            lambda: fleet.metric("reflector", "sandfleet_reflection_items_total", namespace=namespace), None
        )
        await mirror.wait_until_told(f"Namespace/{namespace}", "reflection_deleted")


async def test_names_are_chosen_once_and_a_foreign_namespace_is_neither_adopted_nor_deleted(fleet):
    async with Mirror(fleet) as mirror, Mirror(fleet, await fleet.new_namespace()) as rival:
        theirs = await mirror.member.create(NAMESPACES, {"metadata": {"name": fleet.namespace}})
        await mirror.apply_offloading(namespaceMappingStrategy="EnforceSameName", clusterSelector={})
        status = await mirror.wait_for_phase("SomeFailed")
        assert reasons(status)[MEMBER] == ["ClusterSelected", "CreationLoopBackOff"]
        await mirror.wait_for_event("offloading", "FailedReflection", "is not ours")
        await eventually(lambda: fleet.members["member-2"].get(NAMESPACES, "", fleet.namespace))

        chosen = {"namespaceMappingStrategy": "SelectedName", "remoteNamespaceName": fleet.namespace}
        await rival.apply_offloading(**chosen, clusterSelector=only("member-2"))
        await rival.wait_for_phase("AllFailed")
        with pytest.raises(Rejected, match="unoffload first"):
            await rival.apply_offloading(**chosen | {"remoteNamespaceName": "another"})

        await fleet.delete(OFFLOADINGS, "offloading")
        await fleet.wait_until_gone(OFFLOADINGS, "offloading")
        assert version_of(await mirror.member.get(NAMESPACES, "", fleet.namespace)) == version_of(theirs)
        await until(rival.offloading, lambda found: "sandfleet.io/remote-names" in str(found["status"]))
        await rival.allow_name(fleet.namespace, "member-2")
        assert (await rival.wait_for_phase("Ready"))["remoteNamespaceName"] == fleet.namespace


@pytest.mark.parametrize(
    ("name", "spec", "message"),
    [
        ("other", {}, "must be named offloading"),
        ("offloading", {"namespaceMappingStrategy": "SelectedName"}, "needs remoteNamespaceName"),
        *(
            (
                "offloading",
                {"namespaceMappingStrategy": "SelectedName", "remoteNamespaceName": name},
                "reserved",
            )
            for name in ("kube-flannel", "theirs-hub-0a1b2c")
        ),
        ("offloading", {"clusterSelector": only()}, "need some"),
    ],
)
async def test_an_invalid_offloading_is_refused_in_either_version(world, name, spec, message):
    for version in ("v1alpha1", "v1beta1"):
        with pytest.raises(Rejected, match=message):
            await world.apply(
                Resource(OFFLOADINGS.group, version, OFFLOADINGS.plural),
                "NamespaceOffloading",
                name,
                spec=spec,
            )


async def test_only_a_member_that_is_open_to_a_namespace_and_selected_is_used(fleet, clusters):
    async def edit(labels=None, **annotations):
        metadata = {"labels": labels or {}, "annotations": annotations}
        await fleet.kube.patch(PEDIA_CLUSTERS, "", clusters.name, {"metadata": metadata})

    def node():
        return fleet.kube.get(NODES, "", f"virtual-{clusters.name}")

    await clusters.apply()
    async with Mirror(fleet) as mirror:
        large = {"matchExpressions": [{"key": "size", "operator": "Gt", "values": ["9"]}]}
        await mirror.apply_offloading(clusterSelector={"nodeSelectorTerms": [large]})
        await edit({"size": "10"}, **{OPEN_TO: "other-*"})
        assert (await until(node, is_ready))["metadata"]["labels"]["size"] == "10"
        await until(
            mirror.offloading, lambda now: reasons(now["status"]).get(clusters.name) == ["ClusterNotOpen"]
        )
        assert (await mirror.wait_for_phase("NoClusterSelected"))["remoteNamespaceName"]

        await edit(**{OPEN_TO: "other-*, test-*"})
        remote = (await mirror.wait_for_phase("Ready"))["remoteNamespaceName"]
        await edit(**{OPEN_TO: "Test_*"})
        await until(node, lambda now: not is_ready(now))
        await mirror.settle()
        assert "deletionTimestamp" not in (await mirror.member.get(NAMESPACES, "", remote))["metadata"]

        await edit(**{OPEN_TO: None})
        await until(node, lambda now: "sandfleet.io/closed" in str(now["spec"]["taints"]))
        await mirror.wait_for_event("offloading", "MirrorKept", remote)
        assert "deletionTimestamp" not in (await mirror.member.get(NAMESPACES, "", remote))["metadata"]

        await fleet.run("sandfleet", "unoffload", fleet.namespace, "--cluster", clusters.name, "--yes")
        await eventually_equal(node, None)
        assert await mirror.member.get(NAMESPACES, "", remote) is None


async def test_an_offloading_is_not_narrowed_to_a_member_that_is_closed_to_it(fleet, clusters):
    await clusters.apply()
    async with Mirror(fleet) as mirror:
        await mirror.apply_offloading()
        await mirror.wait_for_phase("Ready")

        narrowing = ("offload", fleet.namespace, "--cluster", clusters.name, "--yes")
        refusal = await fleet.run("sandfleet", *narrowing, expect=1)

        assert "selects no member that is open" in refusal
        assert (await mirror.offloading())["metadata"]["generation"] == 1


async def test_pod_security_follows_the_hubs_namespace_and_never_weakens_the_members(fleet):
    def levels(namespace):
        labels = namespace["metadata"]["labels"]
        return [labels.get(f"pod-security.kubernetes.io/{mode}") for mode in ("enforce", "warn")]

    async def label(kube, namespace, **modes):
        labels = {f"pod-security.kubernetes.io/{mode}": level for mode, level in modes.items()}
        await kube.patch(NAMESPACES, "", namespace, {"metadata": {"labels": labels}})

    async def wait_for(*wanted):
        await until(
            lambda: mirror.member.get(NAMESPACES, "", mirror.remote), lambda n: levels(n) == [*wanted]
        )

    async def set_floor(level):
        annotations = {"sandfleet.io/pod-security": level}
        await fleet.kube.patch(PEDIA_CLUSTERS, "", MEMBER, {"metadata": {"annotations": annotations}})

    async with Mirror(fleet) as mirror:
        await label(mirror.hub, mirror.namespace, enforce="baseline")
        await mirror.offload()
        assert levels(await mirror.member.get(NAMESPACES, "", mirror.remote)) == ["baseline", None]
        await label(mirror.member, mirror.remote, enforce=None, warn="restricted")
        await wait_for("baseline", "restricted")
        await label(mirror.hub, mirror.namespace, enforce="privileged", warn="baseline")
        await set_floor("restricted")
        try:
            await wait_for("restricted", "restricted")
            await set_floor("privileged")
            await wait_for(None, "restricted")
            await set_floor(None)
            await wait_for("baseline", "restricted")
        finally:
            await set_floor(None)


async def test_what_changed_while_the_reflector_was_away_is_caught_up(mirror):
    fleet = mirror.fleet
    for name in ("deleted", "replaced"):
        await mirror.put(CONFIG_MAPS, "ConfigMap", name, immutable=True, data={"key": "old"})
        await mirror.wait_for_copy(CONFIG_MAPS, name)
    async with Mirror(fleet, await fleet.new_namespace()) as renamed:
        await renamed.offload()
        await fleet.stop("reflector")
        for name in ("deleted", "replaced"):
            await fleet.delete(CONFIG_MAPS, name)
        await mirror.put(CONFIG_MAPS, "ConfigMap", "replaced", immutable=True, data={"key": "new"})
        await fleet.kube.patch(
            OFFLOADINGS, renamed.namespace, "offloading", {"metadata": {"finalizers": None}}
        )
        await fleet.kube.call("DELETE", OFFLOADINGS.path(renamed.namespace, "offloading"))
        await renamed.apply_offloading(namespaceMappingStrategy="EnforceSameName")
        await fleet.wipe_nats()
        await fleet.start("reflector")

        await mirror.wait_for_no_copy(CONFIG_MAPS, "deleted")
        await mirror.wait_for_copy(CONFIG_MAPS, "replaced", lambda copy: copy["data"] == {"key": "new"})
        assert (await renamed.wait_for_phase("Ready"))["remoteNamespaceName"] == renamed.namespace
        await renamed.wait_until_told(f"Namespace/{renamed.namespace}", "mirror_kept", renamed.remote)


async def test_g7_restarting_with_200_offloaded_namespaces_changes_no_object(own_fleet):
    fleet, names = own_fleet, [f"many-{number}" for number in range(200)]
    mirror = Mirror(fleet)
    await mirror.offload()
    await mirror.run_pod()
    await mirror.put(SERVICES, "Service", "web", spec={"type": "NodePort", "ports": [{"port": 80}]})

    async def fill(name):
        await fleet.kube.create(NAMESPACES, {"metadata": {"name": name}})
        await fleet.apply(CONFIG_MAPS, "ConfigMap", "it", name, data={"key": name})
        await fleet.apply(SECRETS, "Secret", "it", name, {"annotations": ALLOW}, data={"key": b64(name)})
        await fleet.apply(OFFLOADINGS, "NamespaceOffloading", "offloading", name)

    async def copies(resource):
        return len(
            [obj async for obj in mirror.member.items(resource, labels="virtualkubelet.liqo.io/origin")]
        )

    async def writes():
        """Refused and no-op ones count too."""
        counts = [await fleet.api_writes_in_detail(cluster) for cluster in ("hub", MEMBER)]
        return [{kind: count for kind, count in each.items() if kind[2] != "leases"} for each in counts]

    async def quiet_writes():
        before = await writes()
        await mirror.settle()
        return before == await writes() and before

    await for_each(names, fill, at_once=8)
    await eventually_equal(lambda: copies(CONFIG_MAPS), 2 * len(names) + 1, 180)
    await eventually_equal(lambda: copies(SECRETS), len(names) + 1, 120)
    await eventually(lambda: _all_ready(fleet))
    pod = await mirror.wait_for_source(PODS, "pod", lambda pod: "labels" in pod["metadata"])
    await mirror.wait_for_event("pod", "Scheduled", "member-1-node")
    before = await eventually(quiet_writes)

    for service in ("reflector", "watcher"):
        await fleet.kill(service)
    for service in ("reflector", "watcher"):
        await fleet.start(service)

    async def looked_at_every_secret():
        count = await fleet.metric(
            "reflector", "sandfleet_reflection_items_total", kind="secret", outcome="unchanged"
        )
        return (count or 0) >= len(names)

    await eventually(looked_at_every_secret)
    await mirror.settle()
    after = await writes()
    for counts in (before, after):  # cluster-synchro reports the watcher's absence.
        counts[0].pop(("PATCH", PEDIA_CLUSTERS.group, "pediaclusters/status"), None)
    assert after == before
    assert (uid_of(pod), version_of(pod)) == (
        uid_of(now := await mirror.source(PODS, "pod")),
        version_of(now),
    )


async def _all_ready(fleet):
    phases = {each.get("status", {}).get("offloadingPhase") async for each in fleet.kube.items(OFFLOADINGS)}
    return phases == {"Ready"}
