"""Finds the servers that a stack runs: on PATH, in the cache, or by having them fetched."""

import os
import platform
import re
import shutil
import signal
import stat
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandfleet.devstack.errors import StackError
from sandfleet.devstack.processes import as_user, inherited_env
from sandfleet.devstack.state import locked

Progress = Callable[[str], None]
Version = tuple[int, ...]

VERSION_SECONDS = 10
FETCH_SECONDS = 1800
NOBODY = 65534
PUBLIC_CACHE = Path("/var/cache/sandfleet")


@dataclass(frozen=True)
class Package:
    """Programs that are found or fetched together."""

    name: str
    programs: tuple[str, ...]
    oldest: Version
    """The oldest version that is taken from PATH."""
    series: str = ""
    """The version to fetch; the newest if empty."""
    version_arguments: tuple[str, ...] = ("--version",)
    own_versions: tuple[str, ...] = ()
    """Those of its programs whose version is not the package's."""
    refuses_root: bool = False
    debian_names: tuple[str, ...] = ()
    """Where conda-forge lacks it, the first of these that apt knows is unpacked."""
    debian_suite: str = ""
    """The Debian release to take it from, if the machine's own may be too old."""
    debian_libraries: str = ""
    """A pattern for those of its dependencies that a machine may lack. They go into `lib`, beside `bin`."""

    @property
    def user(self) -> int | None:
        """Who runs its programs; None for the caller."""
        return NOBODY if self.refuses_root and os.geteuid() == 0 else None

    def prefix(self, cache: Path) -> Path:
        return cache / "-".join(filter(None, (self.name, self.series, self.debian_suite, platform.machine())))


KUBERNETES = Package(
    "kubernetes-server", ("kube-apiserver", "kube-controller-manager", "kube-scheduler"), (1, 30), "1.34"
)
KUBECTL = Package("kubernetes-client", ("kubectl",), (1, 33), "1.34", ("version", "--client"))
ETCD = Package("etcd", ("etcd",), (3, 4, 16))
NATS = Package("nats-server", ("nats-server",), (2, 11), debian_names=("nats-server",), debian_suite="forky")
BUBBLEWRAP = Package("bubblewrap", ("bwrap",), (0, 5))
# From this version on, it starts on a machine that has no default route.
PASST = Package("passt", ("pasta",), (2024, 11, 27))
NFTABLES = Package(
    "libnftables",
    (),
    (),
    debian_names=("libnftables1",),
    debian_libraries="lib(nftnl|mnl|jansson|xtables|gmp)",
)
POSTGRESQL = Package("postgresql", ("postgres", "initdb", "psql"), (14,), "17", refuses_root=True)
HELM = Package("kubernetes-helm", ("helm",), (3, 14), version_arguments=("version", "--short"))
COMPOSE = Package("docker-compose", ("docker-compose",), (2, 24, 4), version_arguments=("version",))
PROMTOOL = Package("promtool", ("promtool",), (2, 42), debian_names=("promtool", "prometheus"))
PGBOUNCER = Package(
    "pgbouncer", ("pgbouncer",), (1, 16), debian_names=("pgbouncer",), debian_libraries="lib(event|c-?ares)"
)
NODEJS = Package("nodejs", ("node", "npm"), (22, 19), "22", own_versions=("npm",))
MINIO = Package("minio-server", ("minio",), (2024,))
# For the real node of `make e2e`.
KUBELET = Package("kubernetes-node", ("kubelet", "kube-proxy"), (1, 34), "1.34")
COREDNS = Package("coredns", ("coredns",), (1, 8, 4))
# For the frameworks of `make e2e`, which refuse an older one.
PYTHON_3_12 = Package("python", ("python3.12",), (3, 12), "3.12")
_FOR_STACKS = (KUBERNETES, KUBECTL, ETCD, NATS, BUBBLEWRAP, PASST, NFTABLES, NODEJS, POSTGRESQL)
_FOR_TESTS = (HELM, COMPOSE, PROMTOOL, PGBOUNCER, MINIO, KUBELET, COREDNS, PYTHON_3_12)
PACKAGES = {package.name: package for package in (*_FOR_STACKS, *_FOR_TESTS)}


