"""The local stack's life cycle, with real programs."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import nats
import pytest

from sandfleet.devstack import Stack, StackError, StackOptions
from sandfleet.devstack.node.status import condition_is_true
from sandfleet.devstack.processes import Process
from sandfleet.kube import Denied, Kube
from sandfleet.kube.resource import NODES, PODS

pytestmark = pytest.mark.system

WAIT_SECONDS = 60
POLL_SECONDS = 0.05
BARE = StackOptions(node="simulated", services=[], owner_pid=os.getpid())


@pytest.fixture(scope="module")
def shared(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Stack]:
    shared = Stack(tmp_path_factory.mktemp("devstack") / "it's a stack")
    shared.up(StackOptions(node="simulated", members=1, services=[], owner_pid=os.getpid()))
    yield shared
    shared.down()


@pytest.fixture
def fresh(tmp_path: Path) -> Iterator[Stack]:
    fresh = Stack(tmp_path / "fresh")
    yield fresh
    fresh.down()


def wait_for(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + WAIT_SECONDS
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(POLL_SECONDS)


def processes_in(stack: Stack) -> list[int]:
    """Found by working directory, which is not how the stack itself finds them."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        try:
            if link.readlink().is_relative_to(stack.directory):
                found.append(int(link.parent.name))
        except OSError:
            continue
    return found


def kubectl(stack: Stack, arguments: str) -> str:
    command = ["sh", "-c", f'. "$0" && kubectl {arguments}', stack.env_file]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=WAIT_SECONDS).stdout


def start_up_in_a_process(stack: Stack) -> subprocess.Popen[bytes]:
    """Returns while `up` is under way."""
    program = (
        "import os, sys; from sandfleet.devstack import Stack, StackOptions;"
        "Stack(sys.argv[1]).up(StackOptions(node='simulated', services=[], owner_pid=os.getppid()))"
    )
    process = subprocess.Popen([sys.executable, "-c", program, stack.directory])
    wait_for(lambda: "hub-apiserver" in stack.running())
    return process


def test_the_env_file_reaches_every_cluster_and_secrets_are_private(shared: Stack) -> None:
    assert kubectl(shared, "get nodes -o name") == "node/hub-node\n"
    assert kubectl(shared, "--context member-1 get nodes -o name") == "node/member-1-node\n"
    assert shared.env["KUBECONFIG"] == str(shared.kubeconfig)
    assert int((shared.directory / "pids/nats.pid").read_text()) == shared.pid("nats")
    secret = [
        shared.env_file,
        shared.kubeconfig,
        *shared.directory.glob("*.json"),
        *shared.directory.glob("config/*"),
    ]
    assert {path.stat().st_mode & 0o777 for path in secret} == {0o600}


def test_mistakes_get_a_clear_answer(shared: Stack) -> None:
    with pytest.raises(StackError, match="already running"):
        shared.up(BARE)
    with pytest.raises(StackError, match=r"no part named 'natz'.* nats"):
        shared.stop("natz")
    assert "nats" in shared.running()


async def test_nats_comes_back_at_its_address_with_an_empty_disk(shared: Stack) -> None:
    async def streams_before_adding_one() -> int:
        async with await nats.connect(shared.env["NATS_URL"]) as connection:
            before = len(await connection.jetstream().streams_info())
            await connection.jetstream().add_stream(name="kept")
            return before

    await streams_before_adding_one()
    shared.stop("nats")
    shared.start("nats")
    assert await streams_before_adding_one() > 0
    os.kill(shared.pid("nats"), signal.SIGSTOP)
    shared.stop("nats")
    shutil.rmtree(shared.directory / "nats")
    shared.start("nats")
    assert await streams_before_adding_one() == 0


