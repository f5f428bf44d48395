"""Makes the member one of the hub's, with the commands that an administrator would use."""

from tests.e2e import images, node, release
from tests.e2e.member.cluster import NAME
from tests.e2e.member.router import HUB_IP

SECONDS = 300


def add():
    [port] = node.get("service/sandfleet-connectors", "-n", release.NAMESPACE)["spec"]["ports"]
    release.sandfleet(
        *("clusters", "add", f"--context={NAME}", "--sandboxes", "--open-to=test-*", f"--timeout={SECONDS}"),
        *(f"--connector={HUB_IP}:{port['nodePort']}", f"--connector-image={images.SERVICES}"),
        seconds=2 * SECONDS,
    )
    node.kubectl("annotate", "--overwrite", f"pediacluster/{NAME}", "sandfleet.io/pod-security=privileged")


def remove():
    if node.kubectl("get", "pediacluster", NAME, "--ignore-not-found"):
        release.sandfleet("clusters", "remove", NAME, f"--context={NAME}", "--yes", seconds=SECONDS)


def offload(namespace, strategy):
    node.apply(
        {
            "apiVersion": "offloading.liqo.io/v1beta1",
            "kind": "NamespaceOffloading",
            "metadata": {"namespace": namespace, "name": "offloading"},
            "spec": {"podOffloadingStrategy": strategy},
        }
    )
    release.sandfleet("offload", namespace)
