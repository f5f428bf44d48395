"""A member keeps its credentials for as long as it may have workloads."""

import pytest

from sandfleet.kube import Forbidden
from sandfleet.resources.fleet.members import PODS_FINALIZER
from sandfleet.resources.names import PEDIA_CLUSTERS
from tests.support.mirrors import MEMBER, until


async def test_a_member_that_takes_workloads_is_not_deleted_in_the_foreground(fleet):
    async def try_deleting(**options):
        await fleet.kube.call("DELETE", PEDIA_CLUSTERS.path("", MEMBER), {"dryRun": ["All"], **options})

    await until(
        lambda: fleet.kube.get(PEDIA_CLUSTERS, "", MEMBER),
        lambda cluster: PODS_FINALIZER in cluster["metadata"]["finalizers"],
    )
    with pytest.raises(Forbidden, match="leave out --cascade=foreground"):
        await try_deleting(propagationPolicy="Foreground")
    await try_deleting(propagationPolicy="Background")
    await try_deleting()
