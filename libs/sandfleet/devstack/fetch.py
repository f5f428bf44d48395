"""`python -m sandfleet.devstack.fetch CACHE PACKAGE...`, for a caller that holds the cache's lock.

Each package is assembled aside and renamed into place, so one that is in the cache is whole.
Progress goes to standard output and failures to standard error.
"""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import rattler
from rattler.exceptions import SolverError
from rattler.install import InstallerReporter

from sandfleet.devstack.errors import StackError
from sandfleet.devstack.programs import FETCH_SECONDS, PACKAGES, Package

CHANNEL = "conda-forge"
REPORT_SECONDS = 2
APT_SECONDS = 300
MEGABYTE = 1_000_000
# The hooks tend the system's own lists and caches, which a private update must leave alone.
_NO_APT_HOOKS = """\
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
"""


class DownloadReporter(InstallerReporter):
    def __init__(self, name: str, total_bytes: int) -> None:
        self._name = name
        self._total_bytes = total_bytes
        self._received: dict[int, int] = {}
        self._reported_at = time.monotonic()

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return operation

    def on_download_start(self, cache_entry: int) -> int:
        return cache_entry

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self._received[download_idx] = progress
        if time.monotonic() - self._reported_at >= REPORT_SECONDS:
            self._reported_at = time.monotonic()
            received = sum(self._received.values())
            report(f"{self._name}: {received / MEGABYTE:.0f} of {self._total_bytes / MEGABYTE:.0f} MB")


def report(line: str) -> None:
    print(f"  {line}", flush=True)


async def from_conda_forge(package: Package, prefix: Path, scratch: Path, final_prefix: Path) -> None:
    records = await rattler.solve(
        [CHANNEL],
        [f"{package.name} {package.series}.*" if package.series else package.name],
        gateway=rattler.Gateway(cache_dir=scratch / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    size = sum(record.size or 0 for record in records)
    report(f"{package.name}: downloading {size / MEGABYTE:.0f} MB from {CHANNEL}")
    await rattler.install(
        records,
        prefix,
        cache_dir=scratch / "packages",
        alternative_target_prefix=final_prefix,
        show_progress=False,
        # The methods left out have defaults that do nothing.
        reporter=DownloadReporter(package.name, size),  # type: ignore[abstract]
    )
    # Kubernetes brings 400 MB of programs that a stack never runs.
    for program in (prefix / "bin").iterdir():
        if program.name not in package.programs:
            program.unlink()


def set_up_private_apt(directory: Path, sources: str = "") -> None:
    """Makes `apt.conf` there, with fresh lists of its own. The sources are by default the system's."""
    (directory / "lists" / "partial").mkdir(parents=True)
    config = (
        f'{_NO_APT_HOOKS}Dir::State::Lists "{directory}/lists"; Dir::Cache "{directory}";\n'
        f'Dir::State::extended_states "{directory}/states";\n'
        f'Dir::Log "{directory}"; Debug::NoLocking "true";\n'
    )
    if sources:
        (directory / "sources.list").write_text(sources)
        config += f'Dir::Etc::SourceList "{directory}/sources.list"; Dir::Etc::SourceParts "-";\n'
    (directory / "apt.conf").write_text(config)
    with suppress(StackError):  # One source that is out of reach need not matter.
        _run(directory, "apt-get", "-c", "apt.conf", "update")


def from_debian(package: Package, prefix: Path, scratch: Path) -> None:
    """Needs no root and installs nothing."""
    if not shutil.which("apt-get"):
        raise StackError(f"{CHANNEL} does not offer it, and there is no apt-get")
    report(f"{package.name}: not on {CHANNEL}, downloading the distribution's package")
    scratch = scratch / f"{package.name}-apt"
    sources = f"deb {_debian_mirror(package)} {package.debian_suite} main\n" if package.debian_suite else ""
    set_up_private_apt(scratch, sources)
    _download(scratch, package)
    _run(scratch, "dpkg-deb", "--extract", next(scratch.glob("*.deb")).name, "unpacked")
    (prefix / "bin").mkdir(parents=True)
    for program in package.programs:
        next(scratch.glob(f"unpacked/usr/*bin/{program}")).rename(prefix / "bin" / program)
    if package.debian_libraries:
        _add_libraries(package, prefix, scratch)


def _add_libraries(package: Package, prefix: Path, scratch: Path) -> None:
    """Their names differ between releases, so the package is asked for them."""
    command = ["dpkg-deb", "--field", next(scratch.glob("*.deb")).name, "Depends"]
    depends = subprocess.run(command, cwd=scratch, capture_output=True, text=True, timeout=APT_SECONDS).stdout
    names = [found[0] for found in re.finditer(rf"(?:{package.debian_libraries})[\w.+-]*", depends)]
    _run(scratch, "apt-get", "-c", "apt.conf", "download", *names)
    for archive in scratch.glob("lib*.deb"):
        _run(scratch, "dpkg-deb", "--extract", archive.name, "libraries")
    (prefix / "lib").mkdir()
    for library in list(scratch.glob("libraries/**/lib/*/*.so.*")):
        library.rename(prefix / "lib" / library.name)


def _debian_mirror(package: Package) -> str:
    command = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    sources = subprocess.run(command, capture_output=True, text=True, timeout=APT_SECONDS).stdout.split()
    for source in sources:
        if source.rstrip("/").endswith("/debian"):
            return source
    oldest = ".".join(map(str, package.oldest))
    raise StackError(f"apt knows no mirror of Debian, so put version {oldest} or newer on PATH")


def _download(directory: Path, package: Package) -> None:
    *preferred, last = package.debian_names
    for name in preferred:
        with suppress(StackError):
            return _run(directory, "apt-get", "-c", "apt.conf", "download", name)
    return _run(directory, "apt-get", "-c", "apt.conf", "download", last)


def _run(directory: Path, *command: str) -> None:
    if subprocess.run(command, cwd=directory, stdout=sys.stderr, timeout=APT_SECONDS).returncode:
        raise StackError(f"`{' '.join(command)}` failed")


async def fetch(package: Package, cache: Path, scratch: Path) -> None:
    prefix = scratch / package.name
    try:
        await from_conda_forge(package, prefix, scratch, package.prefix(cache))
    except SolverError:
        if not package.debian_names:
            raise
        from_debian(package, prefix, scratch)
    prefix.rename(package.prefix(cache))
    report(f"{package.name}: done")


def main() -> None:
    signal.alarm(FETCH_SECONDS)
    os.umask(0o022)  # Root's PostgreSQL runs as another user.
    cache = Path(sys.argv[1])
    scratch = cache / "unfinished"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        for name in sys.argv[2:]:
            try:
                asyncio.run(fetch(PACKAGES[name], cache, scratch))
            except Exception as error:
                sys.exit(f"{name}: {error}")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main()
