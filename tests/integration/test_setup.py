"""Claims that wait between the lock and the hand-over: a new image, a starting member, a new sandbox."""

import asyncio
from datetime import datetime

import pytest

from sandfleet.client import SandfleetError, SetupFailed
from sandfleet.resources.names import SANDBOX_SETS, SANDBOXES
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import BAD_IMAGE, UNSCHEDULABLE, code, name_of, pod_template

ALLOWED = {"allowedImages": ["example:*", "registry.invalid/*"]}
DIGEST = "sha256:" + "ab" * 32


async def container(world, name):
    return (await world.pod(name))["status"]["containerStatuses"][0]


@pytest.mark.parametrize(
    ("first", "second"), [("example:1", "example:2"), (f"example:1@{DIGEST}", f"example:2@{DIGEST}")]
)
async def test_an_image_is_changed_in_place_and_awaited_also_for_the_same_digest(world, first, second):
    await world.full_pool(1, template=pod_template(image=first, args=["kept"]), **ALLOWED)
    [warm] = await world.warm_names()
    pod_before, before = await world.pod(warm), await container(world, warm)

    result = await world.claim("job", image=second, lifetimeSeconds=500)

    sandbox, after, pod = result["sandbox"], await container(world, warm), await world.pod(warm)
    assert (sandbox["name"], sandbox["state"], sandbox["image"]) == (warm, "running", second)
    assert (after["image"], after["ready"]) == (second, True)
    assert after["containerID"] != before["containerID"]
    assert (after["imageID"] == before["imageID"]) == (DIGEST in first)
    assert pod["metadata"]["uid"] == pod_before["metadata"]["uid"]
    assert (await world.sandbox(warm))["spec"]["template"] == pod_template(image=second, args=["kept"])
    lifetime = datetime.fromisoformat(sandbox["expiresAt"]) - datetime.fromisoformat(sandbox["claimedAt"])
    assert lifetime.total_seconds() in (500, 501)
    assert result["metrics"]["waitReadySeconds"] > 0
    assert [event["claim"] for event in await eventually(lambda: world.events("claim_setting_up"))] == ["job"]


async def test_only_the_pools_own_image_and_those_that_it_names_may_be_asked_for(world, both_template_forms):
    await world.full_pool(1)
    await world.full_pool(1, "open", allowedImages=["example:*"])
    warm = await world.warm_names() | await world.warm_names("open")

    for pool, image in (("pool", "example:2"), ("open", "other:1"), ("open", "example:5000/evil")):
        error = (await world.claim("job", pool=pool, image=image))["error"]
        assert (error["code"], "allowedImages" in error["message"]) == ("forbidden", True)

    assert code(await world.claim("job", pool="open", image="example:")) == "invalid"
    assert warm == await world.warm_names() | await world.warm_names("open")
    assert (await world.claim("job", image="example:1"))["metrics"]["waitReadySeconds"] == 0


async def test_a_bad_image_spends_two_sandboxes_however_often_it_is_sent(world):
    await world.full_pool(5, **ALLOWED)
    await world.stop("pool-scaler")

    results = [await world.claim("job", image=BAD_IMAGE) for _ in range(3)]

    error = results[0]["error"]
    assert results[0] == results[1] == results[2]
    assert (error["code"], error["retryable"], "ErrImagePull" in error["message"]) == (
        "setup_failed",
        False,
        True,
    )
    assert (len(await world.warm_sandboxes()), await world.locks()) == (3, {})
    assert len((await world.client.explain("job")).failures) == 2
    assert (await world.claim("job", image="example:2"))["status"] == "claimed"


async def test_a_first_failure_is_put_down_to_the_sandbox(world):
    await world.full_pool(2, **ALLOWED)
    await world.stop("pod-keeper")
    claim = asyncio.create_task(world.claim("job", image="example:2"))
    first = (await world.wait_for_step("job", "waiting_ready"))["sandbox"]

    await world.delete(SANDBOXES, first["name"])
    await world.start("pod-keeper")

    result = await claim
    assert (result["status"], result["sandbox"]["name"] != first["name"]) == ("claimed", True)
    [failure] = await eventually(lambda: world.events("sandbox_setup_failed"))
    assert failure["message"] == f"{first['name']} did not get ready: it was deleted"


