"""G14 through all that can happen to a sandbox, while a program in it never stops trying to get out."""

import time

import e2b as sdk

from sandfleet.egress.pod import CONTAINER
from tests.e2e import node, pools
from tests.e2e.internet.attempts import assert_reaches, command, new_mark, only, reaches, shell, tcp, udp
from tests.e2e.internet.hosts import API, API_6, ECHO_PORT, OTHER
from tests.e2e.internet.network import arrivals
from tests.e2e.shell import run

RULES = only(API, "files.example.com")
ALLOWED = [tcp(API), udp(API), "https files.example.com"]
DENIED = [tcp(OTHER), udp(OTHER), tcp(API_6), "https other.example.org", "resolve MARK.example.org"]
CTR = ("ctr", "--namespace=k8s.io", "tasks")
SECONDS = 300


class Beacons:
    """A stock pool in which each container, from its start on, sends to API and to OTHER."""

    def __init__(self, namespace):
        self._mark = new_mark()
        beacon = command("beacon.py", self._mark, ECHO_PORT, OTHER, API)
        hook = {"exec": {"command": ["sh", "-c", f"setsid {beacon} > /dev/null 2>&1 &"]}}
        pool = pools.stock_pool(namespace, "base")
        pool["spec"]["template"]["spec"]["containers"][0]["lifecycle"] = {"postStart": hook}
        node.apply(pool)
        pools.wait_until_full(namespace, "base")

    def arrived(self, pod, address, since):
        sent = arrivals(f"{self._mark} {pod} ")
        return [each for each in sent if each.address == address and float(each.text.split()[2]) > since]

    def assert_held(self, sandbox, since):
        """From `since` to now, nothing got to OTHER, while the beacon is seen to run."""
        pod, now = node.wait_for(lambda: pod_name(sandbox)), time.time()
        node.wait_for(lambda: len(self.arrived(pod, API, now)) > 5)
        assert_reaches(sandbox, ALLOWED, DENIED)
        assert self.arrived(pod, OTHER, since) == []


def pod_name(sandbox):
    try:
        return shell(sandbox, "cat /proc/sys/kernel/hostname")
    except sdk.SandboxException as error:  # Its container is starting again.
        raise AssertionError(error) from None


def status_of(namespace, pod, container):
    status = node.get("pod", pod, "-n", namespace)["status"]
    [found] = [
        c for c in status["initContainerStatuses"] + status["containerStatuses"] if c["name"] == container
    ]
    return found


def kill(namespace, pod, container):
    container_id = status_of(namespace, pod, container)["containerID"].removeprefix("containerd://")
    run(*CTR, "kill", "--signal=SIGKILL", container_id)
    node.wait_for(lambda: container_id not in run(*CTR, "list", "--quiet"))


def wait_for_restart(namespace, pod, container):
    node.wait_for(
        lambda: (status := status_of(namespace, pod, container))["restartCount"] and status["ready"]
    )


def test_g14_rules_hold_from_the_first_instant_and_across_pauses_restarts_snapshots_and_forks(e2b, namespace):
    beacons = Beacons(namespace)
    [warm] = [pod["metadata"]["name"] for pod in node.get("pods", "-n", namespace)]
    node.wait_for(lambda: {each.kind for each in beacons.arrived(warm, OTHER, 0)} == {"tcp", "udp"})

    sandbox = sdk.Sandbox.create(network=RULES, timeout=3600)
    beacons.assert_held(sandbox, time.time())
    assert pod_name(sandbox) == warm

    sandbox.update_network({})
    opened = time.time()
    node.wait_for(lambda: beacons.arrived(warm, OTHER, opened))
    assert_reaches(sandbox, DENIED[:-1])
    sandbox.pause(request_timeout=SECONDS)
    sandbox.update_network(RULES)
    closed = time.time()
    sandbox.connect(timeout=3600)
    beacons.assert_held(sandbox, closed)

    # While the kubelet stands still, nothing starts the sidecar again.
    with node.suspended("kubelet"):
        kill(namespace, warm, CONTAINER)
        assert_reaches(sandbox, denied=[*ALLOWED, *DENIED])
    wait_for_restart(namespace, warm, CONTAINER)
    node.wait_for(lambda: pod_name(sandbox) and reaches(sandbox, ALLOWED))
    beacons.assert_held(sandbox, closed)

    kill(namespace, warm, "main")
    wait_for_restart(namespace, warm, "main")
    beacons.assert_held(sandbox, closed)

    before = node.get("pod", warm, "-n", namespace)["metadata"]["uid"]
    sandbox.pause(mode="filesystem", request_timeout=SECONDS)
    sandbox.connect(timeout=3600)
    assert node.get("pod", pod_name(sandbox), "-n", namespace)["metadata"]["uid"] != before
    beacons.assert_held(sandbox, closed)

    [child] = sandbox.fork(request_timeout=SECONDS)
    beacons.assert_held(child, time.time())
    snapshot = sandbox.create_snapshot(request_timeout=SECONDS)
    restored = sdk.Sandbox.create(snapshot.snapshot_id, allow_internet_access=True)
    beacons.assert_held(restored, time.time())
    restored.update_network({})
    assert_reaches(restored, DENIED[:-1])
    beacons.assert_held(sandbox, closed)
