"""Starts and stops the member, and acts in it as its administrator."""

import ipaddress
import socket
from pathlib import Path

import yaml

from sandfleet.devstack.credentials import Context, write_kubeconfig
from tests.e2e import cgroups, images, node
from tests.e2e.isolate import POD_RANGE
from tests.e2e.member import router
from tests.e2e.namespaces import isolating
from tests.e2e.places import (
    KUBECONFIG,
    MEMBER_IMAGES,
    MEMBER_LOGS,
    MEMBER_READY,
    MEMBER_STATE,
    MEMBER_VARIABLE,
    STATE,
)

NAME = "edge"
"""Of its context, and of its PediaCluster."""
FORWARD_PORT = 16443
IMAGES = (node.PAUSE_IMAGE, images.BUSYBOX, images.SERVICES, images.SANDBOX)
START_SECONDS = 900


class Member:
    name = NAME
    virtual_node = f"virtual-{NAME}"

    def kubectl(self, *arguments, **options):
        return node.kubectl(f"--context={NAME}", *arguments, **options)

    def get(self, *arguments):
        return node.get(f"--context={NAME}", *arguments)

    def apply(self, *objects):
        node.apply(*objects, context=NAME)

    def certificate(self):
        """Its API server's."""
        return Path(_context_in(MEMBER_STATE).certificate).read_text()

    def mirror_of(self, namespace):
        return node.get("namespaceoffloading/offloading", "-n", namespace)["status"]["remoteNamespaceName"]


def start(builder):
    MEMBER_IMAGES.mkdir(parents=True)
    MEMBER_LOGS.mkdir()
    for number, name in enumerate(IMAGES):
        builder.export(name).rename(MEMBER_IMAGES / f"{number}.tar")
    router.start()
    folders = _cgroups()
    for folder in folders:
        cgroups.create(folder)
    with socket.create_server(("127.0.0.1", FORWARD_PORT)) as listener:
        node.start(
            *router.IN_MEMBER,
            *isolating("tests.e2e.member.inside", listener.fileno(), new_network=False),
            label=NAME,
            variables={MEMBER_VARIABLE: "1"},
            pass_fds=[listener.fileno()],
            preexec_fn=lambda: cgroups.join(folders),
        )
    node.wait_for(MEMBER_READY.exists, START_SECONDS)
    forwarded = _context_in(MEMBER_STATE)._replace(server=f"https://127.0.0.1:{FORWARD_PORT}")
    write_kubeconfig(KUBECONFIG, {node.CONTEXT: _context_in(STATE), NAME: forwarded})


def is_running():
    return MEMBER_READY.exists()


def align_addresses():
    """The next Pod of the hub and that of the member get the same address, which is returned."""
    stores = [state / "var/lib/cni/networks/pods" for state in (STATE, MEMBER_STATE)]
    candidates = reversed(list(ipaddress.ip_network(POD_RANGE).hosts()))
    address = next(each for each in candidates if not any((store / str(each)).exists() for store in stores))
    for store in stores:
        (store / "last_reserved_ip.0").write_text(str(address - 1))
    return str(address)


def stop():
    """With its PID 1 goes every process of the member."""
    MEMBER_READY.unlink()
    node.stop(NAME)
    for folder in _cgroups():
        cgroups.remove(folder)
    router.stop()


def _cgroups():
    return [each.current / "member" for each in cgroups.hierarchies()]


def _context_in(state):
    config = yaml.safe_load((state / KUBECONFIG.name).read_text())
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    return Context(cluster["server"], cluster["certificate-authority"], user["token"])
