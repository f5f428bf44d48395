"""Makes the member one of the hub's, with the commands that an administrator would use."""

from tests.e2e import node, release
from tests.e2e.member.cluster import NAME
from tests.e2e.member.router import HUB_IP

SECONDS = 300
ALL_LINKS = 4
"""Each of the two connectors keeps two."""


def add():
    [port] = node.get("service/sandfleet-connectors", "-n", release.NAMESPACE)["spec"]["ports"]
    release.sandfleet(
        *("clusters", "add", f"--context={NAME}", "--sandboxes", "--open-to=test-*", f"--timeout={SECONDS}"),
        f"--connector={HUB_IP}:{port['nodePort']}",
        seconds=2 * SECONDS,
    )
    node.kubectl("annotate", "--overwrite", f"pediacluster/{NAME}", "sandfleet.io/pod-security=privileged")
    wait_for_links(ALL_LINKS)


def remove():
    if node.kubectl("get", "pediacluster", NAME, "--ignore-not-found"):
        release.sandfleet("clusters", "remove", NAME, f"--context={NAME}", "--yes", seconds=SECONDS)


def wait_for_links(count):
    """Until the member's status says so. It is ready with one link or more."""

    def says_so():
        status = node.get("pediacluster", NAME)["status"]
        conditions = {each["type"]: each["status"] for each in status["conditions"]}
        found = (status["connector"]["links"], conditions["ConnectorLinked"], conditions["Ready"])
        assert found == (count, str(count > 0), str(count > 0)), status
        return True

    node.wait_for(says_so, SECONDS)
