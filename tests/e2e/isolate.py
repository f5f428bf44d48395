"""The first program in the namespaces. It shields the host from a node that is root, then runs a command."""

import os
import socket
import sys
from pathlib import Path

from tests.e2e import cgroups
from tests.e2e.places import IN_MEMBER, STATE
from tests.e2e.shell import run

NODE_NAME = "e2e-member" if IN_MEMBER else "e2e"
NODE_IP = "10.244.0.1"
API_IP = "10.243.0.1"
"""The API server has an address of its own, so that sandboxes can be let to the node's servers alone."""
POD_RANGE = "10.244.0.0/24"
POD_RANGE_6 = "fd00:244::/64"
"""Each Pod has an address in it too. Services have none."""
SERVICE_RANGE = "10.96.0.0/16"
BRIDGE = "cni0"
# These are host-wide, and a kubelet sets them unless it finds them so.
KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def mount(*arguments):
    run("mount", "-n", *arguments)  # Without -n, /run/mount appears on the host.


def folder(name):
    (STATE / name).mkdir(parents=True)
    return STATE / name


def cover_folders():
    if IN_MEMBER:  # Its copies of the hub's mounts would keep those of the hub's Pods in use.
        run("umount", "-n", "--lazy", "/run", "/var/lib", "/var/log", "/var/tmp", "/etc")
    mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run")
    for path in ("var/lib", "var/log", "var/tmp"):
        mount("--bind", folder(path), f"/{path}")
    layers = f"lowerdir=/etc,upperdir={folder('etc/upper')},workdir={folder('etc/work')}"
    mount("-t", "overlay", "-o", layers, "overlay", "/etc")
    mount("--bind", "/dev/null", "/dev/kmsg")
    os.environ["TMPDIR"] = "/var/tmp"
    os.environ["HOME"] = str(folder("home"))


def mount_sys():
    """Mounted anew, each hierarchy has our cgroup as its root."""
    found = cgroups.hierarchies()
    links = {path: path.readlink() for path in cgroups.ROOT.iterdir() if path.is_symlink()}
    mount("-t", "sysfs", "-o", "ro", "sysfs", "/sys")
    mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", cgroups.ROOT)
    for each in found:
        each.mount_point.mkdir()
        options = f"none,{each.options}" if each.options.startswith("name=") else each.options
        mount("-t", each.kind, "-o", options or "rw", each.kind, each.mount_point)
    for path, target in links.items():
        path.symlink_to(target)


def shield_sysctls():
    # A user namespace may mount proc only while some mount of it has nothing mounted over it.
    mount("-t", "proc", "proc", "--mkdir", "/run/proc")
    for name in ("vm", "kernel", "fs"):
        mount("--bind", "-o", "ro", f"/proc/sys/{name}", f"/proc/sys/{name}")
    copies = folder("sysctls")
    for name, value in KUBELET_SYSCTLS.items():
        copy = copies / name.replace("/", ".")
        copy.write_text(f"{value}\n")
        mount("--bind", copy, f"/proc/sys/{name}")


def make_network():
    """It adds no default route."""
    run("ip", "link", "set", "lo", "up")
    # With an address of its own, or it takes a pod's and changes it as pods go.
    run("ip", "link", "add", BRIDGE, "address", "02:00:0a:f4:00:01", "type", "bridge")
    run("ip", "address", "add", f"{NODE_IP}/24", "dev", BRIDGE)
    run("ip", "address", "add", f"{API_IP}/32", "dev", "lo")
    run("ip", "link", "set", BRIDGE, "up")
    run("ip", "route", "add", SERVICE_RANGE, "dev", BRIDGE)
    # Each is the namespace's own.
    for name in ("ipv4/ip_forward", "bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables"):
        Path("/proc/sys/net", name).write_text("1")
    socket.sethostname(NODE_NAME)
    for name, text in {
        "resolv.conf": f"nameserver {NODE_IP}\nsearch cluster.local\noptions ndots:3\n",
        "hosts": f"127.0.0.1 localhost\n{NODE_IP} {NODE_NAME}\n",
    }.items():
        Path("/etc", name).unlink(missing_ok=True)  # It may be a link that leads out of the overlay.
        Path("/etc", name).write_text(text)


def main():
    if os.getppid() != 1 or Path("/proc/1/comm").read_text().strip() != "catatonit":
        sys.exit("This would change the host's mounts and network. Run `make e2e`.")
    cover_folders()
    mount_sys()
    shield_sysctls()
    mount("--make-rshared", "/")  # The namespace began as private, so nothing reaches the host.
    make_network()
    os.environ["SANDFLEET_E2E_ISOLATED"] = "1"
    os.execvp(sys.argv[1], sys.argv[1:])


if __name__ == "__main__":
    main()
