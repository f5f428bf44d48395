"""docker-compose.yml and the tests' containers backend, on a Docker daemon of the namespaces' own."""

import os
import secrets
import sys
import time

import pytest
from e2b import Sandbox

from sandfleet.client import Client
from tests.e2e import images, node, pools, release
from tests.e2e.places import KUBECONFIG, LOGS, REPOSITORY, STATE
from tests.e2e.refusals import assert_refused_by_name
from tests.e2e.shell import run

NATS_URL = "nats://127.0.0.1:4222"
COMPOSE_SECONDS = 600
ON_CONTAINERS = (
    "tests/integration/test_recovery.py",
    "tests/integration/test_inventory.py",
)


@pytest.fixture(scope="module")
def docker(builder, cluster):
    os.environ.pop("SANDFLEET_NATS_CA_DATA", None)  # The chart's, which would insist on TLS here too.
    node.start("dockerd", "--containerd=/run/containerd/containerd.sock", "--storage-driver=overlay2")
    node.wait_for(lambda: run("docker", "version"))
    for name in (images.SERVICES, images.NATS, images.POSTGRES):
        run("docker", "load", "--input", builder.export(name), seconds=COMPOSE_SECONDS)


@pytest.fixture
def compose(docker, monkeypatch):
    kubeconfig = STATE / "compose.kubeconfig"
    kubeconfig.write_text(
        node.kubectl("config", "view", "--minify", "--flatten", f"--kubeconfig={KUBECONFIG}")
    )
    for name, value in {
        "SANDFLEET_IMAGE": images.SERVICES,
        "SANDFLEET_AGENT_IMAGE": images.INJECTOR,
        "NATS_IMAGE": images.NATS,
        "POSTGRES_IMAGE": images.POSTGRES,
        "KUBECONFIG_FILE": str(kubeconfig),
        "SANDFLEET_SIGNING_KEYS": f"k1:{secrets.token_hex(32)}",
        "NATS_URL": NATS_URL,
    }.items():
        monkeypatch.setenv(name, value)

    def command(*arguments):
        return run("docker-compose", *arguments, cwd=REPOSITORY, seconds=COMPOSE_SECONDS)

    yield command
    log = command("logs", "--no-color")
    (LOGS / "compose.log").write_text(log)
    command("down", "--volumes")
    assert "Traceback (most recent call last)" not in log


def test_compose_brings_every_service_up_and_serves_a_claim(compose, monkeypatch):
    compose("up", "--no-build", "--detach", "--wait")
    pools.create_namespace("compose")
    pools.full_pool("compose", "localhost/shop:1", runtimes=pools.INJECT)

    with Client(NATS_URL, owner="alice") as client, pools.claim(client, "compose") as sandbox:
        assert pools.output(sandbox, "id -un") == "shop"

    monkeypatch.setenv("E2B_API_URL", "http://127.0.0.1:3000")
    monkeypatch.setenv("E2B_SANDBOX_URL", "http://127.0.0.1:8080")
    monkeypatch.setenv("E2B_DOMAIN", "localhost")
    monkeypatch.setenv("E2B_API_KEY", release.sandfleet("keys", "create", "alice", "-n", "compose").strip())
    with Sandbox.create("pool") as sandbox:
        assert sandbox.commands.run("id -un").stdout == "shop\n"

    node.apply(pools.stock_pool("compose", "base"))
    pools.wait_until_full("compose", "base")
    with Sandbox.create() as sandbox:
        assert sandbox.commands.run("sudo id -un").stdout == "root\n"

    # Here, since an API server that has just started denies the chart's accounts, which other tests forbid.
    with node.without_feature("UserNamespacesSupport"), Client(NATS_URL, owner="alice") as client:
        node.apply(pools.stock_pool("gate-off", "base"))
        assert_refused_by_name(client, "gate-off", "without spec.hostUsers", "UserNamespacesSupport")
        assert node.get("pods", "-n", "gate-off") == []


def test_integration_tests_pass_with_nats_and_postgresql_from_testcontainers(docker):
    began = time.time()
    env = os.environ | {
        "SANDFLEET_TEST_BACKEND": "containers",
        "SANDFLEET_TEST_NATS_IMAGE": images.NATS,
        "SANDFLEET_TEST_POSTGRES_IMAGE": images.POSTGRES,
        "TESTCONTAINERS_RYUK_DISABLED": "true",  # Its image is in a registry.
    }

    run(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *ON_CONTAINERS, env=env, seconds=900)

    started = run(
        "docker", "events", f"--since={began}", "--until=0s", "--filter=event=start", "--format={{.From}}"
    )
    assert {images.NATS, images.POSTGRES} <= set(started.split())
