"""Claimers that are split by namespace."""

import asyncio
import itertools
import json
import random
from collections import defaultdict
from functools import partial

import pytest

from sandfleet.claimer.sharding.model.coverage import address_of
from sandfleet.claimer.sharding.shards import HERE, TO, WHO_IS_THERE, Stage
from sandfleet.client import AsyncClient, SandfleetError
from sandfleet.messages import subjects
from sandfleet.messages.verbs import VERBS_BY_SERVICE, subject_of
from sandfleet.resources.names import OWNER_LABEL, SANDBOX_CLAIMS, SANDBOX_SETS, SANDBOXES
from sandfleet.runtime.shard_scope import holds
from tests.integration.test_sharded_services import cached
from tests.support.agent_pools import agent_spec
from tests.support.fleet_pools import FleetPool
from tests.support.mirrors import MEMBER
from tests.support.shards import Sharding, name_in
from tests.support.traffic_policies import REJECT_ALL, apply_policy, delete_policy, programmed
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import CLAIM, code, condition

pytestmark = pytest.mark.system

LIMIT = 5
REPLICAS = ("claimer", "claimer-1", "claimer-2")


async def locked(world, namespaces):
    """The claim and the owner of each locked Sandbox, as Kubernetes has them."""
    found = [each for namespace in namespaces for each in await world.objects(SANDBOXES, CLAIM, namespace)]
    labels = [each["metadata"]["labels"] for each in found if "deletionTimestamp" not in each["metadata"]]
    return sorted((each[OWNER_LABEL], each[CLAIM]) for each in labels)


class Load:
    """Sends each id to two namespaces at once, and keeps a second owner at its quota."""

    def __init__(self, world, namespaces):
        self.world, self.namespaces, self.draw = world, namespaces, random.Random(1)
        self.limited = AsyncClient(owner=f"{world.owner}-limited", bus=world.bus)
        self.numbers, self.is_over = itertools.count(), False
        self.handed, self.held, self.most_held, self.turns = defaultdict(set), [], 0, [0, 0]

    async def repeat_ids(self):
        while not self.is_over:
            claim, (one, other) = f"c{next(self.numbers)}", self.draw.sample(self.namespaces, 2)
            copies = (self.world.client.claim("pool", namespace=each, id=claim) for each in (one, one, other))
            results = await asyncio.gather(*copies, return_exceptions=True)
            assert {each.code for each in results if isinstance(each, Exception)} == {"conflict"}, results
            sandboxes = [each for each in results if not isinstance(each, Exception)]
            self.handed[claim] |= {each.id for each in sandboxes}
            await sandboxes[0].release()
            self.turns[0] += 1

    async def press_on_quota(self, namespace):
        """A sandbox counts from its result until its release is asked for, which is within its life."""
        while not self.is_over:
            try:
                sandbox = await self.limited.claim("pool", namespace=namespace)
            except SandfleetError as error:
                assert error.code == "quota_exceeded", error
                self.turns[1] += 1
                if self.held:
                    await self.held.pop(0).release()
            else:
                self.held.append(sandbox)
                self.most_held = max(self.most_held, len(self.held))

    async def goes_on(self):
        before = list(self.turns)
        await eventually(lambda: all(now > then + 2 for now, then in zip(self.turns, before, strict=True)))


