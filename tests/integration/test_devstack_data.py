"""A local stack that is started again carries on with its data."""

import os

import pytest

from sandfleet.devstack import Stack, StackOptions
from sandfleet.devstack.host_ports import HOST_ADDRESS
from sandfleet.devstack.nats_server import tenants_path
from sandfleet.resources.names import SANDBOX_SETS
from tests.support.internet import reached
from tests.support.waiting import eventually
from tests.support.world import World

pytestmark = pytest.mark.system

SERVICES = ["watcher", "pool-scaler", "pod-keeper", "claimer", "route-keeper", "gateway"]
CLOSED = {"allowInternetAccess": False}
TENANTS = "# Stands for the accounts that `sandfleet owners add` writes here.\n"


async def test_a_sandbox_its_files_and_every_credential_outlast_down_and_up(tmp_path):
    stack = Stack(tmp_path)
    options = StackOptions(services=SERVICES, pools=["base"], owner_pid=os.getpid())
    try:
        stack.up(options)
        world, variables = await World(stack, None).__aenter__(), stack.env
        try:
            sandbox = await world.client.claim("base", id="job", namespace="default", network=CLOSED)

            async def denials():
                return (await sandbox.denials()).denials

            await sandbox.files.write("kept", "text")
            await world.kube.patch(SANDBOX_SETS, "default", "base", {"spec": {"replicas": 1}})
            tenants_path(stack.directory).write_text(TENANTS)
            stack.down()

            stack.up(options)

            assert stack.env == variables and tenants_path(stack.directory).read_text() == TENANTS
            assert (await world.pool("base", "default"))["spec"]["replicas"] == 1
            again = await world.client.claim("base", id="job", namespace="default", network=CLOSED)
            assert again.id == sandbox.id
            assert await sandbox.files.read("kept") == b"text"
            assert not await reached(sandbox, f"udp://{HOST_ADDRESS}:7")
            assert [each.address for each in (await eventually(denials))] == [HOST_ADDRESS]
        finally:
            await world.close()
    finally:
        stack.down()
