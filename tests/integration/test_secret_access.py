"""Each service reads the Secrets that it needs, and can get at no others."""

import json
import os

import nats
import pytest

from sandfleet.kube import Forbidden, Kube, Resource
from sandfleet.kube.resource import ACCESS_REVIEWS, PODS, ROLE_BINDINGS, SECRETS, SERVICE_ACCOUNTS
from sandfleet.resources.keys.service_accounts import account_user
from sandfleet.resources.names import SYSTEM_NAMESPACE
from tests.support.chart import render
from tests.support.nats_servers import NatsServer
from tests.support.waiting import eventually
from tests.support.world import pod_template

ROLES = Resource(ROLE_BINDINGS.group, "v1", "roles")


async def as_service(world, name):
    return await Kube.connect(world.stack.service_env(name)["SANDFLEET_KUBECONFIG"])


async def test_no_service_may_read_a_secret_that_is_not_its_own(world):
    async def may(service, verb, name):
        asked = {"verb": verb, "resource": "secrets", "namespace": SYSTEM_NAMESPACE, "name": name}
        review = {"metadata": {}, "spec": {"user": account_user(service), "resourceAttributes": asked}}
        return (await world.kube.create(ACCESS_REVIEWS, review))["status"]["allowed"]

    secrets = ("signing-keys", "nats-users", "nats-tenants", "agent-keys", "api-keys", "sealing-keys")
    secrets += ("console-key",)
    asked = [("list", ""), ("watch", ""), *(("get", f"sandfleet-{name}") for name in secrets)]
    allowed = {
        (service, *each)
        for service in (*world.stack.services, "console")
        for each in asked
        if await may(service, *each)
    }

    assert allowed == {
        ("claimer", "get", "sandfleet-agent-keys"),
        ("claimer", "get", "sandfleet-sealing-keys"),
        ("pod-keeper", "get", "sandfleet-agent-keys"),
        ("e2b-api", "get", "sandfleet-api-keys"),
        ("console", "get", "sandfleet-api-keys"),
        ("console", "get", "sandfleet-console-key"),
    }


async def test_no_service_can_give_itself_the_system_namespaces_secrets(world):
    meta = {"namespace": SYSTEM_NAMESPACE, "name": "sandfleet-claimer-secrets"}
    binding = {
        "metadata": meta,
        "roleRef": {"apiGroup": ROLES.group, "kind": "ClusterRole", "name": meta["name"]},
        "subjects": [{"kind": "ServiceAccount", "namespace": SYSTEM_NAMESPACE, "name": "sandfleet-claimer"}],
    }
    token = {
        "metadata": meta | {"annotations": {"kubernetes.io/service-account.name": "sandfleet-watcher"}},
        "type": "kubernetes.io/service-account-token",
    }
    for service, path, body in (
        ("pod-keeper", PODS.path(SYSTEM_NAMESPACE), {"metadata": meta, **pod_template()}),
        ("claimer", ROLE_BINDINGS.path(SYSTEM_NAMESPACE), binding),
        ("claimer", SECRETS.path(SYSTEM_NAMESPACE), token),
        (
            "pod-keeper",
            SECRETS.path(SYSTEM_NAMESPACE),
            {"metadata": meta | {"name": "sandfleet-sealing-keys"}},
        ),
        ("reflector", SERVICE_ACCOUNTS.path(SYSTEM_NAMESPACE, "sandfleet-e2b-api", "token"), {"spec": {}}),
    ):
        async with await as_service(world, service) as kube:
            with pytest.raises(Forbidden, match="holds the system's keys"):
                await kube.call("POST", path, body, query={"dryRun": "All"})

    role = {"apiVersion": ROLES.api_version, "kind": "Role"}
    role["metadata"] = {"namespace": SYSTEM_NAMESPACE, "name": "sandfleet-member-secrets"}
    reading = {"apiGroups": [""], "resources": ["secrets"], "verbs": ["get"]}
    async with await as_service(world, "cluster-synchro") as kube:
        for rule in (reading, reading | {"resourceNames": ["sandfleet-signing-keys"]}):
            with pytest.raises(Forbidden, match="one of Sandfleet's own"):
                await kube.apply(ROLES, role | {"rules": [rule]})


def holds(directory, text):
    return any(text.encode() in path.read_bytes() for path in directory.rglob("*.blk"))


async def test_a_claims_variables_are_not_readable_in_the_queues_files(world):
    await world.apply_pool(0, agent={})
    await world.submit(world.claim_body("waits", envVars={"NOTE": f"secret-of-{world.owner}"}))
    await world.wait_until_waiting(1)

    assert list((world.stack.directory / "nats").rglob("SANDFLEET_CLAIMS/msgs/*.blk"))
    assert not holds(world.stack.directory / "nats", f"secret-of-{world.owner}")
    await world.ask("release", {"claim": "waits"})


async def test_the_charts_nats_encrypts_a_store_that_was_written_without_a_key(tmp_path):
    config = render({})["ConfigMap", "sandfleet-nats"]["data"]["nats.conf"]
    [bundled] = [line for line in config.splitlines() if line.startswith("jetstream")]
    env = os.environ | {"STORE_KEY": "k" * 32}

    async def with_server(jetstream, work):
        with NatsServer(tmp_path, jetstream.replace("/data", json.dumps(str(tmp_path))), env=env) as server:
            await eventually(server.is_listening)
            async with await nats.connect(f"nats://127.0.0.1:{server.port}") as connection:
                await work(connection.jetstream())
            server.process.terminate()
            server.process.wait()

    async def fill(streams):
        await streams.add_stream(name="QUEUE", subjects=["work"], retention="workqueue")
        for number in range(3):
            await streams.publish("work", f"variable-{number}".encode())
        [first] = await (await streams.pull_subscribe("work", "workers")).fetch(1)
        await first.ack_sync()

    async def drain(streams):
        await streams.publish("work", b"variable-3")
        left = await (await streams.pull_subscribe_bind("workers", "QUEUE")).fetch(3)
        assert [message.data.decode() for message in left] == [f"variable-{n}" for n in (1, 2, 3)]

    await with_server("jetstream { store_dir: /data }", fill)
    assert holds(tmp_path, "variable-")
    await with_server(bundled, drain)
    assert not holds(tmp_path, "variable-")