async def test_g1_g2_and_a_quota_hold_while_sharding_is_switched_on_moved_and_switched_off(world):
    namespaces = [await world.new_namespace(name_in(bucket)) for bucket in (3, 13, 27)]
    await asyncio.gather(*(world.full_pool(3, namespace=namespace) for namespace in namespaces))
    load = Load(world, namespaces)
    await world.apply_owner(load.limited.owner, namespaces=namespaces, maxSandboxes=LIMIT)
    kept = [await world.client.claim("pool", namespace=each, id=f"kept-{each}") for each in namespaces]

    async def all_are_listed():
        assert {each.id for each in kept} <= {each.id for each in await world.client.list()}
        await load.goes_on()

    async with Sharding(world) as sharding, load.limited, asyncio.TaskGroup() as tasks:
        tasks.create_task(load.repeat_ids())
        for namespace in namespaces:
            tasks.create_task(load.press_on_quota(namespace))
        await sharding.resize(2)
        await sharding.start("claimer", 1)  # Its only neighbour has no shard.
        await all_are_listed()
        await sharding.start("claimer", 0, 2)
        await all_are_listed()
        await sharding.resize(3)
        members = (await sharding.wait_for(members=3))["status"]["members"]
        assert [each["role"] for each in members] == ["Active"] * 3
        await all_are_listed()
        await eventually_equal(lambda: cached(world, "claimer", SANDBOX_SETS), dict.fromkeys(REPLICAS, 1))
        await world.restart("claimer")
        await world.stop("claimer-1")
        await all_are_listed()
        load.is_over = True

    assert load.most_held == LIMIT
    assert all(len(ids) == 1 for ids in load.handed.values())

    async def audited():
        found = await world.client.events.list(
            audit=True, types=["claimed", "released", "ended"], limit=10**6
        )
        return sorted((event.data.sandbox, event.kind, event.data.actor.kind) for event in found)

    acts = [(each, act, "owner") for [each] in load.handed.values() for act in ("claimed", "released")]
    await eventually_equal(audited, sorted(acts + [(each.id, "claimed", "owner") for each in kept]))
    assert len(set.union(*load.handed.values())) == len(load.handed)
    wanted = [(world.owner, each.claim) for each in kept] + [(each.owner, each.claim) for each in load.held]
    await eventually_equal(lambda: locked(world, namespaces), sorted(wanted))
    # No shard took a namespace that left it for sandboxes that were deleted.
    assert not await world.events("sandbox_ended")


async def test_g2_g3_shards_recover_from_a_loss_of_nats_and_do_without_one_of_their_number(world):
    here, away = namespaces = [await world.new_namespace(name_in(bucket)) for bucket in (3, 27)]
    await asyncio.gather(*(world.full_pool(2, namespace=namespace) for namespace in namespaces))
    await world.apply_owner(namespaces=namespaces, maxSandboxes=3)
    async with Sharding(world) as sharding:
        await sharding.resize(2)
        await sharding.start("claimer", 0, 1)
        first = (await world.claim("first", namespace=away))["sandbox"]
        assert "sandbox" in await world.claim("second", namespace=away)
        await world.stop("claimer-1")
        await world.wipe_nats()
        await eventually(lambda: world.is_ready("claimer"))

        assert code(await world.claim("first", namespace=here)) == "conflict"
        assert "sandbox" in await world.claim("third", namespace=here)
        assert code(await world.claim("fourth", namespace=here)) == "quota_exceeded"
        for verb, body in (
            ("list", {}),
            ("pools", {}),
            ("release", {"batch": "any"}),
            ("get", {"sandbox": first["id"]}),
            ("get", {"claim": "first"}),
        ):
            assert code(await world.ask(verb, body)) == "unavailable", verb

        results = await world.results()

        def result_of(claim):
            """Earlier claims' results may come again, if their stream was not back yet."""
            return next((each for each in results if each["id"] == claim), None)

        await world.nats.jetstream().publish(f"{subjects.RELEASE}.{world.owner}", b'{"claim": "second"}')
        await world.submit(world.claim_body("first", namespace=away))
        await world.submit(world.claim_body("hasty", namespace=away, timeoutSeconds=0))
        refusal = await eventually(lambda: result_of("hasty"))
        assert (code(refusal), away in refusal["error"]["message"]) == ("unavailable", True)
        assert result_of("first") is None

        await sharding.start("claimer", 1)
        again = (await eventually(lambda: result_of("first")))["sandbox"]
        assert (again["id"], again["token"]) == (first["id"], first["token"])
        await eventually_equal(
            lambda: locked(world, namespaces), [(world.owner, "first"), (world.owner, "third")]
        )
        assert "sandbox" in await world.claim("fourth", namespace=here)

        await world.apply(SANDBOX_CLAIMS, "SandboxClaim", "it", away, spec={"templateName": "pool"})

        async def outcome():
            return condition(await world.kube.get(SANDBOX_CLAIMS, away, "it")).get("reason")

        await eventually_equal(outcome, "AllReplicasClaimed")


