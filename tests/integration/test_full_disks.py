"""What still works, and what `doctor` says, when NATS or etcd has no room."""

import asyncio
import contextlib
import json

import nats
import pytest

from sandfleet.bus import Bus, Refused, StreamSpec
from sandfleet.bus.streams import ensure_stream, stream_info, stream_names
from sandfleet.devstack.state import State
from sandfleet.kube.resource import PODS
from sandfleet.resources.names import SANDBOXES
from sandfleet.runtime.sandboxes.endings import find_ending
from tests.integration.test_doctor import examine
from tests.support.agent_pools import sdk_variables
from tests.support.backends import uses_containers
from tests.support.nats_servers import NatsServer
from tests.support.small_disk import nats_on_a_small_disk
from tests.support.waiting import eventually
from tests.support.world import code

pytestmark = pytest.mark.skipif(uses_containers(), reason="it needs nats-server itself")


@pytest.mark.system
async def test_with_nats_disk_full_release_works_at_every_door_and_doctor_fails(world):
    async with nats_on_a_small_disk(world) as fill_disk:
        await world.full_pool(8, agent={})
        await world.full_pool(0, "empty")
        e2b = await sdk_variables(world)
        held = {
            name: (await world.claim(name, batch=name, labels={"way": name}, skipInitRuntime=True))["sandbox"]
            for name in ("id", "claim", "selector", "batch", "admin", "e2b", "kubectl", "later")
        }
        waiting = [
            asyncio.create_task(world.claim("waits", pool="empty", timeoutSeconds=300)),
            asyncio.create_task(world.claim("waits-too", pool="empty", timeoutSeconds=300, batch="batch")),
        ]
        await world.wait_until_waiting(2, "empty")
        fill_disk()
        # A small write may still fit in the last page of a stream's file.
        records = (await stream_info(world.bus, "SANDFLEET_RECORDS")).subjects[0]
        await world.bus.publish(records.replace(">", "filler"), bytes(1 << 16))

        async def kill():
            url, key = f"{e2b['E2B_API_URL']}/sandboxes/{held['e2b']['id']}", e2b["E2B_API_KEY"]
            async with world.http.delete(url, headers={"X-API-Key": key}) as response:
                return response.status

        by_id, by_claim, by_batch, by_admin, cancelled, killed, shown, report, _ = await asyncio.gather(
            world.ask("release", {"sandbox": held["id"]["id"]}),
            world.client.release(claim="claim"),
            world.client.release(batch="batch"),
            world.client.admin.release(held["admin"]["id"]),
            world.client.release(claim="waits"),
            kill(),
            world.run("sandfleet", "release", "-l", "way=selector"),
            examine(world),
            world.delete(SANDBOXES, held["kubectl"]["name"]),
        )

        assert by_id["released"] == [held["id"]["id"]]
        assert [reply.released for reply in (by_claim, by_batch, by_admin)] == [
            [held[name]["id"]] for name in ("claim", "batch", "admin")
        ]
        assert (cancelled.cancelled, killed) == (["waits"], 204)
        assert shown == f"released {held['selector']['id']}\n"
        report.has("nats writes", "failed", "NATS cannot store", "restart NATS")
        assert list((await world.locks()).values()) == ["later"]
        await world.wait_until_gone(PODS, held["id"]["name"])
        await world.wait_for_state(held["id"]["id"], "ended", "released")
        assert (await world.ask("release", {"sandbox": held["id"]["id"]}))["released"] == []

    assert [code(result) for result in await asyncio.gather(*waiting)] == ["cancelled"] * 2
    assert (await eventually(lambda: find_ending(world.bus, held["id"]["id"]))).reason == "released"


async def test_doctor_fails_once_nats_has_reached_its_max_file_store(world, tmp_path):
    with NatsServer(tmp_path, f'jetstream {{ store_dir: "{tmp_path}", max_file_store: 4MB }}') as server:
        await eventually(server.is_listening)
        url = f"nats://127.0.0.1:{server.port}"
        bus = await Bus(url).connect("test")
        try:
            await ensure_stream(bus, StreamSpec(name="OTHER", subjects=("other",)))
            with pytest.raises(Refused):
                for _ in range(20):
                    await bus.publish_acked("other", bytes(1 << 19))

            report = await examine(world, url, tmp_path / "no-kubeconfig")

            report.has("nats writes", "failed", "NATS cannot store", "max_file_store")
            assert await stream_names(bus) == ["OTHER"]
        finally:
            await bus.close()


async def test_doctor_fails_while_etcd_is_out_of_space(world):
    etcd = f"http://{State.load(world.stack.directory).address('hub-etcd')}/v3/maintenance"

    async def ask(path, **body):
        async with world.http.post(f"{etcd}/{path}", json=body) as response:
            assert response.ok, await response.text()
            return json.loads(await response.text())

    # The alarm that etcd raises at its quota, and by which it then refuses writes.
    alarm = {"memberID": (await ask("status"))["header"]["member_id"], "alarm": "NOSPACE"}
    await ask("alarm", action="ACTIVATE", **alarm)
    try:
        report = await examine(world)
    finally:
        await ask("alarm", action="DEACTIVATE", **alarm)

    report.has("kubernetes writes", "failed", "database space exceeded", "defragment")
    await world.wait_until_settled()


async def test_doctor_fails_for_signing_keys_that_differ(world):
    key_id, _, secret = world.stack.service_env("claimer")["SANDFLEET_SIGNING_KEYS"].partition(":")
    await world.start("gateway-2", signing_keys=f"{key_id}:{secret[::-1]}")

    async def fails():
        report = await examine(world)
        assert secret[:8] not in json.dumps(report)
        return report.has("signing keys", "failed", f"{key_id} (", "the same --signing-keys")

    await eventually(fails)


@pytest.mark.system
async def test_a_claimer_that_cannot_load_its_caches_still_releases(world):
    """As one that starts while NATS's disk is full."""
    await world.full_pool(3)
    held = [(await world.claim(name, batch=name))["sandbox"]["id"] for name in ("id", "claim", "batch")]
    await world.stop("watcher")
    await world.restart("claimer", wait=False, stale_seconds=1)

    async def answers():
        with contextlib.suppress(nats.errors.NoRespondersError):
            return "sandbox" in await world.ask("get", {"sandbox": held[0]})

    await eventually(answers)
    assert (await world.client.release(held[0])).released == [held[0]]
    assert (await world.client.release(claim="claim")).released == [held[1]]
    assert "released those in the hub" in (await world.ask("release", {"batch": "batch"}))["error"]["message"]
    assert await world.locks() == {}
    assert code(await world.ask("release", {"sandbox": "a" * 20})) == "unavailable"


@pytest.mark.system
async def test_a_cancellation_that_nats_could_not_store_outlives_every_claimer(world):
    async with nats_on_a_small_disk(world) as fill_disk:
        await world.full_pool(0)
        await world.submit(world.claim_body("waits", timeoutSeconds=300))
        await world.wait_until_waiting(1)
        fill_disk()
        records = (await stream_info(world.bus, "SANDFLEET_RECORDS")).subjects[0]
        await world.bus.publish(records.replace(">", "filler"), bytes(1 << 16))
        assert (await world.client.release(claim="waits")).cancelled == ["waits"]
        await world.stop("claimer")

    await world.start("claimer")

    [failed] = await eventually(lambda: world.events("claim_failed"))
    assert (failed["claim"], failed["reason"]) == ("waits", "cancelled")