async def test_a_service_gets_only_the_rights_that_it_declares(shared: Stack) -> None:
    assert "SANDFLEET_KUBECONFIG" not in shared.service_env("gateway")
    env = shared.service_env("pod-keeper")
    assert "SANDFLEET_SIGNING_KEYS" not in env
    async with await Kube.connect(env["SANDFLEET_KUBECONFIG"]) as kube:
        assert await kube.get(PODS, "default", "absent") is None
        with pytest.raises(Denied):
            await kube.patch(NODES, "", "hub-node", {})

    refusals: asyncio.Queue[Exception] = asyncio.Queue()
    async with await nats.connect(env["SANDFLEET_NATS_URL"], error_cb=refusals.put) as connection:
        await connection.publish("sandfleet.claims.submit.alice", b"{}")
        assert "permissions violation" in str(await asyncio.wait_for(refusals.get(), WAIT_SECONDS))


def test_a_replica_starts_and_says_what_it_waits_for_while_nats_is_stopped(shared: Stack) -> None:
    shared.stop("nats")
    try:
        waiting = shared.start("gateway-2")
    finally:
        shared.start("nats")
    assert "NATS" in " ".join(waiting)
    assert shared.gateway_url("gateway-2") != shared.gateway_url() == shared.env["SANDFLEET_GATEWAY_URL"]
    pid = shared.pid("gateway-2")
    shared.start("gateway-2", wait=False)
    assert shared.pid("gateway-2") == pid


async def test_the_simulated_node_readies_and_removes_pods(shared: Stack) -> None:
    async with await Kube.connect(str(shared.kubeconfig)) as kube, asyncio.timeout(WAIT_SECONDS):
        spec = {"containers": [{"name": "main", "image": "unused"}]}
        metadata = {"generateName": "many-", "namespace": "default"}
        await asyncio.gather(*(kube.create(PODS, {"metadata": metadata, "spec": spec}) for _ in range(50)))
        while True:
            pods = [pod async for pod in kube.items(PODS)]
            if all(condition_is_true(pod, "Ready") for pod in pods):
                break
            await asyncio.sleep(POLL_SECONDS)
        assert len({pod["status"]["podIP"] for pod in pods}) == 50

        await kube.call("DELETE", PODS.path("default"))
        while [pod async for pod in kube.items(PODS)]:
            await asyncio.sleep(POLL_SECONDS)


def test_down_after_a_crash_ends_pods_and_spares_the_stack_beside_it(shared: Stack, fresh: Stack) -> None:
    fresh.up(StackOptions(node="process", services=[], owner_pid=os.getpid()))
    assert fresh.nats_url != shared.nats_url
    kubectl(fresh, "run sleeper --image=unused --command -- sh -c 'setsid sleep 600 & touch started; wait'")
    wait_for(lambda: list(fresh.directory.glob("clusters/hub/pods/*/home/started")))
    for name in ("hub-node", "hub-apiserver"):
        os.kill(fresh.pid(name), signal.SIGKILL)
    os.kill(fresh.pid("hub-scheduler"), signal.SIGSTOP)
    neighbours = shared.running()

    assert fresh.down()
    assert processes_in(fresh) == []
    assert shared.running() == neighbours
    with pytest.raises(StackError, match="is down"):
        fresh.start("nats")


def test_a_failed_up_names_the_log_and_leaves_no_process(
    fresh: Stack, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    broken = tmp_path / "nats-server"
    broken.write_text('#!/bin/sh\ntest "$1" = --version && echo v2.11.0 && exit\necho disk on fire; exit 1\n')
    broken.chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    with pytest.raises(StackError, match=r"(?s)nats exited.*logs/nats\.log.*disk on fire"):
        fresh.up(BARE)
    assert processes_in(fresh) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_up_leaves_no_process(fresh: Stack, number: int) -> None:
    with start_up_in_a_process(fresh) as process:
        process.send_signal(number)
    assert process.returncode != 0
    assert processes_in(fresh) == []


def test_up_works_after_a_killed_up_and_the_stack_ends_with_its_owner(fresh: Stack) -> None:
    with start_up_in_a_process(fresh) as process:
        orphan = Process.find(fresh.pid("hub-etcd"))
        process.kill()

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as owner:
        fresh.up(StackOptions(node="simulated", services=[], owner_pid=owner.pid))
        assert orphan
        assert not orphan.alive
        owner.kill()
    wait_for(lambda: not processes_in(fresh))