@pytest.mark.system
async def test_wait_ready_timeout_bounds_each_sandbox_and_the_error_has_the_pods_reason(world):
    await world.full_pool(0, template=UNSCHEDULABLE)

    result = await world.claim("job", createOnNoStock=True, waitReadyTimeoutSeconds=5, timeoutSeconds=600)

    assert (code(result), result["metrics"]["retries"] >= 2) == ("setup_failed", True)
    assert "Unschedulable: 0/" in result["error"]["message"]
    assert await world.objects(SANDBOXES) == []


async def test_a_claim_with_no_time_for_its_setup_spends_nothing(world):
    await world.full_pool(1, **ALLOWED)
    warm = await world.warm_names()

    assert code(await world.claim("job", image="example:2", timeoutSeconds=0)) == "timeout"
    assert await world.warm_names() == warm


async def test_a_failed_sandbox_can_be_reserved_and_its_bad_image_reverted(world):
    await world.full_pool(3, **ALLOWED)
    await world.stop("pool-scaler")
    options = {"id": "job", "namespace": world.namespace, "image": BAD_IMAGE, "reserve_failed_sandbox": True}

    with pytest.raises(SetupFailed, match="ErrImagePull") as failure:
        await world.client.claim("pool", **options)

    kept = failure.value.sandbox
    assert (await world.locks(), len(await world.warm_sandboxes())) == ({kept.name: "job"}, 2)
    labels = (await world.sandbox(kept.name))["metadata"]["labels"]
    assert labels["agents.kruise.io/reserved-failed-sandbox"] == "true"
    assert code(await world.claim("job")) == "conflict"
    assert code(await world.ask("update", {"sandbox": kept.id, "image": "other:1"})) == "forbidden"
    # Its first image stays allowed, whatever has become of the pool.
    await world.delete(SANDBOX_SETS, "pool")
    await eventually_equal(lambda: world.client.pools(world.namespace), [])
    reverted = await world.client.update(kept.id, image="example:1")
    assert (reverted.state, reverted.image, reverted.token) == ("running", "example:1", kept.token)
    assert (await world.client.release(claim="job")).released == [kept.id]


async def test_an_update_to_a_bad_image_fails_with_the_pods_reason_and_keeps_the_sandbox(world):
    await world.full_pool(1, **ALLOWED)
    sandbox = await world.client.claim("pool", namespace=world.namespace)

    with pytest.raises(SandfleetError, match=r"setup_failed: .*ErrImagePull"):
        await sandbox.update(image=BAD_IMAGE)
    await sandbox.refresh()
    assert (sandbox.state, "ErrImagePull" in sandbox.message) == ("unreachable", True)
    await sandbox.update(image="example:3")

    assert (sandbox.state, (await container(world, sandbox.name))["image"]) == ("running", "example:3")
    await eventually_equal(lambda: _count(world.events("sandbox_updating")), 2)


async def _count(items):
    return len(await items)


async def test_speculate_takes_a_starting_member_and_shows_no_token_until_it_is_ready(world):
    await world.stop("pod-keeper")
    await world.apply_pool(1)
    [starting] = await eventually(world.warm_names)
    assert code(await world.claim("plain", wait=False)) == "no_stock"
    claim = asyncio.create_task(world.claim("job", speculate=True))

    await world.wait_for_step("job", "waiting_ready", cause="its Pod has not started")
    [listed] = await world.client.list()
    refused = await world.ask("pause", {"sandbox": listed.id})
    await world.start("pod-keeper")

    assert (listed.name, listed.state, listed.token, code(refused)) == (
        starting,
        "starting",
        None,
        "wrong_state",
    )
    result = await claim
    assert (result["sandbox"]["name"], result["sandbox"]["state"]) == (starting, "running")
    assert result["metrics"]["lockType"] == "speculate"
    await world.wait_until_full(1)


@pytest.mark.parametrize("loses_nats", [False, True])
@pytest.mark.system
async def test_g2_a_claimer_killed_during_setup_is_continued_by_another_on_the_same_sandbox(
    world, loses_nats
):
    await world.full_pool(3, **ALLOWED)
    await world.stop("pod-keeper")
    claim = asyncio.create_task(
        world.client.claim("pool", id="job", namespace=world.namespace, image="example:2")
    )
    locked = (await world.wait_for_step("job", "waiting_ready"))["sandbox"]

    await world.kill("claimer")
    if loses_nats:
        await world.wipe_nats()
    await world.start("claimer-2")
    await world.start("pod-keeper")

    sandbox = await claim
    assert (sandbox.id, sandbox.state, sandbox.image) == (locked["id"], "running", "example:2")
    assert await world.locks() == {locked["name"]: "job"}