def cache_directory() -> Path:
    if chosen := os.environ.get("SANDFLEET_CACHE_DIR"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "sandfleet"


def cache_for(package: Package) -> Path:
    """A fetched package works only at the path for which it was fetched, so its user must get there."""
    cache = cache_directory()
    if package.user is None:
        return cache
    is_open = cache.exists() and all(path.stat().st_mode & stat.S_IXOTH for path in (cache, *cache.parents))
    return cache if is_open else PUBLIC_CACHE


def find_programs(packages: list[Package], log: Path, progress: Progress) -> dict[str, str]:
    """The path of each program of these packages."""
    found: dict[str, str] = {}
    for cache in dict.fromkeys(map(cache_for, packages)):
        found |= _find([package for package in packages if cache_for(package) == cache], cache, log, progress)
    return found


def find_libraries(package: Package, log: Path, progress: Progress) -> Path:
    """The folder that holds a package of libraries, for LD_LIBRARY_PATH."""
    find_programs([package], log, progress)
    return package.prefix(cache_for(package)) / "lib"


def _find(packages: list[Package], cache: Path, log: Path, progress: Progress) -> dict[str, str]:
    found: dict[str, str] = {}
    missing = []
    for package in packages:
        paths = on_path(package)
        if not paths:
            paths = {program: str(package.prefix(cache) / "bin" / program) for program in package.programs}
            if not package.prefix(cache).exists():
                missing.append(package)
        found |= paths
    if missing:
        progress(f"Fetching {', '.join(package.name for package in missing)} into {cache}, once")
        try:
            cache.mkdir(parents=True, exist_ok=True)
            if cache == PUBLIC_CACHE:
                cache.chmod(0o755)
        except OSError as error:
            raise StackError(f"cannot create the cache: {error}. Set SANDFLEET_CACHE_DIR.") from error
        with locked(cache, seconds=FETCH_SECONDS, busy=f"another process is still fetching into {cache}"):
            _fetch(
                [package for package in missing if not package.prefix(cache).exists()], cache, log, progress
            )
    return found


def on_path(package: Package) -> dict[str, str]:
    """The package's programs if PATH has them all, in one supported version; else nothing."""
    paths = {name: str(Path(path).absolute()) for name in package.programs if (path := shutil.which(name))}
    if len(paths) < len(package.programs):
        return {}
    versions = {_version(path, package) for name, path in paths.items() if name not in package.own_versions}
    return paths if len(versions) == 1 and versions.pop() >= package.oldest else {}


def parse_version(output: str) -> Version:
    """Empty if there is none, or for gcloud's dispatcher, which picks another kubectl at each call."""
    if date := re.match(r"(?:pasta|minio version) \S*?(20\d\d)[_-]?(\d\d)[_-]?(\d\d)", output):
        return tuple(map(int, date.groups()))
    match = re.search(r"\d+\.\d+(\.\d+)?", output)
    return tuple(map(int, match[0].split("."))) if match and "dispatcher" not in output else ()


def _version(path: str, package: Package) -> Version:
    # Some builds of kubectl call the current cluster even for their own version.
    env = inherited_env() | {"KUBECONFIG": os.devnull}
    try:
        answer = subprocess.run(
            [path, *package.version_arguments],
            env=env,
            capture_output=True,
            timeout=VERSION_SECONDS,
            **as_user(package.user),
        )
    except (OSError, subprocess.TimeoutExpired):
        return ()
    return parse_version(answer.stdout.decode(errors="replace"))


def _fetch(packages: list[Package], cache: Path, log: Path, progress: Progress) -> None:
    """In a process of its own, because the downloader's threads cannot be interrupted."""
    if not packages:
        return
    names = [package.name for package in packages]
    command = [sys.executable, "-P", "-m", "sandfleet.devstack.fetch", str(cache), *names]
    with (
        log.open("ab") as errors,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        ) as fetcher,
    ):
        try:
            for line in fetcher.stdout or ():
                progress(line.rstrip())
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(fetcher.pid, signal.SIGKILL)
            raise
    if failed := [package for package in packages if not package.prefix(cache).exists()]:
        wanted = ", ".join(program for package in failed for program in package.programs)
        raise StackError.with_log(f"could not fetch {wanted}; check the network, or put them on PATH", log)
