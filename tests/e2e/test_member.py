"""A member behind NAT, which has the hub's own Pod and Service ranges, through its connector."""

import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from sandfleet.client import SandfleetError
from tests.e2e import cgroups, images, node, pools, release
from tests.e2e.internet.attempts import assert_reaches, only, tcp
from tests.e2e.internet.hosts import API, OTHER
from tests.e2e.member import enrolment, router
from tests.e2e.member.cluster import NAME, align_addresses
from tests.e2e.member.enrolment import ALL_LINKS, wait_for_links
from tests.e2e.pools import AGENT_PROBE, claim, output

SERVE = "python3 -m http.server 8000 --bind 127.0.0.1"
# It prints a number for each line that it reads.
COUNT = "n=0; while read -r _; do echo $((n += 1)); done"


def spread(namespace, pool, in_member):
    """Has the member keep that many of a pool's sandboxes warm."""
    annotations = ("liqo.io/allow-reflection=true", f"sandfleet.io/replicas={NAME}={in_member}")
    node.kubectl("annotate", "sandboxset", pool, "-n", namespace, *annotations)


def wait_for_stock(client, namespace, in_hub, in_member):
    def is_full():
        rows = client.pools(namespace)
        assert {row.cluster: row.available for row in rows} == {"hub": in_hub, NAME: in_member}, rows
        assert not problem_of(rows), rows
        return True

    node.wait_for(is_full, 300)


def problem_of(rows):
    return next(row.problem for row in rows if row.cluster == NAME) or ""


def preview(sandbox):
    with urllib.request.urlopen(sandbox.url_for(8000, "/note"), timeout=30) as answer:
        return answer.read().decode().strip()


def serve_note(sandbox, text):
    sandbox.files.write("note", text)
    sandbox.start(SERVE)
    node.wait_for(lambda: sandbox.run("curl --silent localhost:8000/note").stdout)


@pytest.fixture
def sandbox(member, client, namespace):
    """It is in the member, and serves a note. Its pool has no firewall, and no stock in the hub."""
    release.sandfleet("offload", namespace)
    pools.apply_pool(
        namespace, images.SANDBOX, replicas=0, agent={}, container={"readinessProbe": AGENT_PROBE}
    )
    spread(namespace, "pool", 1)
    wait_for_stock(client, namespace, 0, 1)
    claimed = claim(client, namespace, previews="public")
    assert claimed.cluster == NAME
    serve_note(claimed, "kept")
    yield claimed
    claimed.release()


@contextmanager
def unbroken_command(sandbox):
    """It runs throughout, gets each line that is written to it once, and loses no output."""
    command, written = sandbox.start(COUNT, open_input=True), []

    def write_line():
        command.write("\n")
        written.append(f"{len(written) + 1}\n")

    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(command.wait)
        try:
            write_line()
            yield write_line
            write_line()
            command.close_input()
        except BaseException:
            threads.submit(sandbox.release)
            raise
        assert waiting.result().stdout == "".join(written)


@contextmanager
def one_pod_lost(cluster, component):
    """One of the two is killed, and nothing takes its place meanwhile."""
    chosen = ("-n", release.NAMESPACE, f"--selector=app.kubernetes.io/component={component}")
    lost, _ = cluster.get("pods", *chosen)
    quota = ("quota", "no-pods", "-n", release.NAMESPACE)
    cluster.kubectl("create", *quota, "--hard=pods=0")
    try:
        node.wait_for(lambda: cluster.get(*quota)["status"])
        cgroups.kill_pod(lost["metadata"]["uid"])
        cluster.kubectl("delete", "pod", lost["metadata"]["name"], "-n", release.NAMESPACE, "--now")
        yield
    finally:
        cluster.kubectl("delete", *quota)
        # Any change makes a ReplicaSet try again, where it would wait out a long delay.
        cluster.kubectl("annotate", "--overwrite", "replicasets", *chosen, f"lost={lost['metadata']['name']}")
    node.wait_for(lambda: len(cluster.get("pods", *chosen)) == 2)
    cluster.kubectl("wait", "--for=condition=Ready", "--timeout=100s", "pods", *chosen)