async def test_a_release_during_setup_cancels_the_claim_by_whichever_name(world):
    await world.full_pool(3, **ALLOWED)
    await world.stop("pod-keeper")

    for target in ("claim", "sandbox", "selector"):
        claim = asyncio.create_task(world.claim(target, image="example:2", labels={"a": "b"}))
        locked = (await world.wait_for_step(target, "waiting_ready"))["sandbox"]
        name = {"claim": target, "sandbox": locked["id"], "selector": "a=b"}[target]
        assert (await world.ask("release", {target: name}))["cancelled"] == [target]
        assert (code(await claim), await world.locks()) == ("cancelled", {})


@pytest.mark.system
async def test_cold_creates_are_paced_and_a_paced_claim_still_takes_warm_stock(world):
    await world.restart("claimer", creates_per_second=0.01)
    await world.full_pool(0)
    first = await world.claim("first", createOnNoStock=True)
    paced = asyncio.create_task(world.claim("paced", createOnNoStock=True))
    await world.wait_for_step("paced", "waiting_to_create")

    hasty = await world.claim("hasty", createOnNoStock=True, timeoutSeconds=0.3)
    assert [name_of(obj) for obj in await world.objects(SANDBOXES)] == [first["sandbox"]["name"]]
    await world.scale(1)

    assert (code(hasty), "too many sandboxes" in hasty["error"]["message"]) == ("timeout", True)
    assert (first["metrics"]["lockType"], (await paced)["metrics"]["lockType"]) == ("create", "update")


async def test_a_new_sandbox_starts_with_the_image_and_a_pool_sets_defaults(world):
    await world.full_pool(0, claimDefaults={"createOnNoStock": True, "lifetimeSeconds": 200}, **ALLOWED)

    sandbox = await world.client.claim("pool", namespace=world.namespace, image="example:2")

    started = await container(world, sandbox.name)
    assert (sandbox.metrics.lock_type, started["image"], started["restartCount"]) == (
        "create",
        "example:2",
        0,
    )
    assert (sandbox.expires_at - sandbox.claimed_at).total_seconds() in (200, 201)
    assert code(await world.claim("own-say", createOnNoStock=False, wait=False)) == "no_stock"


@pytest.mark.system
async def test_running_out_of_time_on_a_warm_sandbox_does_not_invite_spending_more(world):
    await world.full_pool(3, **ALLOWED)
    await world.stop("pool-scaler")
    await world.stop("pod-keeper")

    errors = [(await world.claim("job", image="example:2", timeoutSeconds=5))["error"] for _ in range(3)]

    assert {(error["code"], error["retryable"]) for error in errors} == {("setup_failed", False)}
    assert len(await world.warm_sandboxes()) == 2


@pytest.mark.system
async def test_a_sandbox_that_a_dead_claimer_created_goes_with_its_cancelled_claim(world):
    await world.full_pool(0)
    proxy = await world.start_behind_proxy("claimer")
    await world.client.release(
        (await world.claim("opens-a-connection", createOnNoStock=True))["sandbox"]["id"]
    )
    proxy.replies_flow.clear()
    await world.submit(world.claim_body("job", createOnNoStock=True, timeoutSeconds=20_000))
    await eventually(lambda: world.objects(SANDBOXES))
    await world.kill("claimer")
    await world.start("claimer-2")

    await world.client.release(claim="job")

    await eventually_equal(lambda: world.objects(SANDBOXES), [])


async def test_a_revert_that_is_repeated_does_not_fail_on_the_old_images_trouble(world):
    await world.full_pool(1, **ALLOWED)
    target = {"sandbox": (await world.claim("job"))["sandbox"]["id"]}
    assert code(await world.ask("update", target | {"image": BAD_IMAGE})) == "setup_failed"
    await world.stop("pod-keeper")
    revert = target | {"image": "example:1", "timeoutSeconds": 0.2}

    assert [code(await world.ask("update", revert)) for _ in range(2)] == ["timeout"] * 2
