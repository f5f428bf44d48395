"""G15: no service's clock, and no outage of ours, ends a sandbox early."""

import asyncio
import contextlib
import os
import time

import pytest

from sandfleet.kube import KubeError
from sandfleet.kube.client import MERGE_PATCH
from sandfleet.messages.base import format_time
from sandfleet.resources.names import SANDBOXES, TIMED_AT_ANNOTATION
from tests.support.waiting import eventually

HOURS = 3600


async def restart_with_clock(world, directory, shifts):
    async def restart(name, seconds):
        (directory / name).mkdir()
        (directory / name / "sitecustomize.py").write_text(
            f"import time\nreal = time.time\ntime.time = lambda: real() + {seconds}\n"
        )
        await world.stop(name)
        world.restart_afterwards(name)
        path = os.pathsep.join(filter(None, (str(directory / name), os.environ.get("PYTHONPATH"))))
        await asyncio.to_thread(world.stack.start, name, {"PYTHONPATH": path})

    await asyncio.gather(*(restart(name, seconds) for name, seconds in shifts.items()))


@pytest.mark.system
async def test_g15_services_whose_clocks_are_wrong_go_by_the_api_servers(world, tmp_path):
    await world.full_pool(1)
    held = await world.client.claim("pool", namespace=world.namespace, lifetime_seconds=600)

    await restart_with_clock(world, tmp_path, {"pod-keeper": 2 * HOURS, "claimer": 5 * HOURS})

    sandbox = await world.client.claim("pool", namespace=world.namespace, lifetime_seconds=600)
    await held.extend(900)
    assert 500 < sandbox.expires_at.timestamp() - time.time() < 603
    assert 800 < held.expires_at.timestamp() - time.time() < 903
    await sandbox.extend(0.1, shorten=True)
    await world.wait_for_state(sandbox.id, "ended", "expired")
    await world.wait_for_state(held.id, "running")


@pytest.mark.system
async def test_g15_a_sandbox_that_was_due_during_an_outage_can_be_extended_after_it(world):
    await world.full_pool(1)
    await world.restart("pod-keeper", outage_grace_seconds=600)
    sandbox = await world.client.claim("pool", namespace=world.namespace)
    witness = (await eventually(world.warm_names)).pop()
    await world.stop("claimer")

    # Nobody holds the witness, so nothing delays its end.
    for name, seconds in ((sandbox.name, 1), (witness, 2)):
        due = {"spec": {"shutdownTime": format_time(time.time() + seconds)}}
        await world.kube.patch(SANDBOXES, world.namespace, name, due)
    await world.wait_until_gone(SANDBOXES, witness)
    assert await world.sandbox(sandbox.name)
    await world.start("claimer")

    await eventually(lambda: world.events("deadline_postponed"))
    await sandbox.refresh()
    assert (sandbox.state, sandbox.expires_at.timestamp() > time.time() + 500) == ("running", True)
    await sandbox.extend(0.1, shorten=True)
    await world.wait_for_state(sandbox.id, "ended", "expired")


@pytest.mark.system
async def test_g15_a_sandbox_that_admission_lets_nobody_extend_is_kept_until_after_that(world):
    await world.full_pool(1)
    sandbox = await world.client.claim("pool", namespace=world.namespace)
    hooks = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
    rule = {"apiGroups": [SANDBOXES.group], "apiVersions": ["*"], "resources": ["sandboxes"]}
    hook = {
        "name": "down.example.com",
        "clientConfig": {"url": "https://127.0.0.1:1"},
        "rules": [rule | {"operations": ["UPDATE"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": world.namespace}},
        # The test alone gets past it.
        "matchConditions": [
            {"name": "others", "expression": "request.options.?fieldManager.orValue('') != 'test'"}
        ],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }

    async def write(patch, manager):
        path, query = SANDBOXES.path(world.namespace, sandbox.name), {"fieldManager": manager}
        with contextlib.suppress(KubeError):
            return await world.kube.call("PATCH", path, patch, query=query, content_type=MERGE_PATCH)

    async def is_refused():
        return not await write({"metadata": {"annotations": {"try": str(time.time())}}}, "other")

    await world.kube.call("POST", hooks, {"metadata": {"name": world.namespace}, "webhooks": [hook]})
    try:
        await eventually(is_refused)
        witness, now = (await eventually(world.warm_names)).pop(), time.time()
        timed = {"metadata": {"annotations": {TIMED_AT_ANNOTATION: format_time(now)}}}
        assert await write(timed | {"spec": {"shutdownTime": format_time(now)}}, "test")
        due, path = {"spec": {"shutdownTime": format_time(now + 3)}}, SANDBOXES.path(world.namespace, witness)
        await world.kube.call("PATCH", path, due, query={"fieldManager": "test"}, content_type=MERGE_PATCH)
        await world.wait_until_gone(SANDBOXES, witness)
        assert await world.sandbox(sandbox.name)
    finally:
        await world.kube.call("DELETE", f"{hooks}/{world.namespace}")

    await eventually(lambda: world.events("deadline_postponed"))
    await world.wait_for_state(sandbox.id, "ended", "expired")


async def test_g15_a_gap_in_the_pod_keepers_lease_counts_as_an_outage(world):
    """It is all that shows of an etcd without space, which refuses every extend."""
    await world.full_pool(1)
    sandbox = await world.client.claim("pool", namespace=world.namespace)
    await world.stop("pod-keeper")
    now = format_time(time.time())
    due = {"metadata": {"annotations": {TIMED_AT_ANNOTATION: now}}, "spec": {"shutdownTime": now}}
    await world.kube.patch(SANDBOXES, world.namespace, sandbox.name, due)
    await eventually(lambda: format_time(time.time()) > now)

    await world.start("pod-keeper", outage_grace_seconds=600)

    await eventually(lambda: world.events("deadline_postponed"))
    await world.wait_for_state(sandbox.id, "running")