def test_a_claim_spills_over_to_a_sandbox_that_has_the_address_of_one_in_the_hub(member, client, namespace):
    pool = pools.stock_pool(namespace, "base")
    node.kubectl("create", "quota", "one-pod", "--hard=pods=1", "-n", namespace)
    release.sandfleet("offload", namespace)
    address = align_addresses()
    node.apply(pool)
    spread(namespace, "base", 1)
    wait_for_stock(client, namespace, 1, 1)

    near = claim(client, namespace, "base", previews="public")
    far = claim(client, namespace, "base", previews="public", network=only(API, "files.example.com"))

    assert (near.cluster, far.cluster) == ("hub", NAME)
    pod = member.get("pod", far.name, "-n", member.mirror_of(namespace))
    assert pod["status"]["podIP"] == pools.pod_of(near)["status"]["podIP"] == address
    for each in (near, far):
        serve_note(each, each.cluster)
    for each in (near, far) * 3:
        assert (output(each, "sudo hostname"), preview(each)) == (each.name, each.cluster)

    assert_reaches(far, [tcp(API), "https files.example.com"], [tcp(OTHER), "https other.example.org"])
    far.update_network(only(OTHER))
    assert_reaches(far, [tcp(OTHER)], [tcp(API)])
    assert_reaches(near, [tcp(API), tcp(OTHER)])

    digest = output(far, "head -c 20M /dev/urandom > data && sha256sum data")
    snapshot = far.take_snapshot()
    node.kubectl("delete", "quota", "one-pod", "-n", namespace)
    for cluster in (NAME, "hub"):
        with claim(client, namespace, "base", snapshot=snapshot.id, clusters=[cluster]) as copy:
            assert (copy.cluster, output(copy, "cat note; sha256sum data")) == (cluster, NAME + digest)
    for each in (near, far):
        each.release()


def test_a_cut_link_shows_claims_move_on_and_the_sandbox_outlives_it(sandbox, client, namespace):
    wait_for_stock(client, namespace, 0, 1)

    with unbroken_command(sandbox):
        with router.cut():
            # Before anything has noticed, and while the member has the only warm sandbox.
            with claim(client, namespace, create_on_no_stock=True) as other:
                assert (other.cluster, output(other, "echo here")) == ("hub", "here")
            wait_for_links(0)
            node.wait_for(lambda: "NoLink" in problem_of(client.pools(namespace)))
            assert "no link" in release.sandfleet("clusters", "list")
            with pytest.raises(urllib.error.HTTPError, match="502"):
                preview(sandbox)
        wait_for_links(ALL_LINKS)

    assert preview(sandbox) == "kept"
    wait_for_stock(client, namespace, 0, 1)
    with claim(client, namespace) as later:
        assert (later.cluster, output(later, "echo back")) == (NAME, "back")


def test_the_loss_of_one_connector_or_of_one_server_stops_nothing(sandbox, member, client, namespace):
    with unbroken_command(sandbox) as write_line:
        # The links of a lost server are dialled again, and reach the other.
        for cluster, component, links in (
            (member, "connector", ALL_LINKS // 2),
            (node, "connector-server", ALL_LINKS),
        ):
            with one_pod_lost(cluster, component):
                write_line()
                assert [preview(sandbox) for _ in range(10)] == ["kept"] * 10
                wait_for_links(links)
                with claim(client, namespace, clusters=[NAME]) as other:
                    assert output(other, "echo served") == "served"
            wait_for_links(ALL_LINKS)


def test_a_credential_is_rotated_unnoticed_and_a_revoked_one_opens_nothing(sandbox, client, namespace):
    def in_use():
        return node.get("pediacluster", NAME)["status"]["connector"]["certificates"]

    [first] = in_use()
    with unbroken_command(sandbox):  # It keeps an old link open, for which the rotation would wait.
        release.sandfleet("clusters", "rotate-connector", NAME, f"--context={NAME}", "--timeout=0")
        node.wait_for(lambda: set(in_use()) - {first}, 300)
    node.wait_for(lambda: first not in in_use(), 300)
    assert preview(sandbox) == "kept"

    release.sandfleet("clusters", "revoke-connector", NAME)
    try:
        wait_for_links(0)
        with pytest.raises(urllib.error.HTTPError, match="502"):
            preview(sandbox)
        with pytest.raises(SandfleetError):
            client.claim("pool", namespace=namespace, clusters=[NAME], timeout_seconds=15)
        assert not in_use(), "the connectors, which keep trying, were let in again"
    finally:
        enrolment.add()
    assert preview(sandbox) == "kept"


def test_an_unedited_deployment_runs_in_the_member_and_its_logs_are_read_through_the_hub(member, offloaded):
    greet = "echo Hello from $HOSTNAME; trap exit TERM; sleep 9999 & wait"
    node.kubectl(
        "create", "deployment", "web", "-n", offloaded, f"--image={images.BUSYBOX}", "--", "sh", "-c", greet
    )

    node.kubectl("rollout", "status", "deployment/web", "-n", offloaded, seconds=300)

    [pod], [copy] = node.get("pods", "-n", offloaded), member.get("pods", "-n", member.mirror_of(offloaded))
    assert (pod["spec"]["nodeName"], copy["status"]["phase"]) == (member.virtual_node, "Running")
    assert (
        node.kubectl("logs", "deployment/web", "-n", offloaded) == f"Hello from {pod['metadata']['name']}\n"
    )
    node.kubectl("delete", "deployment/web", "-n", offloaded)
    node.wait_for(lambda: member.get("pods", "-n", member.mirror_of(offloaded)) == [])
