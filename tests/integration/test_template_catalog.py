"""Templates' names, tags, policy and removal, through the bare verbs and kubectl."""

import asyncio
import base64
import json
import uuid

import nats
import pytest

from sandfleet.kube import Rejected
from sandfleet.kube.resource import SECRETS
from sandfleet.resources.names import POOL_AUTOSCALERS, SANDBOX_SETS, TEMPLATE_BUILDS, TEMPLATES
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import code, name_of, pod_template

IMAGE = "python:3.12-slim"
ENDLESS = [{"type": "RUN", "args": ["sleep 600"]}]


class Catalog:
    """One owner's verbs."""

    def __init__(self, world, owner=None, connection=None):
        self.world, self.owner, self.nats = world, owner or world.owner, connection or world.nats

    async def ask(self, verb, **body):
        data = json.dumps({"namespace": self.world.namespace, **body}).encode()
        return json.loads((await self.nats.request(f"sandfleet.api.{verb}.{self.owner}", data, 60)).data)

    async def refusal(self, verb, **body):
        reply = await self.ask(verb, **body)
        assert "error" in reply, reply
        return "{code}: {message}".format(**reply["error"])

    async def register(self, template, **fields):
        reply = await self.ask("register-build", id=str(uuid.uuid4()), template=template, **fields)
        assert "build" in reply, reply
        return reply["build"]["id"]

    async def start(self, template, sizes=None, **recipe):
        build = await self.register(template, **(sizes or {}))
        base = {} if "fromTemplate" in recipe else {"fromImage": IMAGE}
        reply = await self.ask("start-build", build=build, **(base | recipe))
        assert "build" in reply, reply
        return build

    async def ended(self, build):
        async def has_ended():
            reply = await self.ask("build-status", build=build, limit=0)
            assert reply.get("build", {}).get("state") in ("ready", "error"), reply
            return reply["build"]

        return await eventually(has_ended)

    async def build(self, template, sizes=None, **recipe):
        info = await self.ended(await self.start(template, sizes, **recipe))
        assert info["state"] == "ready", info
        return info

    async def resolved(self, template):
        reply = await self.ask("template", template=template)
        return code(reply) if "error" in reply else reply["template"]["build"]["id"]

    async def pages(self, verb, **body):
        found, token = [], ""
        while token is not None:
            reply = await self.ask(verb, pageToken=token, **body)
            found, token = found + reply[verb], reply.get("nextPageToken")
        return found


