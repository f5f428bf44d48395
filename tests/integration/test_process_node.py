"""The process node, under a real API server and scheduler."""

import asyncio
import base64
import json
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path

import aiohttp
import pytest

from sandfleet.devstack import Stack, StackOptions
from sandfleet.devstack.node.child import Child
from sandfleet.devstack.node.environment import CONFIG_MAPS, SECRETS
from sandfleet.devstack.node.status import condition_is_true
from sandfleet.devstack.node.workspace import Host, Workspace
from sandfleet.kube import Json, Kube
from sandfleet.kube.resource import PODS

pytestmark = pytest.mark.system

WAIT_SECONDS = 60
POLL_SECONDS = 0.05
SERVER = """
import http.server, json, os
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"env": dict(os.environ), "cwd": os.getcwd()}).encode())
http.server.HTTPServer((os.environ["POD_IP"], 18080), Handler).serve_forever()
"""
SERVING = {
    "command": ["python", "-c"],
    "args": [SERVER],
    "ports": [{"name": "web", "containerPort": 18080}],
    "readinessProbe": {"httpGet": {"port": "web"}},
}


@pytest.fixture(scope="module")
def local(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Stack]:
    local = Stack(tmp_path_factory.mktemp("process node"))
    local.up(StackOptions(node="process", services=[], owner_pid=os.getpid()))
    yield local
    local.down()


class Pods:
    def __init__(self, kube: Kube) -> None:
        self.kube = kube

    async def create(self, name: str, container: Json, **spec: object) -> None:
        containers = [{"name": "main", "image": "unused:1", **container}]
        metadata = {"name": name, "namespace": "default", "labels": {"team": "red"}}
        await self.kube.create(PODS, {"metadata": metadata, "spec": {"containers": containers, **spec}})

    async def until(self, name: str, holds: Callable[[Json], object]) -> Json:
        """A pod that is gone is an empty dictionary."""
        async with asyncio.timeout(WAIT_SECONDS):
            while not holds(pod := await self.kube.get(PODS, "default", name) or {}):
                await asyncio.sleep(POLL_SECONDS)
        return pod

    async def ready(self, name: str, restarts: int = 0) -> Json:
        return await self.until(
            name, lambda pod: condition_is_true(pod, "Ready") and main(pod)["restartCount"] == restarts
        )

    async def waiting(self, name: str, reason: str) -> Json:
        return await self.until(
            name, lambda pod: main(pod)["state"].get("waiting", {}).get("reason") == reason
        )

    async def delete(self, pod: Json) -> None:
        await self.kube.delete(PODS, "default", pod["metadata"]["name"], uid=pod["metadata"]["uid"])
        await self.until(pod["metadata"]["name"], lambda pod: not pod)


@pytest.fixture
async def pods(local: Stack) -> AsyncIterator[Pods]:
    async with await Kube.connect(str(local.kubeconfig)) as kube:
        yield Pods(kube)


def main(pod: Json) -> Json:
    return pod["status"].get("containerStatuses", [{"state": {}, "restartCount": 0}])[0]


async def fetch(pod: Json) -> Json:
    async with (
        aiohttp.ClientSession() as session,
        session.get(f"http://{pod['status']['podIP']}:18080") as reply,
    ):
        return json.loads(await reply.read())


def pod_log(local: Stack, name: str) -> str:
    return (local.directory / "logs/pods/hub" / f"default_{name}_main.log").read_text()


async def test_pods_share_a_port_each_with_its_own_address_home_and_environment(pods: Pods) -> None:
    metadata = {"name": "values", "namespace": "default"}
    await pods.kube.create(CONFIG_MAPS, {"metadata": metadata, "data": {"colour": "teal"}})
    await pods.kube.create(SECRETS, {"metadata": metadata, "data": {"key": base64.b64encode(b"s3").decode()}})
    env = [
        {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "TEAM", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['team']"}}},
        {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "values", "key": "key"}}},
        {"name": "COLOUR", "valueFrom": {"configMapKeyRef": {"name": "values", "key": "colour"}}},
        {"name": "ALL", "value": "$(IP) $(TEAM) $(KEY) $(COLOUR)"},
    ]
    await pods.create("one", {**SERVING, "env": env, "workingDir": "/absent-here/app"})
    await pods.create("two", {**SERVING, "readinessProbe": {"tcpSocket": {"port": "web"}}})
    one, two = await pods.ready("one"), await pods.ready("two")
    first, second = await fetch(one), await fetch(two)

    assert first["env"]["ALL"] == f"{one['status']['podIP']} red s3 teal"
    assert first["cwd"].endswith("/absent-here/app")
    assert second["cwd"] == second["env"]["HOME"] != first["env"]["HOME"]
    assert second["env"]["POD_IP"] == two["status"]["podIP"] != one["status"]["podIP"]
    assert not [name for name in second["env"] if name.startswith(("SANDFLEET", "NATS", "KUBE"))]


