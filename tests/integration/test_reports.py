"""A batch's report gives the right verdict for each way in which a run can end."""

import asyncio
import csv
import io
import json
import signal
import time

import aiohttp
import e2b
import pytest

from sandfleet.bus.streams import delete_stream, keep_newest, last_message
from sandfleet.client import Client, SandfleetError
from sandfleet.kube.resource import EVENTS, PODS
from sandfleet.messages.base import format_time
from sandfleet.messages.subjects import NOBODY, REPORTS, REPORTS_STREAM, token
from sandfleet.resources.names import SANDBOX_CLAIMS, SANDBOXES
from tests.support.agent_pools import agent_spec
from tests.support.fleet_pools import FleetPool
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import BAD_IMAGE, SERVING, UNPULLABLE, code, pod_template

LIMITED = pod_template(resources={"limits": {"memory": "64Mi"}})
FORMULA = '=HYPERLINK("x"),\n\x1b[2J"'


async def verdicts(client, batch="run"):
    return {row.claim: (row.verdict, row.reason) for row in (await client.report(batch)).rows}


async def wait_for_verdicts(client, expected, batch="run"):
    async def differences():
        try:
            found = await verdicts(client, batch)
        except SandfleetError as error:
            raise AssertionError(error) from None
        return {
            claim: found.get(claim) for claim in found | expected if found.get(claim) != expected.get(claim)
        }

    await eventually_equal(differences, {}, 30)


async def gaps(world, batch):
    """Less the loss that another test may have caused."""
    return [gap.reason for gap in (await world.client.report(batch)).incomplete if gap.reason != "nats_lost"]


