"""G11, while claims keep coming."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from sandfleet.client import Client
from sandfleet.resources.names import LOCK_ANNOTATION
from tests.e2e import images, node, pools, release
from tests.e2e.pools import AGENT_PROBE, INJECT, claim, full_pool, output

GENERATED = ("signing-keys", "nats-users", "nats-tls", "nats-store", "postgresql", "search-tls")


@contextmanager
def under_claims(client, namespace):
    """No claim or command may fail, no sandbox be lost or handed out twice, and no idle member replaced."""
    full_pool(namespace, "localhost/shop:1", name="idle", replicas=2, runtimes=INJECT)
    full_pool(namespace, images.SANDBOX, replicas=2, agent={}, container={"readinessProbe": AGENT_PROBE})
    held = claim(client, namespace, "idle", env_vars={"KEY": "held"})
    node.wait_for(lambda: len(idle_pods(namespace)) == 3)
    pools.wait_until_full(namespace, "idle")
    before, stop, served = idle_pods(namespace), threading.Event(), []

    def keep_claiming():
        with Client(owner=namespace) as own:
            while not stop.is_set():
                key = str(len(served))
                with claim(own, namespace, env_vars={"KEY": key}) as sandbox:
                    assert (output(sandbox, "echo $KEY"), output(held, "echo $KEY")) == (key, "held")
                served.append(sandbox.id)

    def serve_one_more():
        count = len(served)
        node.wait_for(lambda: len(served) > count or claiming.done(), 300)

    with ThreadPoolExecutor() as threads:
        claiming = threads.submit(keep_claiming)
        try:
            serve_one_more()
            yield
            serve_one_more()
        finally:
            stop.set()
        claiming.result()

    print(f"{len(served)} claims")
    assert len(set(served)) == len(served) > 2
    node.wait_for(lambda: [each.id for each in client.list()] == [held.id])
    assert idle_pods(namespace) == before
    assert output(held, "echo $KEY") == "held"


def idle_pods(namespace):
    pods = node.get("pods", "-n", namespace)
    return {pod["metadata"]["uid"] for pod in pods if pod["metadata"]["name"].startswith("idle-")}


def service_images():
    return {pod["spec"]["containers"][0]["image"] for pod in release.service_pods()}


def test_g11_helm_upgrade_replaces_every_service_and_no_sandbox(client, namespace):
    for name in (images.SERVICES, images.SANDBOX):
        images.tag(name, name.replace(":1", ":2"))
    secrets = [release.secret(f"sandfleet-{name}") for name in GENERATED]

    with under_claims(client, namespace):
        release.deploy("upgrade", "--set-string=image.tag=2")
        node.wait_for(lambda: service_images() == {"localhost/sandfleet:2"}, 300)

    assert [release.secret(f"sandfleet-{name}") for name in GENERATED] == secrets
    old = idle_pods(namespace)
    claim(client, namespace, "idle")
    node.wait_for(lambda: idle_pods(namespace) - old)
    pods = node.get("pods", "-n", namespace)
    copied_from = [each["image"] for pod in pods for each in pod["spec"].get("initContainers", ())]
    assert sorted(copied_from) == [images.SANDBOX] * 3 + ["localhost/sandfleet-sandbox:2"]


def test_g11_a_key_rotation_breaks_no_claim_and_no_sandbox(client, namespace):
    old_key = release.secret("sandfleet-signing-keys")["keys"]

    with under_claims(client, namespace):
        release.sandfleet("signing-keys", "rotate", seconds=900)

    new_key, kept = release.secret("sandfleet-signing-keys")["keys"].split(",")
    assert kept == old_key
    sandbox = node.get("sandbox", claim(client, namespace).name, "-n", namespace)
    assert sandbox["metadata"]["annotations"][LOCK_ANNOTATION].startswith(new_key.partition(":")[0])
