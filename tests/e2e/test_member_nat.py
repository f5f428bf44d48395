"""What the tests of the member rest on: its network is as closed as they take it to be."""

import shlex

from tests.e2e import images, node, pools
from tests.e2e.internet import hosts
from tests.e2e.internet.attempts import new_mark
from tests.e2e.internet.network import arrivals
from tests.e2e.isolate import API_IP, NODE_IP
from tests.e2e.member import router
from tests.e2e.member.cluster import FORWARD_PORT

# Prints those of the addresses in its arguments at which a server has the certificate in its input.
FIND_SERVER = """
import socket, ssl, sys
context = ssl.create_default_context(cadata=sys.stdin.read())
for address in sys.argv[1:]:
    try:
        with socket.create_connection(address.split(":"), 2) as connection:
            context.wrap_socket(connection, server_hostname="kubernetes.default.svc").close()
        print(address)
    except OSError:
        pass
"""


def start_server(cluster, namespace, text):
    """A Pod that nothing confines, and that serves `text` on port 8000. Returns its address."""
    serve = f"cd /tmp && echo {shlex.quote(text)} > index.html && exec python3 -m http.server 8000"
    main = {"name": "main", "image": images.SANDBOX, "command": ["sh", "-c", serve]}
    main |= {
        "securityContext": pools.RESTRICTED,
        "readinessProbe": {"tcpSocket": {"port": 8000}, "periodSeconds": 1},
    }
    spec = {"containers": [main], "terminationGracePeriodSeconds": 0}
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"namespace": namespace, "name": "server"},
        "spec": spec,
    }
    node.wait_for(lambda: cluster.get("serviceaccount/default", "-n", namespace))
    cluster.apply(pod)
    cluster.kubectl("wait", "--for=condition=Ready", "--timeout=100s", "pod/server", "-n", namespace)
    return cluster.get("pod/server", "-n", namespace)["status"]["podIP"]


def test_the_member_dials_out_and_no_pod_of_the_hub_reaches_its_pods_or_its_api_server(
    member_cluster, namespace
):
    member = member_cluster
    member.kubectl("create", "namespace", namespace)
    address = start_server(member, namespace, "member")
    start_server(node, namespace, "hub")
    certificate = member.certificate()
    inside = [f"{API_IP}:{node.API_PORT}", "10.96.0.1:443"]
    outside = [f"{host}:{node.API_PORT}" for host in (router.PUBLIC_IP, router.PRIVATE_IP)]
    outside += [f"{host}:{FORWARD_PORT}" for host in (NODE_IP, router.HUB_IP)]

    def run_in(cluster, *command, **options):
        return cluster.kubectl("exec", "-i", "server", "-n", namespace, "--", *command, **options).split()

    def fetch(cluster, host):
        return run_in(cluster, "curl", "--silent", "--max-time", "2", host, check=False)

    find_api_server = ("python3", "-c", FIND_SERVER, *inside, *outside)
    assert run_in(member, *find_api_server, input=certificate) == inside
    assert run_in(node, *find_api_server, input=certificate) == []
    assert fetch(member, f"{address}:8000") == ["member"]
    for host in (address, router.PUBLIC_IP, router.PRIVATE_IP):
        assert fetch(node, f"{host}:8000") != ["member"]

    mark = new_mark()
    assert fetch(member, f"api.example.com/{mark}") == [hosts.API]
    assert [each.source for each in arrivals(mark)] == [router.PUBLIC_IP]
    with router.cut():
        assert fetch(member, hosts.API) == []
    member.kubectl("delete", "namespace", namespace, "--wait=false")
