"""Fills the cache, while there is still a network. It installs nothing on the host."""

import asyncio
import hashlib
import platform
import re
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

from packaging.markers import Marker

from sandfleet.devstack import programs
from sandfleet.devstack.errors import StackError
from sandfleet.devstack.fetch import from_conda_forge, set_up_private_apt
from tests.e2e.places import (
    BIN,
    DEBIAN_ROOT,
    FRAMEWORKS,
    LOGS,
    NODE_JS,
    OFFLINE,
    REPOSITORY,
    RUNTIME,
    STATE,
    TOOLS,
)
from tests.e2e.shell import run, step

DOWNLOAD_SECONDS = 1800
SERVERS = [
    *(programs.KUBERNETES, programs.KUBELET, programs.KUBECTL),
    *(programs.ETCD, programs.COREDNS, programs.NATS, programs.HELM, programs.COMPOSE),
    programs.NODEJS,
]
# For the integration tests that run inside, on a local stack.
STACK_PROGRAMS = [programs.BUBBLEWRAP]
NODE_PACKAGES = [
    *("containerd", "runc", "containernetworking-plugins", "nftables", "iptables", "conntrack"),
    *("iproute2", "catatonit", "busybox-static", "buildah", "debootstrap", "docker.io", "patchelf"),
    "docker-registry",
]
RUNTIME_SUITE, RUNTIME_PACKAGES = "forky", ["containerd", "runc"]
NODE_JS_PACKAGE = programs.Package("nodejs", ("node", "npm", "npx"), (24,), "24")
IMAGE_PACKAGES = [
    *("python3", "python3-venv", "patchelf", "postgresql"),
    *("s3fs", "fuse"),  # Mastra's default template installs them.
    *(REPOSITORY / "deploy/sandbox/packages.txt").read_text().split(),
]
REQUIREMENTS = [
    *("requirements.txt", "requirements-build.txt"),
    *("deploy/requirements-agent.txt", "deploy/requirements-agent-extras.txt"),
    *("deploy/requirements-firewall.txt", "deploy/requirements-interpreter.txt"),
]
HARNESS = FRAMEWORKS / "verifiers/in-sandbox.txt"
APT = STATE / "apt"
TRIPLET = f"{platform.machine()}-linux-gnu"


def download_everything():
    BIN.mkdir()
    for name, path in programs.find_programs(SERVERS, LOGS / "fetch.log", print).items():
        (BIN / name).symlink_to(path)
    programs.find_programs(STACK_PROGRAMS, LOGS / "fetch.log", print)
    for folder, made_from, fill in (
        (TOOLS, NODE_PACKAGES, _unpack_tools),
        (RUNTIME, [RUNTIME_SUITE, *RUNTIME_PACKAGES], _unpack_runtime),
        (NODE_JS, [NODE_JS_PACKAGE.series], _download_node_js),
        (DEBIAN_ROOT, [], _bootstrap_debian),
        (OFFLINE / "debs", IMAGE_PACKAGES, _download_image_packages),
        (OFFLINE / "forky", [RUNTIME_SUITE, "criu"], _download_criu),
        (OFFLINE / "wheels", [(REPOSITORY / name).read_text() for name in REQUIREMENTS], _download_wheels),
        (OFFLINE / "harness", [HARNESS.read_text()], _download_harness),
    ):
        stamp = folder.with_suffix(".stamp")
        wanted = hashlib.sha256(repr([_suite(), *made_from]).encode()).hexdigest()
        if not (folder.exists() and stamp.exists() and stamp.read_text() == wanted):
            stamp.unlink(missing_ok=True)
            if fill is not _download_wheels:  # pip checks those that it finds, and keeps them.
                shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True, exist_ok=True)
            with step(f"Downloading {folder}, once"):
                fill(folder)
            stamp.write_text(wanted)


def tools_environment():
    """For the unpacked programs."""
    folders = [BIN, RUNTIME / "bin", *(TOOLS / name for name in ("usr/sbin", "usr/bin", "sbin", "bin"))]
    return {
        "PATH": ":".join(map(str, [*folders, "/usr/sbin:/usr/bin:/sbin:/bin"])),
        "LD_LIBRARY_PATH": f"{TOOLS}/usr/lib/{TRIPLET}:{TOOLS}/lib/{TRIPLET}",
    }


def _suite():
    release = platform.freedesktop_os_release()
    if release["ID"] != "debian":
        raise StackError(f"the node's programs are Debian's packages, and this is {release['PRETTY_NAME']}")
    return release["VERSION_CODENAME"]


def _apt(*arguments, program="apt-get"):
    """With lists of its own."""
    if not APT.exists():
        set_up_private_apt(APT)
    return run(program, "-c", APT / "apt.conf", *arguments, seconds=DOWNLOAD_SECONDS)


@contextmanager
def _packages(names, *options):
    """Their files, and those of what they need and the system lacks."""
    install = ("install", "--download-only", "--reinstall", "--no-install-recommends", "--yes")
    _apt(*options, *install, *names)
    yield sorted(APT.glob("archives/*.deb"))
    shutil.rmtree(APT / "archives")