async def test_tags_follow_ready_builds_and_equal_builds_disturb_none(live_world):
    world, own = live_world, Catalog(live_world)
    await world.apply_pool(0, "base", template=pod_template(resources={"limits": {"cpu": "1500m"}}))
    base_pool = await world.pool("base")
    await eventually_equal(lambda: own.resolved("base"), base_pool["metadata"]["uid"])
    assert await own.refusal("tags", template="app") == "not_found: template app does not exist"

    together = await asyncio.gather(*(own.build("app") for _ in range(8)))
    [pool] = {each["pool"] for each in together}
    good = await own.resolved("app")
    assert good == max(together, key=lambda each: each["createdAt"])["id"]
    assert await world.kube.get(POOL_AUTOSCALERS, world.namespace, pool)

    slow = await own.start("app", steps=ENDLESS)
    twin = await own.start("app", steps=ENDLESS)
    assert (await own.ask("build-status", build=slow))["build"]["state"] == "building"
    assert "is not ready" in await own.refusal("template", template=f"app:{slow}")
    newer = await own.start("app", steps=[{"type": "RUN", "args": ["sleep 601"]}])
    for build in (slow, twin):
        assert f"the newer build {newer}" in (await own.ended(build))["message"]
    assert (await own.ask("cancel-build", build=newer))["build"]["state"] == "error"
    assert (await own.refusal("cancel-build", build=good)).startswith("wrong_state")
    [tag] = (await own.ask("tags", template="app"))["tags"]
    assert (tag["tag"], tag["build"], tag["readyBuild"]) == ("default", newer, good)
    assert await own.resolved("app:default") == good

    older = min(together, key=lambda each: each["createdAt"])["id"]
    await own.ask("assign-tags", template="app", tags=["v1.0", "prod"])
    await own.ask("assign-tags", template=f"app:{older}", tags=["prod"])
    assert [await own.resolved(f"app:{tag}") for tag in ("v1.0", "prod", "v2")] == [good, older, "not_found"]
    left = await own.ask("remove-tags", template="app", tags=["prod"])
    assert [tag["tag"] for tag in left["tags"]] == ["default", "v1.0"]
    assert "cannot be removed" in await own.refusal("remove-tags", template="app", tags=["default"])

    async def shown_by_kubectl():
        [template] = await world.objects(TEMPLATES)
        return template.get("status")

    status = {"tags": {"default": good, "v1.0": good}, "builds": 11, "phase": "Error", "pool": pool}
    await eventually_equal(shown_by_kubectl, status)
    builds = await own.pages("builds", template="app", limit=4)
    assert [each["id"] for each in builds[:4]] == [newer, twin, slow, good] and len(builds) == 11
    assert len(await own.pages("builds", template="app", states=["error"])) == 3

    app, base = await own.pages("templates", limit=1)
    assert (app["name"], app["build"]["id"], app["buildCount"]) == ("app", good, 11)
    assert (base["name"], base["isPool"], base["build"]["cpuCount"]) == ("base", True, 2)
    taken = await own.refusal("register-build", id=str(uuid.uuid4()), template="base")
    assert taken == "conflict: the name base is taken by a pool"
    assert (await own.refusal("delete-template", template="base")).startswith("forbidden")

    other = Catalog(world, f"{world.owner}-b")
    assert [each["name"] for each in await other.pages("templates")] == ["base"]
    assert [await other.resolved(name) for name in ("app", pool)] == ["not_found"] * 2
    for verb in ("build-status", "cancel-build"):
        assert (await other.refusal(verb, build=good)).startswith("not_found")
    assert (await other.refusal("register-build", id=good, template="app")).startswith("conflict")
    assert (await own.ask("register-build", id=good, template="app"))["build"]["state"] == "ready"
    assert (await own.ask("start-build", build=good, fromImage=IMAGE))["build"]["state"] == "ready"
    assert "another recipe" in await own.refusal("start-build", build=good, fromImage="ubuntu")


async def test_an_owners_policy_holds_for_a_tenant_and_for_kubectl(live_world):
    world = live_world
    options = f"--namespaces {world.namespace} --allowed-images ghcr.io/acme/** --max-cpu-count 2"
    options += " --max-templates 2 --max-builds 1 --max-template-bytes 1000000 -o json"
    added = await world.run("sandfleet", "owners", "add", world.owner, *options.split())
    connection = await nats.connect(json.loads(added)["natsUrl"])
    try:
        own = Catalog(world, connection=connection)

        def registering(template, **fields):
            return own.ask("register-build", id=str(uuid.uuid4()), template=template, **fields)

        async def is_kept_to_its_namespace():
            return f"its namespaces: {world.namespace}" in await own.refusal(
                "templates", namespace="elsewhere"
            )

        await eventually(is_kept_to_its_namespace)
        assert "your limit is 2" in (await registering("a", cpuCount=4))["error"]["message"]
        first, second = await own.register("a"), await own.register("a")
        busy = (await registering("b"))["error"]
        assert busy["retryable"] and "maximum number of concurrent" in busy["message"]
        refused = await own.refusal("start-build", build=first, fromImage=IMAGE)
        assert refused.startswith("forbidden: the image docker.io/library/python:3.12-slim is not among")
        missing = await own.refusal("start-build", build=second, fromTemplate="nothing")
        assert missing == "not_found: template nothing does not exist"
        await own.ask("cancel-build", build=await own.register("b"))
        full = (await registering("c"))["error"]
        assert (full["code"], full["retryable"]) == ("quota_exceeded", False)

        async def written(name, **spec):
            spec = {"owner": world.owner, "template": "a", "recipe": {"fromImage": "ghcr.io/acme/a"}} | spec
            build = await world.apply(TEMPLATE_BUILDS, "TemplateBuild", name, spec=spec)
            return await own.ended(build["metadata"]["uid"])

        large, inside, third, fine = await asyncio.gather(
            written("large", cpuCount=4),
            written("inside", recipe={"fromImage": "registry.default.svc:5000/acme/a"}),
            written("third", template="c"),
            written("fine"),
        )
        assert "your limit is 2" in large["message"] and "allowedImages" in inside["message"]
        assert "may have 2 templates" in third["message"]
        assert await own.resolved("a") == fine["id"]
        for name, spec in {"fine": {"cpuCount": 1}, "host": {"serviceAccountName": "admin"}}.items():
            with pytest.raises(Rejected):
                await written(name, **spec)

        async def confinement():
            pod = (await world.pool(fine["pool"]))["spec"]["template"]["spec"]
            return pod.get("runtimeClassName"), pod["containers"][0]["resources"]["limits"][
                "ephemeral-storage"
            ]

        await world.apply_pool(0, template={"spec": pod_template()["spec"] | {"runtimeClassName": "gvisor"}})
        await eventually_equal(confinement, ("gvisor", "10240Mi"))
        await world.apply_owner(templates={"runtimeClassName": "", "diskMB": 2048})
        await eventually_equal(confinement, (None, "2048Mi"))

        # A tenant of an earlier release has no SandboxOwner.
        await world.delete_owner(world.owner)

        async def elsewhere():
            return (await own.refusal("templates", namespace="elsewhere")).startswith(
                "forbidden: elsewhere has no"
            )

        await eventually(elsewhere)
        assert await own.resolved("a") == fine["id"]
    finally:
        await connection.close()
        await world.run("sandfleet", "owners", "remove", world.owner)

    shared = Catalog(world)
    await eventually_equal(lambda: shared.resolved("a"), "forbidden")
    assert "system namespace" in await Catalog(world, "other").refusal("templates", namespace="kube-system")


