"""What both stand-in nodes report when a pod's image changes or cannot be pulled."""

from contextlib import aclosing

import pytest

from sandfleet.kube.client import STRATEGIC_PATCH
from sandfleet.kube.resource import PODS
from tests.support.waiting import eventually
from tests.support.world import is_ready

BAD = "registry.invalid/app:1"
DIGEST = "sha256:" + "ab" * 32
IDENTITY = ("containerID", "image", "imageID")
WAIT_SECONDS = 60


@pytest.fixture(params=["world", "live_world"])
def node(request):
    return request.getfixturevalue(request.param)


async def create(world, image, **spec):
    container = {"name": "main", "image": image, "command": ["sleep", "600"]}
    return await world.apply(
        PODS, "Pod", "pod", spec={"restartPolicy": "Never", "containers": [container], **spec}
    )


async def set_image(world, image, field="containers", name="main"):
    patch = {"spec": {field: [{"name": name, "image": image}]}}
    await world.kube.patch(PODS, world.namespace, "pod", patch, content_type=STRATEGIC_PATCH)


async def until(world, holds, field="containerStatuses"):
    async def probe():
        pod = await world.kube.get(PODS, world.namespace, "pod")
        return next(((pod, status) for status in pod["status"].get(field, ()) if holds(status)), None)

    return await eventually(probe, WAIT_SECONDS)


async def running(world, image):
    return await until(world, lambda status: status["ready"] and status["image"] == image)


async def not_pulled(world, image, field="containerStatuses"):
    def names_it(status):
        waiting = status["state"].get("waiting", {})
        return waiting.get("reason") == "ErrImagePull" and image in waiting["message"]

    return await until(world, names_it, field)


async def phases_between(world, first, last):
    phases, start = set(), first["metadata"]["resourceVersion"]
    watch = world.kube.watch(
        PODS, start, seconds=WAIT_SECONDS, fields=f"metadata.namespace={world.namespace}"
    )
    async with aclosing(watch):
        async for events in watch:
            for pod in (event["object"] for event in events if event["type"] == "MODIFIED"):
                phases.add(pod["status"]["phase"])
                if pod["metadata"]["resourceVersion"] == last["metadata"]["resourceVersion"]:
                    return phases
    raise AssertionError(f"the watch ended early, after {phases}")


async def test_a_pod_stays_pending_until_its_image_can_be_pulled(node):
    await create(node, BAD)
    pod, status = await not_pulled(node, BAD)
    assert (pod["status"]["phase"], is_ready(pod)) == ("Pending", False)
    assert (status.get("containerID"), status["imageID"], status["lastState"]) == (None, "", {})

    await set_image(node, "app:1")
    pod, status = await running(node, "app:1")
    assert (pod["status"]["phase"], is_ready(pod), status["restartCount"]) == ("Running", True, 0)


async def test_a_failed_pull_stops_the_old_container_and_changing_back_recovers(node):
    await create(node, "app:1")
    first, before = await running(node, "app:1")
    for image in (BAD, "other.invalid:5000/app:2"):
        await set_image(node, image)
        pod, status = await not_pulled(node, image)
        assert not is_ready(pod)
        assert [status[field] for field in IDENTITY] == [before[field] for field in IDENTITY]
        assert "terminated" in status["lastState"]

    await set_image(node, "app:1")
    last, after = await running(node, "app:1")
    assert after["containerID"] != before["containerID"]
    assert (after["imageID"], after["restartCount"]) == (before["imageID"], 1)
    assert await phases_between(node, first, last) == {"Running"}


async def test_two_tags_of_one_digest_share_an_image_id_but_not_a_container(node):
    old, new = (f"host:5000/app:{tag}@{DIGEST}" for tag in (1, 2))
    await create(node, old)
    first, before = await running(node, old)
    await set_image(node, new)
    last, after = await running(node, new)

    assert before["imageID"] == after["imageID"] == f"host:5000/app@{DIGEST}"
    assert before["containerID"] != after["containerID"]
    assert await phases_between(node, first, last) == {"Running"}


async def test_an_init_container_that_cannot_be_pulled_holds_back_the_rest(node):
    await create(node, "app:1", initContainers=[{"name": "prepare", "image": BAD}])
    pod, _ = await not_pulled(node, BAD, "initContainerStatuses")
    assert pod["status"]["phase"] == "Pending"
    assert "waiting" in pod["status"]["containerStatuses"][0]["state"]

    await set_image(node, "prepare:1", "initContainers", "prepare")
    assert is_ready((await running(node, "app:1"))[0])


@pytest.mark.system
async def test_an_image_that_changed_while_the_node_was_stopped_does_not_fail_the_pod(live_world):
    await create(live_world, "app:1")
    first, _ = await running(live_world, "app:1")
    await live_world.stop("hub-node")
    await set_image(live_world, "app:2")
    await live_world.start("hub-node")

    last, _ = await running(live_world, "app:2")
    assert await phases_between(live_world, first, last) == {"Running"}