class Elsewhere:
    """Hands each request to a shard that does not have the namespace, where NATS would pick any."""

    def __init__(self, world, namespace):
        self.world, self.namespace, self.verbs = world, namespace, set()

    async def find_shard(self):
        subscription = await self.world.nats.subscribe(HERE)
        await self.world.nats.publish(WHO_IS_THERE, b"")
        while holds(shard := (await subscription.next_msg(30)).data.decode(), self.namespace):
            pass
        self.address = f"{TO}.{address_of(shard)}"

    async def send(self, kind, subject, body):
        reply = await self.world.nats.subscribe(inbox := self.world.nats.new_inbox(), max_msgs=1)
        envelope = json.dumps([kind, Stage.NEW, subject, inbox, None])
        await self.world.nats.publish(self.address, f"{envelope}\n{json.dumps(body)}".encode())
        return json.loads((await reply.next_msg(90)).data)

    async def ask(self, verb, *, fails_with=None, **body):
        self.verbs.add(verb)
        reply = await self.send(verb, subject_of(verb, self.world.owner), body)
        assert code(reply) == fails_with, (verb, reply)
        return reply


async def test_every_verb_and_job_reaches_the_shard_of_its_sandbox(live_world):
    world = live_world
    near, far = [await world.new_namespace(name_in(bucket)) for bucket in (3, 27)]
    await world.apply_pool(0, namespace=near, **agent_spec())
    await world.apply_pool(2, namespace=far, **agent_spec(firewall={}))
    async with Sharding(world) as sharding:
        await sharding.resize(2)
        await sharding.start("claimer", 0, 1)
        await (elsewhere := Elsewhere(world, far)).find_shard()
        ask, options = elsewhere.ask, {"batch": "both", "labels": {"kind": "both"}}
        sandbox, other = await asyncio.gather(
            world.client.claim("pool", namespace=far, id="far", auto_resume=True, **options),
            world.client.claim("pool", namespace=near, id="near", **options),
        )
        both, by_id, by_claim = sorted((sandbox.id, other.id)), {"sandbox": sandbox.id}, {"claim": "far"}

        for verb, more in (("list", {}), ("admin.list", {"owner": world.owner})):
            first = await ask(verb, limit=1, **more)
            second = await ask(verb, limit=1, pageToken=first["nextPageToken"], **more)
            assert [each["id"] for each in first["sandboxes"] + second["sandboxes"]] == both
            assert "nextPageToken" not in second
        for prefix in ("", "admin."):
            assert {near, far} <= {each["namespace"] for each in (await ask(f"{prefix}pools"))["pools"]}
            await ask(f"{prefix}pool-activity", namespace=far)
            await ask(f"{prefix}waiting", namespace=far)
        assert [each["claimed"] for each in (await ask("pools", namespace=far))["pools"]] == [1]
        assert (await ask("get", **by_id))["sandbox"]["token"] == sandbox.token
        assert (await ask("admin.get", **by_id))["sandbox"]["state"] == "running"
        assert (await ask("explain", **by_claim))["sandbox"]["id"] == sandbox.id
        await ask("get", sandbox="unknown", fails_with="not_found")
        assert code(await elsewhere.send("get", subject_of("get", "stranger"), by_id)) == "not_found"
        longer = (await ask("extend", lifetimeSeconds=7200, **by_claim))["sandbox"]
        assert longer["expiresAt"] > sandbox.expires_at.isoformat()
        assert (await ask("retain", pausedRetentionSeconds=600, **by_id))["sandbox"][
            "pausedRetentionSeconds"
        ] == 600
        await ask("update", image=longer["image"], **by_id)

        await ask("create-secret", name="key", value="one")
        await ask("update-secret", secret="key", value="two")
        assert (await ask("secret", secret="key"))["secret"]["version"] == 2
        assert len((await ask("secrets"))["secrets"]) == len(
            (await ask("seal", values=["x"]))["placeholders"]
        )
        await ask("delete-secret", secret="key")
        closed = await ask("update-network", network={"allowInternetAccess": False}, **by_id)
        assert closed["sandbox"]["network"]["allowInternetAccess"] is False
        await ask("denials", **by_id)

        # Only one shard has a sandbox that cannot obey it, and the other must not call it programmed.
        await apply_policy(world, near, REJECT_ALL, labels={OWNER_LABEL: world.owner}, is_global=True)
        try:
            assert near in (await programmed(world, near, "NoFirewall", is_global=True))["message"]
            assert (await ask("admin.release", owner=world.owner, claim="near"))["released"] == [other.id]
            await programmed(world, near, is_global=True)
        finally:
            await delete_policy(world, near, is_global=True)

        assert await elsewhere.send(subjects.INIT, subjects.INIT, by_id) == {}
        await sandbox.files.write("note", "kept")
        assert (await ask("pause", **by_id))["sandbox"]["state"] == "paused"
        assert (await ask("resume", **by_claim))["sandbox"]["state"] == "running"
        await ask("pause", **by_claim)
        assert await elsewhere.send(subjects.WAKE, subjects.WAKE, by_id) == {"hasBegun": True}

        snapshot = (await ask("snapshot", id="saved", **by_id))["snapshot"]["id"]
        assert [each["id"] for each in (await ask("snapshots"))["snapshots"]] == [snapshot]
        copy, fork = await asyncio.gather(
            world.client.claim(snapshot=snapshot, id="copy"), ask("fork", id="forked", **by_id)
        )
        assert (copy.namespace, await copy.files.read("note")) == (far, b"kept")
        assert [each["status"] for each in fork["children"]] == ["claimed"]
        await ask("delete-snapshot", snapshot=snapshot)

        await ask("expect", id="soon", pool="pool", namespace=far, count=1, inSeconds=3600)
        assert (await ask("announcement", id="soon"))["announcement"]["namespace"] == far
        assert len((await ask("announcements"))["announcements"]) == 1
        await ask("cancel-announcement", id="soon")
        assert (await ask("history", sinceSeconds=600))["events"]
        assert (await ask("events", sandbox=sandbox.id))["events"]
        assert (await ask("admin.events", owner=world.owner))["events"]

        async def verdicts(verb, **more):
            reply = await elsewhere.send(verb, subject_of(verb, world.owner), {"batch": "both", **more})
            return {row["claim"]: row["verdict"] == "pending" for row in reply.get("rows", ())}

        for prefix, more in (("", {}), ("admin.", {"owner": world.owner})):
            await eventually_equal(partial(verdicts, f"{prefix}report", **more), {"near": False, "far": True})
            gaps = (await ask(f"{prefix}report", batch="both", **more))["incomplete"]
            assert {gap["reason"] for gap in gaps} <= {"nats_lost"}  # Another test may have wiped NATS.
            assert "both" in {each["name"] for each in (await ask(f"{prefix}batches", **more))["batches"]}
        await ask("batch-begun", batch="unsent", count=1)
        await ask("batch-stopped", batch="unsent", count=1, namespace=far, code="overloaded")

        assert (await ask("release", batch="forked"))["released"] == [fork["children"][0]["sandbox"]["id"]]
        assert (await ask("release", selector="kind=both"))["released"] == [sandbox.id]
        assert (await ask("release", sandbox=copy.id))["released"] == [copy.id]
        assert (await ask("get", **by_id))["sandbox"]["reason"] == "released"
        assert elsewhere.verbs == VERBS_BY_SERVICE["claimer"].keys() - {"claim"}