@pytest.mark.system
async def test_g12_a_pool_and_its_credentials_go_once_nothing_refers_to_them(live_world):
    world, own = live_world, Catalog(live_world)
    await own.register("abandoned")
    login = {"username": "ci", "password": "s3cret-word"}
    private = {"fromImage": "ghcr.io/acme/app:1", "registry": login}
    app, later = await asyncio.gather(own.build("app", **private), own.build("later", {"cpuCount": 1}))
    pool = app["pool"]
    assert (await own.build("app", **private))["pool"] == pool

    [secret] = await world.objects(SECRETS, "sandfleet.io/for-templates")
    assert json.loads(base64.b64decode(secret["data"][".dockerconfigjson"])) == {"auths": {"ghcr.io": login}}
    pod = (await world.pool(pool))["spec"]["template"]["spec"]
    assert pod["imagePullSecrets"] == [{"name": name_of(secret)}]
    told = [
        await world.objects(TEMPLATE_BUILDS),
        await world.pool(pool),
        await world.events(owner=world.owner),
    ]
    assert (
        login["password"] not in f"{told}{(world.stack.directory / 'logs/template-builder.log').read_text()}"
    )

    async def names(resource):
        return [name_of(each) for each in await world.objects(resource)]

    async def counts():
        return [len(await names(each)) for each in (TEMPLATES, TEMPLATE_BUILDS, SANDBOX_SETS)]

    await world.restart(
        "template-builder", unused_pool_seconds=1, unstarted_build_seconds=1, old_build_seconds=0
    )
    await eventually_equal(counts, [2, 2, 2])
    await world.delete(SANDBOX_SETS, later["pool"])
    await eventually(lambda: world.pool(later["pool"]))

    sandbox = await world.client.claim(template="app", namespace=world.namespace)
    assert "in use by 1 running or paused" in await own.refusal("delete-template", template="app")
    snapshot = await sandbox.take_snapshot()
    await sandbox.release()
    assert "template" in await own.ask("delete-template", template="app")
    assert await own.resolved("app") == "not_found"

    # A pool that is left later goes first.
    await own.ask("delete-template", template="later")
    await eventually_equal(counts, [0, 0, 1])
    assert await names(SANDBOX_SETS) == [pool] and name_of(secret) in await names(SECRETS)

    await world.ask("delete-snapshot", {"snapshot": snapshot.id})
    await eventually_equal(counts, [0, 0, 0])
    await eventually_equal(lambda: world.objects(SECRETS, "sandfleet.io/for-templates"), [])
