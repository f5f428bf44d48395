"""Bundles the console's web app into its Python package. With `--check`, it checks the app's types instead.

It runs before Sandfleet is installed, so it imports none of it. Node, the libraries and the bundle are each
made only if they are not in the cache that the local stack uses for its programs.
"""

import asyncio
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from operator import attrgetter
from pathlib import Path

WEB = Path(__file__).resolve().parent
BUNDLE = WEB.parent / "services" / "sandfleet" / "console" / "static"
STAMP = BUNDLE / ".inputs"
PINS = [WEB / "package.json", WEB / "package-lock.json"]
OLDEST_NODE = 20
FETCHED_NODE = "22"
STEP_SECONDS = 900


def bundle() -> None:
    if is_current():
        return
    inputs = _inputs()
    _link_libraries()
    shutil.rmtree(BUNDLE, ignore_errors=True)
    _run(WEB, "node", "build.mjs", str(BUNDLE))
    STAMP.write_text(inputs)


def is_current() -> bool:
    return STAMP.exists() and STAMP.read_text() == _inputs()


def check_types() -> None:
    _link_libraries()
    _run(WEB, "node", "node_modules/typescript/bin/tsc", "--noEmit")


def has_node() -> bool:
    if not (shutil.which("node") and shutil.which("npm")):
        return False
    said = subprocess.run(["node", "--version"], capture_output=True, text=True, timeout=STEP_SECONDS).stdout
    return bool((found := re.match(r"v(\d+)", said)) and int(found[1]) >= OLDEST_NODE)


def _inputs() -> str:
    """The same on every system, so that an sdist's bundle is current everywhere."""
    sources = sorted((path for path in (WEB / "src").rglob("*") if path.is_file()), key=attrgetter("parts"))
    return _digest([*PINS, WEB / "build.mjs", WEB / "tsconfig.json", *sources])


def _link_libraries() -> None:
    def install(folder: Path, _: Path) -> None:
        for pin in PINS:
            shutil.copy(pin, folder)
        _run(folder, "npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error")

    libraries, link = _cached(f"libraries-{_digest(PINS)}", install) / "node_modules", WEB / "node_modules"
    if link.resolve() != libraries:
        if link.is_dir() and not link.is_symlink():  # npm has put it there, or it is a copy.
            shutil.rmtree(link)
        link.unlink(missing_ok=True)
        try:
            link.symlink_to(libraries, target_is_directory=True)
        except OSError:  # On Windows that takes a privilege.
            shutil.copytree(libraries, link)


def _fetch_node(folder: Path, final: Path) -> None:
    import rattler

    async def fetch(scratch: Path) -> None:
        records = await rattler.solve(
            ["conda-forge"],
            [f"nodejs {FETCHED_NODE}.*"],
            gateway=rattler.Gateway(cache_dir=scratch / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records,
            folder,
            cache_dir=scratch / "packages",
            alternative_target_prefix=final,
            show_progress=False,
        )

    print("Fetching Node from conda-forge to bundle the console, once", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        asyncio.run(fetch(Path(scratch)))


def _cached(name: str, make: Callable[[Path, Path], None]) -> Path:
    """It is made aside and renamed into place, so one that is there is whole."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sandfleet"
    cache = Path(os.environ.get("SANDFLEET_CACHE_DIR") or default).expanduser().resolve()
    final = cache / f"console-{name}-{platform.machine()}"
    if not final.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            make(draft, final)
            try:
                draft.rename(final)
            except OSError:
                if not final.exists():  # Otherwise another build was quicker.
                    raise
    return final


def _run(folder: Path, program: str, *arguments: str) -> None:
    path = os.get_exec_path()
    if not has_node():
        node = _cached(f"nodejs-{FETCHED_NODE}", _fetch_node)
        path = [str(node / "bin"), str(node), *path]  # On Windows there is no bin.
    env = os.environ | {"PATH": os.pathsep.join(path)}
    command = [shutil.which(program, path=env["PATH"]) or program, *arguments]
    if subprocess.run(command, cwd=folder, env=env, timeout=STEP_SECONDS).returncode:
        sys.exit(
            f"the console's `{program} {arguments[0]}` failed. Sandfleet's wheel and sdist hold it ready-made"
        )


def _digest(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(f"{file.relative_to(WEB).as_posix()}\0".encode() + file.read_bytes() + b"\0")
    return digest.hexdigest()[:16]


if __name__ == "__main__":
    check_types() if "--check" in sys.argv else bundle()