async def test_exit_codes_and_restart_policy_decide_the_phase(pods: Pods, local: Stack) -> None:
    prepare = [{"name": "prepare", "image": "unused:1", "command": ["sh", "-c", "echo prepared > note"]}]
    await pods.create("good", {"command": ["cat", "note"]}, restartPolicy="OnFailure", initContainers=prepare)
    await pods.create("bad", {"command": ["sh", "-c", "exit 3"]}, restartPolicy="Never")
    await pods.create("flaky", {"command": ["sh", "-c", "test -e ran && exec sleep 600; touch ran; exit 4"]})

    await pods.until("good", lambda pod: pod["status"]["phase"] == "Succeeded")
    assert pod_log(local, "good") == "prepared\n"
    bad = await pods.until("bad", lambda pod: pod["status"]["phase"] == "Failed")
    assert main(bad)["state"]["terminated"]["exitCode"] == 3
    assert main(await pods.ready("flaky", restarts=1))["lastState"]["terminated"]["exitCode"] == 4


async def test_a_container_that_cannot_start_says_why_and_is_tried_again(pods: Pods) -> None:
    await pods.create("typo", {"command": ["no-such-program"]})
    await pods.create("early", {"command": ["sleep", "600"], "envFrom": [{"configMapRef": {"name": "late"}}]})

    typo = await pods.waiting("typo", "RunContainerError")
    assert "no-such-program" in main(typo)["state"]["waiting"]["message"]
    await pods.delete(typo)
    await pods.waiting("early", "CreateContainerConfigError")
    await pods.kube.create(CONFIG_MAPS, {"metadata": {"name": "late", "namespace": "default"}})
    await pods.ready("early")


async def test_readiness_follows_an_exec_probe_both_ways(pods: Pods, local: Stack) -> None:
    probe = {"exec": {"command": ["test", "-e", "flag"]}, "periodSeconds": 1, "failureThreshold": 1}
    await pods.create("probed", {"command": ["sleep", "600"], "readinessProbe": probe})
    pod = await pods.until("probed", lambda pod: pod["status"]["phase"] == "Running")
    assert not condition_is_true(pod, "Ready")

    flag = local.directory / "clusters/hub/pods" / pod["metadata"]["uid"] / "home/flag"
    flag.touch()
    await pods.ready("probed")
    flag.unlink()
    await pods.until("probed", lambda pod: not condition_is_true(pod, "Ready"))


async def test_deletion_sends_sigterm_and_kills_after_the_grace_period(pods: Pods, local: Stack) -> None:
    probe = {"exec": {"command": ["test", "-e", "trapped"]}}
    for name, trap, grace in (("polite", "echo goodbye; exit", 600), ("deaf", "", 1)):
        command = ["sh", "-c", f"trap '{trap}' TERM; touch trapped; sleep 600 & wait"]
        await pods.create(
            name, {"command": command, "readinessProbe": probe}, terminationGracePeriodSeconds=grace
        )
    for name in ("polite", "deaf"):
        await pods.delete(await pods.ready(name))
    assert "goodbye" in pod_log(local, "polite")


@pytest.mark.parametrize(("name", "container"), [("idle", {}), ("serving", SERVING)], ids=["idle", "serving"])
async def test_a_new_image_restarts_the_container_in_place(pods: Pods, name: str, container: Json) -> None:
    await pods.create(name, container, restartPolicy="Never")
    before = await pods.ready(name)
    patch = {"spec": {"containers": [{"name": "main", "image": "unused:2"}]}}
    await pods.kube.patch(PODS, "default", name, patch, content_type="application/strategic-merge-patch+json")

    after = await pods.ready(name, restarts=1)
    assert main(after)["image"] == "unused:2"
    assert main(after)["imageID"] != main(before)["imageID"]
    assert after["status"]["podIP"] == before["status"]["podIP"]


async def test_a_killed_node_comes_back_with_its_pods_at_their_addresses(pods: Pods, local: Stack) -> None:
    await pods.create("phoenix", SERVING)
    before = await pods.ready("phoenix")
    os.kill(local.pid("hub-node"), signal.SIGKILL)
    local.start("hub-node")

    await pods.ready("phoenix", restarts=1)
    await fetch(before)


async def test_pods_keep_serving_while_the_cluster_is_stopped(pods: Pods, local: Stack) -> None:
    await pods.create("steady", SERVING)
    pod = await pods.ready("steady")
    local.stop("hub")
    await fetch(pod)
    local.start("hub")

    await pods.create("newcomer", {})
    await pods.ready("newcomer")
    await pods.ready("steady", restarts=0)


async def test_without_bubblewrap_a_command_runs_as_a_plain_process(tmp_path: Path) -> None:
    host = Host(tmp_path, tmp_path / "homes", tmp_path / "logs", bwrap=str(tmp_path / "no-bwrap"))
    workspace = Workspace(host, {"metadata": {"uid": "1", "namespace": "default", "name": "plain"}})
    log = workspace.log_path("main")

    greeter = await Child.start(
        workspace.prepare(["python", "-c", "import sys; print(sys.prefix)"], {}, ""), log
    )
    assert await greeter.wait() == 0
    assert log.read_text() == f"{sys.prefix}\n"
    sleeper = await Child.start(workspace.prepare(["sleep", "600"], {}, ""), log)
    sleeper.terminate(WAIT_SECONDS)
    assert await sleeper.wait() == 128 + signal.SIGTERM