async def test_a_members_sandboxes_go_by_the_hubs_namespace_whatever_their_mirror_is_called(fleet):
    fleet.namespace = await fleet.new_namespace(name_in(27))
    async with Sharding(fleet) as sharding:
        pool = FleetPool(fleet)
        try:
            await pool.allow_name(chosen := name_in(3))
            await pool.offload(namespaceMappingStrategy="SelectedName", remoteNamespaceName=chosen)
            await pool.apply(0, f"{MEMBER}=1")
            await sharding.resize(2)
            await sharding.start("claimer", 0, 1)
            sandbox = (await fleet.claim("there", clusters=[MEMBER]))["sandbox"]
            assert (sandbox["namespace"], sandbox["remoteNamespace"]) == (fleet.namespace, chosen)
            await eventually_equal(
                lambda: cached(fleet, "claimer", SANDBOXES, MEMBER), {"claimer": 0, "claimer-1": 2}
            )
            # Its route names the mirror, and so points at the wrong shard.
            await (elsewhere := Elsewhere(fleet, fleet.namespace)).find_shard()
            await elsewhere.ask("extend", sandbox=sandbox["id"], lifetimeSeconds=7200)
            assert (await elsewhere.ask("release", sandbox=sandbox["id"]))["released"] == [sandbox["id"]]
        finally:
            await pool.__aexit__()