def _unpack_tools(folder):
    with _packages(NODE_PACKAGES) as files:
        for file in files:
            run("dpkg-deb", "--extract", file, folder)
    for name in ("iptables", "iptables-save", "iptables-restore"):
        (folder / "usr/sbin" / name).symlink_to("xtables-nft-multi")


def _newer_packages(names):
    """Their files, and those of all that they need."""
    apt = STATE / f"apt-{names[0]}"
    set_up_private_apt(apt, f"deb {_mirror()} {RUNTIME_SUITE} main\n")
    options = ("-c", apt / "apt.conf", "-o", "Dir::State::status=/dev/null")
    install = ("install", "--download-only", "--no-install-recommends", "--yes")
    run("apt-get", *options, *install, *names, seconds=DOWNLOAD_SECONDS)
    return sorted(apt.glob("archives/*.deb"))


def _unpack_runtime(folder):
    """With the libraries of its own release, since runc needs a newer libc than the host has."""
    unpacked = STATE / "runtime"
    for file in _newer_packages(RUNTIME_PACKAGES):
        run("dpkg-deb", "--extract", file, unpacked)
    libraries = folder / "lib"
    (unpacked / "usr/lib" / TRIPLET).rename(libraries)
    (folder / "bin").mkdir()
    for name in ("containerd", "containerd-shim-runc-v2", "ctr", "runc"):
        next(unpacked.glob(f"usr/*bin/{name}")).rename(folder / "bin" / name)
    loader = next(libraries.glob("ld-linux*"))
    patch = ("--set-interpreter", loader, "--force-rpath", "--set-rpath", libraries)
    run(TOOLS / "usr/bin/patchelf", *patch, folder / "bin/runc")


def _download_node_js(folder):
    """For the place that it has in the sandbox image."""
    asyncio.run(from_conda_forge(NODE_JS_PACKAGE, folder, STATE / "conda", Path("/opt/node")))


def _mirror():
    mirrors = _apt("indextargets", "--format", "$(REPO_URI)", "Origin: Debian", f"Codename: {_suite()}")
    if not mirrors:
        raise StackError(f"apt has no source for Debian {_suite()} that it can reach")
    return mirrors.split()[0]


def _bootstrap_debian(folder):
    # In namespaces, because it mounts /proc and runs the packages' scripts.
    run(
        *("unshare", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc"),
        *("env", f"DEBOOTSTRAP_DIR={TOOLS}/usr/share/debootstrap", TOOLS / "usr/sbin/debootstrap"),
        *("--variant=minbase", _suite(), folder, _mirror()),
        seconds=DOWNLOAD_SECONDS,
    )
    for leftover in ("var/cache/apt", "var/lib/apt/lists", "usr/share/doc", "usr/share/locale"):
        shutil.rmtree(folder / leftover)
        (folder / leftover).mkdir()


def _download_image_packages(folder):
    with _packages(IMAGE_PACKAGES, "-o", f"Dir::State::status={DEBIAN_ROOT}/var/lib/dpkg/status") as files:
        _make_repository(folder, files)


def _download_criu(folder):
    _make_repository(folder, _newer_packages(["criu"]))


def _make_repository(folder, files):
    entries = []
    for file in files:
        name, content = file.name.replace("%", "_"), file.read_bytes()
        (folder / name).write_bytes(content)
        where = f"Filename: ./{name}\nSize: {len(content)}\nSHA256: {hashlib.sha256(content).hexdigest()}"
        entries.append(f"{run('dpkg-deb', '--field', file)}{where}\n")
    (folder / "Packages").write_text("\n".join(entries))


def _download_wheels(folder):
    # nkeys comes only as source, which pip builds with setuptools.
    _pip_download(folder, *((REPOSITORY / name).read_text() for name in REQUIREMENTS), "setuptools")


def _download_harness(folder):
    _pip_download(folder, HARNESS.read_text())


def _pip_download(folder, *lists):
    """For the images' Python."""
    shown = _apt("show", "python3", program="apt-cache")
    version = re.search(r"^Version: (3\.\d+\.\d+)", shown, re.MULTILINE)[1]
    wanted = STATE / "requirements.txt"
    for text in lists:
        wanted.write_text("\n".join(_applicable(text, version)))
        run(
            *(sys.executable, "-m", "pip", "download", "--no-cache-dir", "--no-deps", "--prefer-binary"),
            *("--python-version", version, "--dest", folder, "--requirement", wanted),
            seconds=DOWNLOAD_SECONDS,
        )


def _applicable(requirements, version):
    """pip would judge their markers by the Python that runs it."""
    python = {"python_full_version": version, "python_version": version.rpartition(".")[0]}
    for line in requirements.replace("\\\n", "").splitlines():
        marker = re.search(r";(.*?)(?= --hash)", line)
        if not marker:
            yield line
        elif Marker(marker[1].strip()).evaluate(python):
            yield line.replace(marker[0], "")