class Kubelet:
    """Reports what a kubelet or a controller would, for Pods that the simulated node does not run."""

    def __init__(self, world):
        self.world = world

    async def end(self, name, exit_code, reason, seconds_ahead=0):
        ended = self._terminated(exit_code, reason, seconds_ahead)
        phase = "Failed" if exit_code else "Succeeded"
        await self.world.set_pod_status(name, phase=phase, containerStatuses=[self._container(state=ended)])

    async def restart(self, name, exit_code, reason):
        running, last = (
            {"running": {"startedAt": format_time(time.time())}},
            self._terminated(exit_code, reason, 0),
        )
        container = self._container(state=running, lastState=last, restartCount=1, ready=True)
        await self.world.set_pod_status(name, containerStatuses=[container])

    async def fail(self, name, reason, message):
        await self.world.set_pod_status(name, phase="Failed", reason=reason, message=message)

    async def take_ready(self, name, *, by_probe):
        ready = {"type": "Ready", "status": "False"} | ({"reason": "ContainersNotReady"} if by_probe else {})
        containers = {"type": "ContainersReady", "status": str(not by_probe)}
        await self.world.set_pod_status(name, conditions=[ready, containers])

    async def evict(self, name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        await self.world.kube.call("POST", PODS.path(self.world.namespace, name, "eviction"), eviction)

    async def lose_node(self, name):
        target = {"type": "DisruptionTarget", "status": "True", "reason": "DeletionByTaintManager"}
        await self.world.set_pod_status(
            name, conditions=[target | {"lastTransitionTime": format_time(time.time())}]
        )
        await self.world.delete(PODS, name)

    async def run_out_of_memory(self, name):
        """An hour ahead, so that the node's Event explains no other kill."""
        at, node = format_time(time.time() + 3600), {"kind": "Node", "name": "hub-node"}
        event = {"reason": "SystemOOM", "involvedObject": node, "firstTimestamp": at, "lastTimestamp": at}
        await self.world.kube.create(EVENTS, event | {"metadata": {"namespace": "default", "name": name}})
        await self.end(name, 137, "OOMKilled", 3600)

    @staticmethod
    def _terminated(exit_code, reason, seconds_ahead):
        at = format_time(time.time() + seconds_ahead)
        return {"terminated": {"exitCode": exit_code, "reason": reason, "finishedAt": at}}

    @staticmethod
    def _container(**fields):
        return {
            "name": "main",
            "image": "example:1",
            "imageID": "x",
            "ready": False,
            "restartCount": 0,
        } | fields


@pytest.mark.system
async def test_each_end_of_a_sandbox_has_its_verdict_although_the_harness_releases_them_all(world):
    kubelet, client = Kubelet(world), world.client
    over_disk = "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi."

    async def nothing(_):
        pass

    runs = {
        "released": (nothing, "user", "released"),
        "expired": (
            lambda _: client.extend(claim="expired", lifetime_seconds=0.1, shorten=True),
            "user",
            "expired",
        ),
        "exited": (lambda name: kubelet.end(name, 0, "Completed"), "user", "exited"),
        "crashed": (lambda name: kubelet.end(name, 1, "Error"), "user", "exited"),
        "crashed-and-restarted": (lambda name: kubelet.restart(name, 1, "Error"), "user", "exited"),
        "own-memory": (lambda name: kubelet.end(name, 137, "OOMKilled"), "user", "out_of_memory"),
        "own-memory-restarted": (
            lambda name: kubelet.restart(name, 137, "OOMKilled"),
            "user",
            "out_of_memory",
        ),
        "own-disk": (lambda name: kubelet.fail(name, "Evicted", over_disk), "user", "out_of_disk"),
        "updated": (lambda _: client.update(claim="updated", image="example:2"), "user", "released"),
        "unlimited": (lambda name: kubelet.end(name, 137, "OOMKilled"), "platform", "node_out_of_memory"),
        "node-memory": (kubelet.run_out_of_memory, "platform", "node_out_of_memory"),
        "drained": (kubelet.evict, "platform", "evicted"),
        "pressed": (lambda name: kubelet.fail(name, "Evicted", FORMULA), "platform", "evicted"),
        "node-lost": (kubelet.lose_node, "platform", "node_lost"),
        "node-silent": (lambda name: kubelet.take_ready(name, by_probe=False), "platform", "node_lost"),
        "node-rebooted": (lambda name: kubelet.restart(name, 255, "Unknown"), "platform", "node_lost"),
        "pod-deleted": (lambda name: world.delete(PODS, name, gracePeriodSeconds=0), "platform", "pod_lost"),
        "forced": (
            lambda _: client.admin.release(claim="forced", owner=world.owner),
            *("platform", "released_by_administrator"),
        ),
        "deleted": (lambda name: world.delete(SANDBOXES, name), "unknown", "deleted"),
        "killed": (lambda name: kubelet.restart(name, 137, "Error"), "unknown", "killed"),
        "unready": (lambda name: kubelet.take_ready(name, by_probe=True), "unknown", "unreachable"),
        "failed": (
            lambda name: kubelet.fail(name, "UnexpectedAdmissionError", "no device"),
            "unknown",
            "failed",
        ),
    }
    await world.full_pool(len(runs) - 1, template=LIMITED, allowedImages=["example:2"])
    await world.full_pool(1, "unlimited")
    held = {
        claim: (await world.claim(claim, batch="run", pool=claim if claim == "unlimited" else "pool"))[
            "sandbox"
        ]
        for claim in runs
    }
    await world.scale(0)
    assert await verdicts(client) == dict.fromkeys(runs, ("pending", None))

    for claim, (cause, _, _) in runs.items():
        await cause(held[claim]["name"])
    await world.wait_for_state(held["expired"]["id"], "ended", "expired")
    await world.wait_for_state(held["deleted"]["id"], "ended", "deleted")
    await world.wait_for_state(held["unready"]["id"], "unreachable")
    for claim in "drained", "node-lost", "exited", "failed":
        await world.wait_for_state(held[claim]["id"], "ended", runs[claim][2])
    await client.release(batch="run")

    expected = {claim: (verdict, reason) for claim, (_, verdict, reason) in runs.items()}
    assert await verdicts(client) == expected
    await world.restart("claimer")
    assert await world.locks() == {}
    report = json.loads(await world.run("sandfleet", "report", "--batch", "run", "-o", "json"))
    rows, summary = {row["claim"]: row for row in report["rows"]}, report["summary"]
    assert {claim: (row["verdict"], row["reason"]) for claim, row in rows.items()} == expected
    assert summary["runAgain"] == sorted(claim for claim in runs if expected[claim][0] != "user")
    assert summary["verdicts"] == {"user": 9, "platform": 9, "unknown": 4, "pending": 0}
    assert (summary["warmShare"], rows["node-rebooted"]["endedAs"]) == (1, "released")
    for claim, row in rows.items():
        assert (row["state"], row["cluster"], row["sandbox"]) == ("ended", "hub", held[claim]["id"])
        assert 0 < row["waitSeconds"] <= summary["waitSeconds"]["max"]
        assert "endedAt" in row
        assert "peak" not in row

    text = await world.run("sandfleet", "report", "--batch", "run", "-o", "csv")
    cells = {row["claim"]: row for row in csv.DictReader(io.StringIO(text))}
    assert cells["pressed"]["message"] == """'=HYPERLINK("x"),\\n\\x1b[2J\""""
    assert (cells.keys(), cells["released"]["peakMemoryBytes"]) == (runs.keys(), "")
    table = await world.run("sandfleet", "report", "--batch", "run")
    assert "\x1b" not in table
    assert "13: deleted drained" in table


@pytest.mark.system
async def test_a_release_that_comes_before_the_sandbox_shows_its_harm_hides_nothing(world):
    kubelet = Kubelet(world)
    await world.full_pool(4, template=LIMITED)
    names = {claim: (await world.claim(claim, batch="run"))["sandbox"]["name"] for claim in "abcd"}
    await world.stop("pod-keeper")

    await kubelet.fail(names["a"], "Evicted", "The node was low on resource: memory.")
    await kubelet.restart(names["b"], 137, "OOMKilled")
    await world.delete(PODS, names["c"], gracePeriodSeconds=0)
    await world.client.release(batch="run")

    assert await verdicts(world.client) == {
        "a": ("platform", "evicted"),
        "b": ("user", "out_of_memory"),
        "c": ("platform", "pod_lost"),
        "d": ("user", "released"),
    }


@pytest.mark.system
async def test_a_call_that_failed_or_reached_nobody_is_not_the_users_doing(world):
    await world.full_pool(4)
    for claim in "failed", "repeated", "cut-off":
        await world.claim(claim, batch="run")
    await world.stop("pod-keeper")
    pause = {"mode": "volumes", "acceptDataLoss": True}
    for claim in "failed", "repeated":
        assert code(await world.ask("pause", pause | {"claim": claim, "timeoutSeconds": 0.1})) == "timeout"
    await world.start("pod-keeper")
    await world.client.pause(claim="repeated", mode="volumes", accept_data_loss=True)
    for claim in "failed", "repeated":
        await world.client.release(claim=claim)

    served = f"{REPORTS}.{NOBODY}.{token(world.namespace)}.{NOBODY}.served"
    await eventually(lambda: last_message(world.bus, REPORTS_STREAM, served))
    await world.stop("claimer")
    back_at = time.time() + 6
    await eventually(lambda: time.time() > back_at)
    await world.start("claimer")
    await world.client.release(claim="cut-off")
    await world.claim("later", batch="run")
    await world.client.release(claim="later")

    assert await verdicts(world.client) == {
        "failed": ("unknown", "call_failed"),
        "cut-off": ("unknown", "interrupted"),
        **dict.fromkeys(("repeated", "later"), ("user", "released")),
    }


@pytest.mark.system
async def test_a_run_that_is_released_while_its_resume_hangs_is_to_be_run_again(world):
    await world.full_pool(1)
    await world.claim("hangs", batch="run")
    await world.client.pause(claim="hangs", mode="volumes", accept_data_loss=True)
    await world.stop("pod-keeper")
    assert (await world.client.resume(claim="hangs", timeout_seconds=0)).state == "starting"

    await world.client.release(claim="hangs")

    assert await verdicts(world.client) == {"hangs": ("unknown", "unreachable")}


async def test_claims_without_a_sandbox_have_rows_in_pages_that_only_their_owner_sees(world):
    client = world.client
    await world.apply_pool(0)
    await world.apply_pool(0, "broken", template=UNPULLABLE)
    await world.apply_pool(0, "open", allowedImages=[BAD_IMAGE])
    for claim in "waits", "cancelled", "forced":
        await world.submit(world.claim_body(claim, batch="run"))
    failing = {
        "empty": {"timeoutSeconds": 0},
        "typo": {"pool": "nope"},
        "malformed": {"lifetimeSeconds": -1},
        "broken": {"pool": "broken", "createOnNoStock": True},
        "own-image": {"pool": "open", "createOnNoStock": True, "image": BAD_IMAGE},
        "cold": {"pool": "open", "createOnNoStock": True},
    }
    await asyncio.gather(*(world.claim(claim, batch="run", **fields) for claim, fields in failing.items()))
    for claim in "cancelled", "forced":
        await world.wait_for_step(claim, "waiting_for_stock")
    await client.release(claim="cancelled")
    await client.admin.release(claim="forced", owner=world.owner)

    expected = {
        **dict.fromkeys(("waits", "cold"), ("pending", None)),
        "cancelled": ("user", "cancelled"),
        "typo": ("user", "unknown_pool"),
        "malformed": ("user", "invalid"),
        "forced": ("platform", "released_by_administrator"),
        "empty": ("platform", "no_stock"),
        "broken": ("platform", "setup_failed"),
        "own-image": ("unknown", "setup_failed"),
    }
    await wait_for_verdicts(client, expected)
    rows = {row.claim: row for row in (await client.report("run")).rows}
    assert (rows["waits"].state, rows["cold"].state, rows["cold"].warm) == ("waiting", "running", False)
    await client.admin.release(batch="run", owner=world.owner)
    await wait_for_verdicts(client, expected | dict.fromkeys(("waits", "cold"), expected["forced"]))

    pages = [await world.ask("report", {"batch": "run", "limit": 4})]
    while page_token := pages[-1].get("nextPageToken"):
        pages.append(await world.ask("report", {"batch": "run", "limit": 4, "pageToken": page_token}))
    assert [row["claim"] for page in pages for row in page["rows"]] == sorted(expected)
    assert ["summary" in page for page in pages] == [True, False, False]
    again = await client.report("run", only_run_again=True)
    assert ([row.claim for row in again.rows], again.summary.claims) == (again.summary.run_again, 9)
    assert code(await world.ask("report", {"batch": "run"}, "stranger")) == "not_found"
    assert code(await world.ask("report", {"batch": "run", "namespace": "other"})) == "not_found"
    assert code(await world.ask("report", {"batch": "*"})) == "invalid"
    assert (await world.ask("batches", {}, "stranger"))["batches"] == []
    assert [(each.name, each.namespaces) for each in await client.batches()] == [("run", [world.namespace])]
    assert await client.batches(namespace="other") == []
    assert (world.owner, "run") in [(each.owner, each.name) for each in await client.admin.batches()]
    assert (await client.admin.report("run", owner=world.owner, summary_only=True)).summary.claims == 9
    assert await gaps(world, "run") == []


@pytest.mark.system
async def test_claims_that_their_sender_never_sent_have_rows_too(world):
    await world.apply_pool(0, allowedImages=["example:2"])

    def claim_and_report():
        with Client(world.stack.nats_url, owner=world.owner) as client:
            # With an image, the first claim goes alone.
            options = {"namespace": world.namespace, "batch": "run", "image": "example:2", "wait": False}
            with client.claim_batch("pool", 2500, **options) as batch:
                next(iter(batch))
            return client.report("run"), client.batches()

    report, batches = await asyncio.to_thread(claim_and_report)

    assert report.summary.run_again == [f"run-{index}" for index in range(2500)]
    assert report.summary.reasons == {"platform": {"not_sent": 2499, "no_stock": 1}}
    assert [each.name for each in batches] == ["run"]

    # The first claim waits, so a client that was killed now would never send the others.
    stuck = world.client.claim_batch("pool", 3, namespace=world.namespace, batch="stuck", image="example:2")
    async with stuck:
        await wait_for_verdicts(world.client, {"stuck-0": ("pending", None)}, "stuck")
        await eventually_equal(lambda: gaps(world, "stuck"), ["not_arrived"])
    await eventually_equal(lambda: gaps(world, "stuck"), [])

    await world.full_pool(1, "one")
    await world.stop("pool-scaler")
    spec = {"templateName": "one", "batch": "declared", "replicas": 70, "createOnNoStock": False}
    await world.apply(SANDBOX_CLAIMS, "SandboxClaim", "job", spec=spec | {"claimTimeout": "2s"})

    async def reasons():
        reply = await world.ask("report", {"batch": "declared"}, f"ns-{world.namespace}")
        return reply.get("summary", {}).get("verdicts")

    await eventually_equal(reasons, {"user": 0, "platform": 69, "unknown": 0, "pending": 1}, 20)


@pytest.mark.system
async def test_an_outage_is_the_platforms_doing_and_a_report_says_what_it_has_lost(world):
    await world.full_pool(4)
    await world.restart("pod-keeper", outage_grace_seconds=1)
    held = {
        claim: (await world.claim(claim, batch="run"))["sandbox"]
        for claim in ("due", "gone", "evicted", "lives")
    }
    due_at = int(time.time()) + 2
    await world.stop("claimer")
    await world.kube.patch(
        SANDBOXES, world.namespace, held["due"]["name"], {"spec": {"shutdownTime": format_time(due_at)}}
    )
    await world.delete(SANDBOXES, held["gone"]["name"])
    await Kubelet(world).evict(held["evicted"]["name"])
    await world.submit(world.claim_body("late", batch="run", timeoutSeconds=0))
    late_at = time.time() + 5
    await eventually(lambda: time.time() > late_at)
    await world.start("claimer")

    outage = ("platform", "outage")
    expected = {"due": outage, "late": outage, "evicted": ("platform", "evicted"), "lives": ("pending", None)}
    await wait_for_verdicts(world.client, expected | {"gone": ("unknown", "vanished")})
    assert await gaps(world, "run") == []

    for claim in "first", "second":
        await world.claim(claim, batch="trimmed", pool="nope")
    await world.client.batches()
    # As the claimers do for an owner that is over its share.
    await keep_newest(world.bus, REPORTS_STREAM, f"{REPORTS}.{world.owner}.trimmed.>", 2)
    assert await gaps(world, "trimmed") == ["share"]

    await delete_stream(world.bus, REPORTS_STREAM)

    async def after_the_loss():
        reply = await world.ask("report", {"batch": "run"})
        return [row["claim"] for row in reply.get("rows", ())], [
            gap["reason"] for gap in reply.get("incomplete", ())
        ]

    await eventually_equal(after_the_loss, (["evicted", "lives"], ["nats_lost"]))
    assert "NATS lost" in (await world.ask("report", {"batch": "trimmed"}))["error"]["message"]
    assert "may be incomplete: NATS lost" in (await world.outputs("sandfleet", "report", "--batch", "run"))[1]


@pytest.mark.system
async def test_runs_with_the_agent_have_their_peaks_and_a_lost_state_outlasts_the_resume(e2b_world):
    world, client = e2b_world, e2b_world.client
    await world.full_pool(3, "base", **agent_spec())
    hungry, saved = [
        await client.claim("base", namespace=world.namespace, id=claim, batch="run")
        for claim in ("hungry", "saved")
    ]
    through_e2b = await e2b.AsyncSandbox.create(metadata={"sandfleet.io/batch": "run"})
    with pytest.raises(e2b.SandboxException, match=r"sandfleet\.io/batch must be"):
        await e2b.AsyncSandbox.create(metadata={"sandfleet.io/batch": "a b"})

    await hungry.run(
        ["python3", "-c", "import time\nheld = b'x' * 200_000_000\nwhile time.process_time() < 0.5: pass"]
    )
    await hungry.fork(1, id="child", batch="run")
    await saved.pause()
    await saved.resume()
    await Kubelet(world).evict(saved.name)
    await world.wait_for_state(saved.id, "paused")
    await saved.resume()
    await saved.pause()  # From here on, the sandbox no longer shows its loss.
    await saved.release()
    await hungry.release()
    await through_e2b.kill()
    await world.stop("gateway")
    await client.release(claim="child-0")

    rows = {row.claim: row for row in (await client.report("run")).rows}
    [quiet] = [row for row in rows.values() if row.sandbox == through_e2b.sandbox_id]
    assert {claim: (row.verdict, row.reason, row.ended_as) for claim, row in rows.items()} == {
        "hungry": ("user", "released", "released"),
        quiet.claim: ("user", "released", "released"),
        "saved": ("platform", "evicted", "released"),
        "child-0": ("platform", "outage", "released"),
    }
    peak = rows["hungry"].peak
    assert 0 < quiet.peak.memory_bytes < 150e6 < 200e6 < peak.memory_bytes < 400e6
    assert quiet.peak.cpu_seconds < 0.4 < peak.cpu_seconds
    assert peak.cpus > 0


@pytest.mark.system
async def test_a_break_that_is_over_before_the_release_is_not_the_users_doing(e2b_world):
    world, client = e2b_world, e2b_world.client
    await world.apply_pool(0, "base", **agent_spec())

    async def claim(name):
        options = {"namespace": world.namespace, "batch": "run", "create_on_no_stock": True}
        return await client.claim("base", id=name, **options)

    async def ask_closed_port(sandbox):
        async with (
            aiohttp.ClientSession() as session,
            session.get(sandbox.url_for(1), headers=sandbox.headers) as answer,
        ):
            assert answer.status == 502

    closed, cut_off = await asyncio.gather(claim("closed"), claim("cut-off"))
    await closed.run("true")  # Its route has arrived.
    await world.stop("route-keeper")
    unrouted = await claim("unrouted")
    await asyncio.gather(ask_closed_port(closed), ask_closed_port(unrouted))
    await closed.release()
    await world.start("route-keeper")
    expected = {"closed": ("user", "released"), "unrouted": ("platform", "outage")}
    await wait_for_verdicts(client, expected | {"cut-off": ("pending", None)})
    await unrouted.release()

    await world.stop("gateway")
    expected["cut-off"] = ("platform", "outage")
    await wait_for_verdicts(client, expected)
    await world.start("gateway")
    await cut_off.release()

    assert await verdicts(client) == expected


async def test_a_member_that_goes_silent_or_is_removed_is_the_platforms_doing(fleet):
    client = fleet.client
    async with FleetPool(fleet) as pool:
        await pool.apply(1, "*=1", template=SERVING)
        await pool.wait_for_stock(1, 1, 1)
        held = {
            name: (await fleet.claim(name, batch="run", clusters=[name]))["sandbox"] for name in pool.kubes
        }
        expected = dict.fromkeys(held, ("pending", None))

        fleet.signal("member-2", signal.SIGSTOP)
        try:
            expected["member-2"] = ("platform", "outage")
            async with pool.labelled("member-1", None):
                await pool.annotate_member("member-1", "sandfleet.io/abandon-workloads", "true")
                await wait_for_verdicts(client, expected | {"member-1": ("platform", "cluster_removed")})
        finally:
            fleet.signal("member-2", signal.SIGCONT)
        for sandbox in held.values():
            await fleet.wait_for_state(sandbox["id"], "running")
        await client.release(claim="member-2")

        await wait_for_verdicts(client, expected)
        assert [row.cluster for row in (await client.report("run")).rows] == list(held)
