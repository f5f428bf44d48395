"""Pools that run the agent, and the E2B SDKs pointed at a test's own stack and at nothing else."""

import os
from pathlib import Path
from urllib.parse import urlsplit

from sandfleet.devstack.e2b import pool_manifest
from sandfleet.resources.keys.api_keys import ApiKey, new_key, store_key
from sandfleet.resources.names import SYSTEM_NAMESPACE

SERVER = Path(__file__).with_name("sandbox_server.py")


def agent_spec(template="base", **changes):
    """The local stack's own pool, less its size."""
    spec = pool_manifest(template)["spec"] | changes
    del spec["replicas"]
    return spec


def container_of(spec):
    return spec["template"]["spec"]["containers"][0]


def claim(world, pool="pool", **options):
    return world.client.claim(pool, namespace=world.namespace, **options)


async def pod_home(world, name):
    uid = (await world.pod_of(name))["metadata"]["uid"]
    return world.stack.directory / "clusters" / "hub" / "pods" / uid / "home"


async def api_key(world, owner=None, namespace=None):
    key = new_key()
    grant = ApiKey(name=key[-8:], owner=owner or world.owner, namespace=namespace or world.namespace)
    await store_key(world.kube, SYSTEM_NAMESPACE, key, grant)
    return key


async def sdk_variables(world):
    variables = {name: value for name, value in world.stack.env.items() if name.startswith("E2B_")}
    assert {urlsplit(variables[name]).hostname for name in ("E2B_API_URL", "E2B_SANDBOX_URL")} == {
        "127.0.0.1"
    }
    assert variables["E2B_DOMAIN"].startswith("localhost:")
    return variables | {"E2B_API_KEY": await api_key(world)}


def misleading_variables():
    """Those of this process that could send an SDK elsewhere."""
    return [name for name in os.environ if name.startswith("E2B_") or name.lower().endswith("_proxy")]
