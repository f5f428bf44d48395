"""Packs the running Python, its packages and every library that they load, libc included, into one folder.

sandbox.Dockerfile runs it. The folder works in any image, at this path, and reads none of that image's Python
files or PYTHON* variables. It needs ldd and patchelf.
"""

import compileall
import py_compile
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from sandfleet.envd.pod import BUNDLE_DIRECTORY, BUNDLE_PYTHON

BUNDLE, PYTHON = Path(BUNDLE_DIRECTORY), Path(BUNDLE_PYTHON)
LIBRARIES, STANDARD, PACKAGES = BUNDLE / "lib", BUNDLE / "python", BUNDLE / "packages"
# The image's own Python and Node run these, and so need their source.
KERNELS = PACKAGES / "sandfleet/agent/interpreter/kernels"
TOOL_SECONDS = 120
# Every Pod copies the bundle, so it has only what the agent can use.
UNUSED_STANDARD = (
    *("site-packages", "dist-packages", "sitecustomize.py", "config-*", "test", "_test*", "ensurepip"),
    *("idlelib", "tkinter", "_tkinter*", "turtle*", "lib2to3", "distutils", "pydoc_data", "venv", "unittest"),
    *("sqlite3", "_sqlite3*", "dbm", "_dbm*", "_gdbm*", "curses", "_curses*", "readline*", "nis.*"),
)
UNUSED_PACKAGES = ("pip", "pip-*", "setuptools*", "pkg_resources", "_distutils_hack", "*.pth", "*.c", "*.pyx")


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=TOOL_SECONDS).stdout


def copy_modules(source: Path, target: Path, unused: tuple[str, ...]) -> list[Path]:
    """As bytecode alone. Returns the originals of its extension modules."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__", *unused))
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    if not compileall.compile_dir(target, quiet=1, legacy=True, invalidation_mode=unchecked):
        sys.exit(f"Cannot compile {source}.")
    for path in list(target.rglob("*.py")):
        if not path.is_relative_to(KERNELS):
            path.unlink()
    return [source / path.relative_to(target) for path in target.rglob("*.so")]


def libraries_of(binary: Path) -> set[Path]:
    listing = run("ldd", binary)
    if "not found" in listing:
        sys.exit(f"{binary} needs a library that this image lacks:\n{listing}")
    return {Path(path) for path in re.findall(r"(/\S+) \(0x", listing)}


def prefer_our_libraries(binary: Path) -> None:
    """By RPATH, which unlike RUNPATH comes before LD_LIBRARY_PATH and holds for all that it loads."""
    own = run("patchelf", "--print-rpath", binary).strip().split(":")
    if binary == PYTHON or any(own):
        paths = [str(LIBRARIES), *(path for path in own if path.startswith("$ORIGIN"))]
        run("patchelf", "--remove-rpath", binary)
        run("patchelf", "--force-rpath", "--set-rpath", ":".join(paths), binary)


def main() -> None:
    interpreter, packages = Path(sys.executable).resolve(), Path(sysconfig.get_path("purelib"))
    binaries = [
        interpreter,
        *copy_modules(Path(sysconfig.get_path("stdlib")), STANDARD, UNUSED_STANDARD),
        *copy_modules(packages, PACKAGES, UNUSED_PACKAGES),
    ]
    PYTHON.parent.mkdir()
    LIBRARIES.mkdir()
    shutil.copy(interpreter, PYTHON)
    for library in set().union(*map(libraries_of, binaries)):
        if not library.is_relative_to(packages):  # A wheel's own have come with it.
            shutil.copy(library, LIBRARIES)
    loader = LIBRARIES / Path(run("patchelf", "--print-interpreter", PYTHON).strip()).name
    run("patchelf", "--set-interpreter", loader, PYTHON)
    for binary in (PYTHON, *BUNDLE.rglob("*.so"), *BUNDLE.rglob("*.so.*")):
        prefer_our_libraries(binary)
    # With this file Python takes these paths alone, and runs isolated.
    paths = (STANDARD, STANDARD / "lib-dynload", PACKAGES)
    PYTHON.with_suffix("._pth").write_text("".join(f"{path}\n" for path in paths))
    check()


def check() -> None:
    modules = "sandfleet.agent.hook, sandfleet.agent.main, sandfleet.agent.snapshots.worker"
    program = f"import {modules}; print(open('/proc/self/maps').read())"
    mapped = set(re.findall(r"/\S+\.so\S*", run(PYTHON, "-B", "-c", program)))
    if outside := sorted(path for path in mapped if not Path(path).is_relative_to(BUNDLE)):
        sys.exit(f"The bundled agent still loads {', '.join(outside)}.")


if __name__ == "__main__":
    main()
