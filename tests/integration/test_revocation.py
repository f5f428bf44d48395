"""What a new tenant or key gets, and what is left of it once it is removed."""

import asyncio
import json

import aiohttp
import pytest
from e2b import AsyncSandbox

from sandfleet.cli.access import owner_objects
from sandfleet.cli.observe.doctor.access import check_owners
from sandfleet.client import AsyncClient, SandfleetError
from sandfleet.kube import KubeError
from sandfleet.resources.names import SANDBOX_OWNERS, SYSTEM_NAMESPACE
from tests.support.agent_pools import agent_spec
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import code

SERVE = "python3 -m http.server 8000 --bind $POD_IP"


async def add_tenant(world, *options):
    added = await world.run("sandfleet", "owners", "add", world.owner, "-o", "json", *options)
    return json.loads(added)["natsUrl"]


async def test_a_new_tenant_may_use_no_pool_and_a_new_key_has_a_limit(world):
    await world.full_pool(1)
    url = await add_tenant(world)
    await world.run("sandfleet", "keys", "create", f"{world.owner}-key")
    await world.run("sandfleet", "keys", "create", f"{world.owner}-ci", "--owner", f"{world.owner}-team")

    async with AsyncClient(url, owner=world.owner) as tenant:
        with pytest.raises(SandfleetError, match="its namespaces: none"):
            await tenant.claim("pool", namespace=world.namespace)
    for owner in (world.owner, f"{world.owner}-key", f"{world.owner}-team"):
        assert (await world.kube.get(SANDBOX_OWNERS, "", owner))["spec"]["fallbackMaxSandboxes"] == 100

    with pytest.raises(KubeError, match="would follow the default policy"):
        await world.kube.call("DELETE", SANDBOX_OWNERS.path("", world.owner))
    assert world.owner not in str(await check_owners(world.kube, SYSTEM_NAMESPACE))

    # A tenant of an earlier release has no object, and keeps its access when it is added again.
    await world.delete_owner(world.owner)
    await world.delete_owner(f"{world.owner}-team")
    warned = {each.found for each in await check_owners(world.kube, SYSTEM_NAMESPACE)}
    assert {found for found in warned if world.owner in found} == {
        f"the tenant {world.owner} has no namespaces and no maxSandboxes of its own",
        f"the key {world.owner}-ci acts as {world.owner}-team, which has no maxSandboxes of its own",
    }
    assert await add_tenant(world) == url
    assert (await world.claim("as-before"))["status"] == "claimed"


class Doors:
    """Every way into a sandbox that somebody has been given."""

    def __init__(self, world, sandbox, info):
        self._world = world
        self._requests = {
            "token": (info.url_for(49983, "/envs"), info.headers),
            "preview token": (info.url_for(8000, "/"), {"E2B-Traffic-Access-Token": info.preview_token}),
            "public preview": (info.url_for(8000, "/"), {}),
            "signed URL": (sandbox.download_url("kept", use_signature_expiration=3600), {}),
        }

    @classmethod
    async def to(cls, world, sandbox):
        return cls(world, sandbox, await world.client.get(sandbox.sandbox_id))

    async def open(self):
        found = set()
        for name, (url, headers) in self._requests.items():
            async with self._world.http.get(url, headers=headers) as response:
                if response.ok:
                    found.add(name)
                else:
                    assert response.status in (401, 403), (name, await response.text())
        return found


ALL = {"token", "preview token", "public preview", "signed URL"}


async def sandbox_in_use(world):
    await world.full_pool(1, "base", **agent_spec())
    sandbox = await AsyncSandbox.create(timeout=600)
    await sandbox.files.write("kept", "data")
    await (await sandbox.commands.run(SERVE, background=True, timeout=0)).disconnect()
    doors = await Doors.to(world, sandbox)
    await eventually_equal(doors.open, ALL)
    return sandbox, doors


async def key_status(world, key):
    url = f"{world.stack.env['E2B_API_URL']}/sandboxes"
    async with world.http.get(url, headers={"X-API-KEY": key}) as response:
        return response.status


@pytest.mark.system
async def test_revoking_a_key_revokes_what_it_could_see_and_its_successor_gets_new_tokens(e2b_world):
    world, create = e2b_world, ("sandfleet", "keys", "create", f"{e2b_world.owner}-leaked")
    sandbox, old = await sandbox_in_use(world)
    await world.run(*create, "--owner", world.owner, "-n", world.namespace)
    info = await world.client.get(sandbox.sandbox_id)
    endless = asyncio.ensure_future(info.run("touch started; sleep infinity"))
    await eventually(lambda: sandbox.files.exists("started"))

    await world.run("sandfleet", "keys", "revoke", create[-1])

    await eventually_equal(old.open, set())
    with pytest.raises((SandfleetError, aiohttp.ClientError)):
        await endless
    again = await AsyncSandbox.connect(sandbox.sandbox_id)
    await eventually_equal((await Doors.to(world, again)).open, ALL - {"public preview"})
    assert (await again.commands.run("cat kept")).stdout == "data"

    later = await AsyncSandbox.create()
    assert (await later.commands.run("echo new")).stdout == "new\n"
    name = (await world.client.get(later.sandbox_id)).name
    assert "sandfleet.io/token-generation" not in (await world.sandbox(name))["metadata"]["annotations"]


@pytest.mark.system
async def test_removing_a_tenant_revokes_its_keys_and_tokens_and_keeps_its_data(e2b_world):
    world = e2b_world
    sandbox, old = await sandbox_in_use(world)
    await add_tenant(world)  # Its key's namespace stays open to it.
    assert (await world.ask("pools", {"namespace": world.namespace}))["pools"]

    await world.run("sandfleet", "owners", "remove", world.owner)

    await eventually_equal(old.open, set())
    await eventually_equal(lambda: key_status(world, sandbox.connection_config.api_key), 401)
    assert code(await world.claim("more", pool="base")) == "forbidden"
    assert (await world.client.get(sandbox.sandbox_id)).token is None

    await add_tenant(world)

    async def read_back():
        info = await world.client.get(sandbox.sandbox_id)
        assert info.token
        async with world.http.get(info.url_for(49983, "/files?path=kept"), headers=info.headers) as response:
            return await response.text()

    await eventually_equal(read_back, "data")
    await world.delete_owner(world.owner)
    assert await old.open() == set()


async def test_a_new_password_brings_new_tokens_unless_they_are_to_be_kept(world):
    async def generation():
        return (await world.sandbox(name))["metadata"]["annotations"].get("sandfleet.io/token-generation")

    await world.full_pool(1)
    name = (await world.claim("job"))["sandbox"]["name"]

    await add_tenant(world, "--namespaces", world.namespace, "--rotate", "--keep-tokens")
    assert await generation() is None
    await add_tenant(world, "--rotate")
    assert await generation()


async def test_a_revocation_that_no_claimer_has_carried_out_is_no_success(world, monkeypatch):
    monkeypatch.setattr(owner_objects, "REVOKE_SECONDS", 0)
    await world.full_pool(1)
    name = (await world.claim("job"))["sandbox"]["name"]

    with pytest.raises(SandfleetError, match=f"such as {name}, keep their tokens"):
        await owner_objects.wait_until_revoked(world.kube, world.owner, owner_objects.revoking())
