"""The object streams."""

import base64
import json
import signal

import aiohttp
import pytest

from sandfleet.bus.streams import last_message
from sandfleet.kube import Resource
from sandfleet.kube.credentials import load_credentials
from sandfleet.messages.subjects import token
from sandfleet.resources.names import SANDBOX_SETS, SANDBOX_TEMPLATES, SANDBOXES
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import SECRETS, name_of, pod_template

STREAM = "SANDFLEET_OBJECTS_hub"
TEMPLATES = "sandfleet.objects.hub.agents_kruise_io.v1alpha1.sandboxtemplates"
ROLES = Resource("rbac.authorization.k8s.io", "v1", "roles")
CLUSTER_ROLES = Resource("rbac.authorization.k8s.io", "v1", "clusterroles")
CONFIG_MAPS = Resource("", "v1", "configmaps")


async def apply_template(world, name, **container):
    return await world.apply(
        SANDBOX_TEMPLATES, "SandboxTemplate", name, spec={"template": pod_template(**container)}
    )


async def published(world, name, prefix=TEMPLATES):
    stored = await last_message(world.bus, STREAM, f"{prefix}.{world.namespace}.{token(name)}")
    return stored and json.loads(stored.body) | {"sequence": stored.sequence}


async def published_type(world, name):
    return (await published(world, name) or {}).get("type")


async def test_objects_are_published_as_the_contract_says(world):
    applied = await apply_template(world, "a.b")

    stored = await eventually(lambda: last_message(world.bus, STREAM, f"{TEMPLATES}.{world.namespace}.a_b"))

    del applied["metadata"]["managedFields"]
    assert json.loads(stored.body) == {"type": "put", "cluster": "hub", "partial": False, "object": applied}


async def test_g7_after_a_restart_only_differences_are_published_and_a_missed_delete_is_one(world):
    await world.full_pool(1)
    sandbox = (await world.claim("job"))["sandbox"]
    for name in ("same", "changed", "deleted", "recreated"):
        await apply_template(world, name)
    await eventually(lambda: published(world, "recreated"))
    same = await published(world, "same")
    await world.kill("watcher")
    changed = await apply_template(world, "changed", image="example:2")
    for name in ("deleted", "recreated"):
        await world.delete(SANDBOX_TEMPLATES, name)
    recreated = await apply_template(world, "recreated")
    await world.delete(SANDBOXES, sandbox["name"])

    await world.start("watcher")

    await eventually_equal(lambda: published_type(world, "deleted"), "delete")
    assert await published(world, "same") == same
    assert (await published(world, "changed"))["object"]["spec"] == changed["spec"]
    assert (await published(world, "recreated"))["object"]["metadata"]["uid"] == recreated["metadata"]["uid"]
    await eventually_equal(world.client.list, [])

    async def answer():
        async with world.http.get(
            f"{sandbox['url']}/80/", headers={"X-Access-Token": sandbox["token"]}
        ) as response:
            return (await response.json())["message"]

    await eventually_equal(answer, f"sandbox {sandbox['id']} was not found: it has ended")


@pytest.mark.system
async def test_a_watch_that_has_expired_is_listed_again(world):
    await apply_template(world, "deleted")
    proxy = await world.start_behind_proxy("watcher", lease_seconds=120)
    await eventually(
        lambda: world.metric("watcher", "sandfleet_watcher_lists_total", resource=str(SANDBOX_TEMPLATES))
    )
    proxy.replies_flow.clear()
    await world.delete(SANDBOX_TEMPLATES, "deleted")

    await world.kill("hub-apiserver")
    await world.start("hub-apiserver")  # Its watch cache starts afresh, so older versions get 410.
    proxy.drop_connections()
    proxy.replies_flow.set()

    await eventually_equal(lambda: published_type(world, "deleted"), "delete")
    assert (
        await world.metric("watcher", "sandfleet_watcher_lists_total", resource=str(SANDBOX_TEMPLATES)) >= 2
    )
    await world.full_pool(1)


@pytest.mark.system
async def test_a_purged_or_deleted_stream_is_refilled(world):
    await apply_template(world, "kept")
    for verb in ("PURGE", "DELETE"):
        await eventually(lambda: published(world, "kept"))
        await world.bus.jetstream_request(f"$JS.API.STREAM.{verb}.{STREAM}")
    await eventually(lambda: published(world, "kept"))
    await world.full_pool(1)


@pytest.mark.system
async def test_old_tombstones_are_purged_but_not_an_object_made_again(world):
    await world.restart("watcher", tombstone_seconds=1)
    for name in ("again", "gone"):
        await apply_template(world, name)
        await eventually_equal(lambda name=name: published_type(world, name), "put")
        await world.delete(SANDBOX_TEMPLATES, name)
    await apply_template(world, "again")

    await eventually_equal(lambda: published(world, "gone"), None)

    assert await published_type(world, "again") == "put"
    await apply_template(world, "gone")
    await eventually_equal(lambda: published_type(world, "gone"), "put")


