"""Checkpoints as kubectl makes them, and the local stack's store."""

from sandfleet.resources.names import CHECKPOINTS
from tests.support.waiting import eventually

KEEPER = "snapshot-keeper"


def create(world, name, metadata=None, namespace=None, **spec):
    return world.apply(CHECKPOINTS, "Checkpoint", name, namespace, metadata, spec=spec)


async def status_in(world, name, *phases, namespace=None):
    async def reached():
        status = (await world.kube.get(CHECKPOINTS, namespace or world.namespace, name))["status"]
        assert status["phase"] in phases, status
        return status

    return await eventually(reached)


async def outcome(world, name, metadata=None, namespace=None, **spec):
    """Creates one, and returns its final status."""
    await create(world, name, metadata, namespace, **spec)
    return await status_in(world, name, "Succeeded", "Failed", namespace=namespace)


def stored(world):
    """The folders of the owner's snapshots."""
    return sorted((world.stack.directory / "snapshots").glob(f"{world.owner}.*"))
