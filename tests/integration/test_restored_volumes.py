"""A member's volume goes with its claim's deletion, and outlasts a hub that was restored from a backup."""

from sandfleet.kube.resource import VOLUME_CLAIMS, VOLUMES
from tests.support.mirrors import uid_of
from tests.support.waiting import eventually_equal

SELECTED_NODE = {"volume.kubernetes.io/selected-node": "virtual-member-1"}
SPEC = {
    "storageClassName": "liqo",
    "accessModes": ["ReadWriteOnce"],
    "resources": {"requests": {"storage": "1Gi"}},
}


async def put_claim(mirror, name, annotations=SELECTED_NODE, **spec):
    await mirror.put(VOLUME_CLAIMS, "PersistentVolumeClaim", name, annotations=annotations, spec=SPEC | spec)


async def wait_until_bound(mirror, name):
    """Returns the claim, its placeholder and its copy."""
    claim = await mirror.wait_for_source(VOLUME_CLAIMS, name, lambda it: it["status"]["phase"] == "Bound")
    placeholder = await mirror.hub.get(VOLUMES, "", claim["spec"]["volumeName"])
    copy = await mirror.wait_for_copy(VOLUME_CLAIMS, name, lambda it: uid_of(placeholder) in str(it))
    return claim, placeholder, copy


async def delete_claim(mirror, name):
    await mirror.fleet.delete(VOLUME_CLAIMS, name)
    await mirror.fleet.wait_until_gone(VOLUME_CLAIMS, name)


async def test_a_restored_claim_finds_its_data_and_a_deleted_one_does_not(mirror):
    restored, before = ("as-saved", "unbound", "late"), {}
    for name in (*restored, "deleted"):
        await put_claim(mirror, name)
    for name in (*restored, "deleted"):
        before[name] = await wait_until_bound(mirror, name)

    await mirror.fleet.stop("reflector")
    for name in before:
        await delete_claim(mirror, name)
    # A restored hub has none of its former objects, though it may have some that look the same.
    for name in restored:
        await mirror.hub.call("DELETE", VOLUMES.path("", volume_of(before[name][0])))
    for name in restored:
        await eventually_equal(
            lambda name=name: mirror.hub.get(VOLUMES, "", volume_of(before[name][0])), None
        )
    claim, placeholder, _ = before["as-saved"]
    saved = {part: placeholder["metadata"][part] for part in ("name", "labels", "annotations")}
    await mirror.hub.create(VOLUMES, {"metadata": saved, "spec": placeholder["spec"]})
    await put_claim(mirror, "as-saved", claim["metadata"]["annotations"], volumeName=volume_of(claim))
    await put_claim(mirror, "unbound", {})
    await put_claim(mirror, "deleted")
    await mirror.fleet.start("reflector")

    await mirror.wait_for_event("offloading", "VolumeKept", "late")
    await put_claim(mirror, "late")
    for name in restored:
        claim, _, copy = await wait_until_bound(mirror, name)
        assert (uid_of(copy), "deletionTimestamp" in copy["metadata"]) == (uid_of(before[name][2]), False)
        assert SELECTED_NODE.items() <= claim["metadata"]["annotations"].items()
    assert uid_of((await wait_until_bound(mirror, "deleted"))[2]) != uid_of(before["deleted"][2])

    await delete_claim(mirror, "as-saved")
    await mirror.wait_for_no_copy(VOLUME_CLAIMS, "as-saved")


def volume_of(claim):
    return claim["spec"]["volumeName"]
