"""Sets up a Pod's namespaces and holds them, as a container runtime's pause process does.

It is run by path, as root of the new namespaces, with a socket to the node as its input. Its arguments are
ROOT BASE WORK MEMORY, then the directories to overlay and the addresses that are to be the Pod's own. It
answers with the directories that it has overlaid. Then it answers each byte, an address family, with a
socket of the Pod's network. It ends with its input. Every sandbox waits for it, so it imports little.
"""

# ruff: noqa: PTH101, PTH103, PTH112, PTH116, PTH123

import ctypes
import fcntl
import os
import socket
import struct
import sys

SIOCSIFADDR = 0x8916
SIOCSIFNETMASK = 0x891C
SIOCSIFFLAGS = 0x8914
IFF_UP = 1
LOOPBACK_INDEX = 1
MS_REMOUNT = 32
MS_BIND = 4096
# As a container runtime sets it, so that a server may take port 80.
UNPRIVILEGED_PORTS = "/proc/sys/net/ipv4/ip_unprivileged_port_start"


def overlay(directory: str, root: str, base: str, work: str) -> bool:
    """Mounts it over its own upper layer, which is the same path below `root`."""
    upper, work = root + directory, f"{work}/{directory.replace('/', '%')}"
    if os.path.realpath(upper) != upper:
        return False  # The sandbox has put a link there.
    os.makedirs(upper, exist_ok=True)
    os.makedirs(work)
    lower = [base + directory] if os.path.isdir(base + directory) else []
    if directory != "/etc":  # The base has a whole copy of it.
        lower.append(directory)
    # By descriptor, since a path may hold a comma or a colon.
    descriptors = [os.open(path, os.O_PATH) for path in (upper, work, *lower)]
    upper_name, work_name, *lower_names = (f"/proc/self/fd/{descriptor}" for descriptor in descriptors)
    # Without `volatile`, the end of each Pod would wait until the machine's whole disk is synced.
    options = f"upperdir={upper_name},workdir={work_name},lowerdir={':'.join(lower_names)},userxattr,volatile"
    failed = ctypes.CDLL(None).mount(b"overlay", os.fsencode(upper), b"overlay", 0, options.encode())
    for descriptor in descriptors:
        os.close(descriptor)
    for parent, names, _ in os.walk(work):  # The kernel gives them mode 000, at which `rm -r` would stop.
        for name in names:
            os.chmod(f"{parent}/{name}", 0o700)
    return not failed


def overlay_all(directories: list[str], root: str, base: str, work: str) -> list[str]:
    """The kernel refuses one that has a mount or the base inside it. Its subdirectories are tried instead."""
    done = []
    for directory in directories:
        if overlay(directory, root, base, work):
            done.append(directory)
        elif directory in ("/usr", "/var"):
            inner = [entry.path for entry in os.scandir(directory) if entry.is_dir(follow_symlinks=False)]
            done += overlay_all([path for path in inner if os.access(path, os.X_OK)], root, base, work)
    return done


def show_upper_layers(root: str, work: str) -> None:
    """At WORK/uppers, since each is about to be covered. The agent reads there what a sandbox has changed."""
    os.makedirs(view := f"{work}/uppers")
    if ctypes.CDLL(None).mount(os.fsencode(root), os.fsencode(view), None, MS_BIND, None):
        sys.exit(f"cannot mount {root} at {view}")


def keep_in_memory(directory: str) -> None:
    os.makedirs(directory, exist_ok=True)
    if ctypes.CDLL(None).mount(b"tmpfs", os.fsencode(directory), b"tmpfs", 0, b"mode=700,size=16m"):
        sys.exit(f"cannot mount a tmpfs at {directory}")


def protect_devices() -> None:
    """A sandbox of root's stack owns the machine's /dev/null, so `chmod` would change it for everyone.

    Bubblewrap's mounts of the devices inherit the flag, under which they can still be written to.
    """
    if os.stat("/dev/null").st_uid == 0:
        kept = os.statvfs("/dev").f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        ctypes.CDLL(None).mount(None, b"/dev", None, MS_REMOUNT | MS_BIND | os.ST_RDONLY | kept, None)


def set_up_loopback(addresses: list[str]) -> None:
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        for index, address in enumerate(address for address in addresses if ":" not in address):
            for request, value in ((SIOCSIFADDR, address), (SIOCSIFNETMASK, "255.255.255.255")):
                fields = (b"lo:%d" % index, socket.AF_INET, socket.inet_aton(value))
                fcntl.ioctl(control, request, struct.pack("16sH2x4s16x", *fields))
    for address in (address for address in addresses if ":" in address):
        with socket.socket(socket.AF_INET6) as control:
            packed = socket.inet_pton(socket.AF_INET6, address)
            fcntl.ioctl(control, SIOCSIFADDR, struct.pack("16sIi", packed, 128, LOOPBACK_INDEX))
    if os.access(UNPRIVILEGED_PORTS, os.W_OK):
        with open(UNPRIVILEGED_PORTS, "w") as setting:
            setting.write("0")


def main() -> None:
    root, base, work, memory, *rest = sys.argv[1:]
    if addresses := [word for word in rest if not word.startswith("/")]:
        set_up_loopback(addresses)
    if memory:
        keep_in_memory(memory)
    protect_devices()
    show_upper_layers(root, work)
    overlaid = overlay_all([word for word in rest if word.startswith("/")], root, base, work)
    node = socket.socket(fileno=0)
    node.send(os.fsencode("\0".join(["ready", *overlaid])))
    while family := node.recv(1):
        with socket.socket(family[0]) as made:
            socket.send_fds(node, [family], [made.fileno()])


if __name__ == "__main__":
    main()
