"""The chart, installed with helm, and the ways in that its users have."""

import base64
import shlex
import sys
from pathlib import Path

import yaml

from tests.e2e import images, node
from tests.e2e.internet import hosts
from tests.e2e.isolate import NODE_IP
from tests.e2e.places import REPOSITORY
from tests.e2e.shell import run

NAMESPACE = "sandfleet-system"
HELM_SECONDS = 600
FLEET_SERVICES = ("cluster-synchro", "search", "reflector", "sharder")
VALUES = {
    "image": {"registry": "localhost", "tag": "1", "pullPolicy": "Never"},
    "nats": {"image": images.NATS},
    "postgresql": {"image": images.POSTGRES},
    # All of it must fit on two cores.
    "defaults": {"resources": {"requests": {"cpu": "10m"}}},
    "services": {name: {"enabled": True} for name in FLEET_SERVICES},
}
VALUES["services"]["cluster-synchro"]["settings"] = {"hub-resources": "configmaps"}
# No load balancer would ever give its Service an address.
VALUES["services"]["connector-server"] = {"enabled": True, "serviceType": "NodePort"}
# The node serves packages, and a cluster whose API server has an IPv4 address opens no IPv6 by itself.
VALUES["services"]["pod-keeper"] = {"settings": {"allowed-ranges": [NODE_IP, hosts.RANGE_6]}}


def address(service, port):
    return f"sandfleet-{service}.{NAMESPACE}.svc.cluster.local:{port}"


def helm(*arguments, **options):
    waiting = ("--wait", f"--timeout={HELM_SECONDS}s")
    return run("helm", *arguments, f"--namespace={NAMESPACE}", *waiting, seconds=3 * HELM_SECONDS, **options)


def deploy(verb, *arguments):
    chart = REPOSITORY / "deploy/chart"
    trust = f"--set-file=services.pod-keeper.settings.firewall-authorities={hosts.AUTHORITY}"
    return helm(verb, "sandfleet", chart, "--values=-", trust, *arguments, input=yaml.safe_dump(VALUES))


def sandfleet(*arguments, **options):
    return run(Path(sys.executable).with_name("sandfleet"), *arguments, **options)


def secret(name):
    data = node.get("secret", name, "-n", NAMESPACE)["data"]
    return {key: base64.b64decode(value).decode() for key, value in data.items()}


def nats_url(user="admin"):
    return f"tls://{user}:{secret('sandfleet-nats-users')[user]}@{address('nats', 4222)}"


def admin_variables():
    """As the first claim's instructions get them."""
    printed = shlex.split(sandfleet("nats-env", f"--address={address('nats', 4222)}"))
    return dict(word.split("=", 1) for word in printed if word != "export")


def service_pods():
    return node.get("pods", "-n", NAMESPACE, "-l", "sandfleet.io/workload")
