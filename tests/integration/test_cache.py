"""The runtime's cache, as it takes in the API server's answers."""

import asyncio
import contextlib

import pytest

from sandfleet.kube import HUB, NotFound
from sandfleet.kube.resource import PODS
from sandfleet.pod_keeper.pods import Pod
from sandfleet.runtime.caching.cache import Cache
from tests.support.world import UNSCHEDULABLE

RACES = 100


@pytest.mark.system
async def test_removing_a_pod_that_another_deletes_at_the_same_moment(world):
    """The API server answers some of the losers with a Pod that has no version."""
    pods = Cache(world.bus, lambda _: world.kube, PODS, Pod.read, stale_seconds=60)

    async def rival(pod):
        with contextlib.suppress(NotFound):
            await world.kube.delete(PODS, world.namespace, pod.key.name, uid=pod.uid)

    for race in range(RACES):
        pod = Pod.read(HUB, await world.apply(PODS, "Pod", f"pod-{race}", **UNSCHEDULABLE))
        await asyncio.gather(pods.remove(pod, unchanged=False), rival(pod), rival(pod))
    assert await world.objects(PODS) == []