@pytest.mark.system
async def test_a_thawed_watcher_does_not_overwrite_its_successor(world):
    await world.start("watcher-2")
    world.signal("watcher", signal.SIGSTOP)
    await apply_template(world, "box", image="example:old")
    await eventually(lambda: published(world, "box"))
    await world.delete(SANDBOX_TEMPLATES, "box")
    await eventually_equal(lambda: published_type(world, "box"), "delete")
    tombstone = await published(world, "box")

    world.signal("watcher", signal.SIGCONT)

    await eventually(
        lambda: "no longer leading" in world.stack.log_path("watcher").read_text().rpartition('"leading"')[2]
    )
    assert await published(world, "box") == tombstone


@pytest.mark.system
async def test_g8_g10_secret_odd_oversized_and_deep_objects_stop_nothing(world):
    also = "v1/secrets,v1/configmaps,rbac.authorization.k8s.io/v1/roles"
    await world.restart("watcher", also_watch=also, kubeconfig=world.stack.kubeconfig)
    secret, odd_names = base64.b64encode(b"hunter2-hunter2").decode(), ["a b:*.>", "..é", "x" * 5000]
    applied = {"kubectl.kubernetes.io/last-applied-configuration": secret}
    await world.apply(SECRETS, "Secret", "secret", metadata={"annotations": applied}, data={"key": secret})
    for name in odd_names:
        await world.kube.create(ROLES, {"metadata": {"name": name, "namespace": world.namespace}})
    await world.apply(CONFIG_MAPS, "ConfigMap", "huge", data={"small": "kept"})
    for half in ("a", "b"):  # As JSON, each is 3 MB.
        await world.kube.patch(CONFIG_MAPS, world.namespace, "huge", {"data": {half: "\x01" * 500_000}})
    deep = json.dumps(
        {
            "apiVersion": SANDBOX_SETS.api_version,
            "kind": "SandboxSet",
            "metadata": {"name": "deep"},
            "spec": {"replicas": 1, "template": pod_template(x="NEST")},
        }
    )
    await _post_raw(
        world, SANDBOX_SETS.path(world.namespace), deep.replace('"NEST"', "[" * 2000 + "]" * 2000)
    )

    await world.full_pool(1)

    core, roles = "sandfleet.objects.hub.core.v1", "sandfleet.objects.hub.rbac_authorization_k8s_io.v1.roles"
    for name in odd_names:
        assert (await eventually(lambda name=name: published(world, name, roles)))["object"]["metadata"][
            "name"
        ] == name

    async def huge():
        message = await published(world, "huge", f"{core}.configmaps")
        return message and (
            message["partial"],
            len(message["object"]["data"]),
            message["object"]["data"]["small"],
        )

    await eventually_equal(huge, (True, 2, "kept"))
    stripped = await eventually(lambda: published(world, "secret", f"{core}.secrets"))
    assert stripped["partial"]
    assert secret not in json.dumps(stripped)
    await world.wait_for_reason("InvalidSpec", "deep", saying="nested too deeply")


async def _post_raw(world, path, text):
    credentials = await load_credentials(str(world.stack.kubeconfig), None)
    headers = {"Authorization": credentials.authorization, "Content-Type": "application/json"}
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await session.post(credentials.server + path, data=text, headers=headers, ssl=credentials.tls)


@pytest.mark.system
async def test_g6_a_list_that_works_does_not_hide_a_watch_that_fails(world):
    role = await world.kube.get(CLUSTER_ROLES, "", "sandfleet-watcher")
    await world.kube.patch(
        CLUSTER_ROLES, "", name_of(role), {"rules": [rule | {"verbs": ["list"]} for rule in role["rules"]]}
    )
    try:
        await world.restart("watcher")

        async def has_aged():
            age = await world.metric("claimer", "sandfleet_cache_heard_age_seconds", resource=str(SANDBOXES))
            errors = await world.metric("watcher", "sandfleet_watcher_errors_total", resource=str(SANDBOXES))
            return (errors or 0) >= 6 and age > 5

        await eventually(has_aged)
    finally:
        await world.kube.patch(CLUSTER_ROLES, "", name_of(role), {"rules": role["rules"]})
    await world.full_pool(1)


@pytest.mark.system
async def test_a_watch_that_fails_is_not_resumed_since_the_server_may_have_another_history_now(world):
    proxy = await world.start_behind_proxy("watcher", lease_seconds=120)

    def lists():
        return world.metric("watcher", "sandfleet_watcher_lists_total", resource=str(SANDBOX_TEMPLATES))

    await eventually_equal(lists, 1)
    await apply_template(world, "seen-by-the-watch")
    await eventually_equal(lambda: published_type(world, "seen-by-the-watch"), "put")

    proxy.drop_connections()

    await eventually_equal(lists, 2)
