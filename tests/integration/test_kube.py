"""What the real API server's refusals are taken to mean."""

import pytest

from sandfleet.kube import Denied, Kube, NotServed, Resource
from sandfleet.kube.credentials import load_credentials
from sandfleet.resources.names import SANDBOXES
from tests.support.world import SECRETS


async def test_only_a_missing_object_counts_as_absent(world):
    assert await world.kube.get(SANDBOXES, world.namespace, "nothing") is None
    for unknown in (Resource("example.com", "v1", "things"), Resource("", "v1", "things")):
        with pytest.raises(NotServed):
            await world.kube.get(unknown, world.namespace, "nothing")


async def test_a_missing_right_is_told_from_other_refusals(world):
    async with await Kube.connect(world.stack.service_env("pool-scaler")["SANDFLEET_KUBECONFIG"]) as scaler:
        with pytest.raises(Denied):
            await scaler.get(SECRETS, world.namespace, "any")


async def test_warnings_reach_who_asks_for_them(world):
    warnings, credentials = [], await load_credentials(str(world.stack.kubeconfig), None)
    async with Kube(credentials, None, "test", on_warning=warnings.append) as kube:
        await kube.create(SECRETS, {"metadata": {"namespace": world.namespace, "name": "a"}, "b": 1, "c": 2})
    assert warnings == ['unknown field "b"', 'unknown field "c"']
