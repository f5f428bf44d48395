"""Where a sandbox's pip and npm install: a virtual environment, layered over the stack's Python."""

import os
import shlex
import shutil
import site
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from sandfleet.devstack.node.sandbox.base_layer import replace_file
from sandfleet.devstack.node.sandbox.namespaces import util_linux
from sandfleet.devstack.state import remove
from sandfleet.envd.sudo import sudo_script

HOOK = Path(__file__).with_name("python_hook.py")
# It changes who the caller appears to be, in a user namespace, and grants nothing.
BECOMING = """find_home() {
    case $name in
        root) id=0 home=/root ;;
        user) id=1000 home=/home/user ;;
        *) echo "sudo: a local sandbox has only the users root and user, not $name" >&2; return 1 ;;
    esac
}
become() {
    export TAR_OPTIONS="--no-same-owner ${TAR_OPTIONS-}"  # No other owner exists here.
    exec "$unshare" --map-user=$id --map-group=$id "$@"
}"""
NO_SUDO = "echo 'sudo: this machine does not let a sandbox have a root user of its own' >&2; exit 1"
MINOR = f"3.{sys.version_info.minor}"
PYTHONS = ("python", "python3", f"python{MINOR}")
PIPS = ("pip", "pip3", f"pip{MINOR}")
PACKAGES = f"lib/python{MINOR}/site-packages"
# What `make_environment` writes, and Python's cache of it.
NODE_FILES = (
    "pyvenv.cfg",
    *(f"bin/{name}" for name in PYTHONS),
    f"{PACKAGES}/_stack_packages.py",
    f"{PACKAGES}/_stack_packages.pth",
    f"{PACKAGES}/__pycache__/_stack_packages.{sys.implementation.cache_tag}.pyc",
)
SCRIPT_HEAD_BYTES = 512


def pip_location() -> str | None:
    """The stack's own pip, or else the wheel from which its Python would install one."""
    if (spec := find_spec("pip")) and spec.origin:
        return str(Path(spec.origin).parents[1])
    bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
    wheels = [*Path(sysconfig.get_config_var("WHEEL_PKG_DIR") or bundled).glob("pip-*.whl")]
    return str(max(wheels)) if wheels else None


def make_environment(prefix: Path) -> None:
    """Keeps what is installed there. By hand, since `venv` would neither layer it nor take a millisecond."""
    base = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    packages = prefix / PACKAGES
    for directory in (prefix, prefix / "bin", prefix / "lib", packages.parent, packages):
        if directory.is_symlink():  # The sandbox's, which out here would lead to the machine's files.
            directory.unlink()
        directory.mkdir(parents=True, exist_ok=True)
    replace_file(prefix / "pyvenv.cfg", f"home = {base.parent}\ninclude-system-site-packages = true\n")
    for name in PYTHONS:
        (prefix / "bin" / name).unlink(missing_ok=True)
        (prefix / "bin" / name).symlink_to(base)
    sites = [path for path in sys.path if path in (site.getusersitepackages(), *site.getsitepackages())]
    arguments = (sites, [*sys.path, *filter(None, [pip_location()])])
    # As the module is imported only once, so is the call made, however often `site` reads the .pth file.
    replace_file(packages / "_stack_packages.py", f"{HOOK.read_text()}\n\nadd{arguments!a}\n")
    replace_file(packages / "_stack_packages.pth", "import _stack_packages\n")


def write_programs(directory: Path, node: str, *, has_root: bool) -> None:
    """The programs that every sandbox has on its PATH, behind those that it installs."""
    remove(directory)
    directory.mkdir()
    # pip takes the stack's packages for installed, so their commands must be there too.
    scripts = Path(sysconfig.get_path("scripts"))
    for script in scripts.iterdir() if scripts.is_dir() else ():
        if script.name in PYTHONS or not script.is_file() or not os.access(script, os.R_OK | os.X_OK):
            continue
        with script.open("rb") as file:
            head = file.read(SCRIPT_HEAD_BYTES)
        if head.startswith(b"#!") and b"python" in b"".join(head.splitlines()[:2]):
            _write_script(directory / script.name, f'exec python3 -P {shlex.quote(str(script))} "$@"')
        elif sys.prefix != sys.base_prefix:
            (directory / script.name).symlink_to(script)
    for name in PIPS:
        _write_script(directory / name, 'exec python3 -P -m pip "$@"')
    for name, program in node_programs(node).items():
        (directory / name).unlink(missing_ok=True)
        (directory / name).symlink_to(program)
    _write_script(directory / "sudo", _sudo() if has_root else NO_SUDO)


def node_programs(node: str) -> dict[str, Path]:
    if not node or not (npm := shutil.which("npm", path=Path(node).parent) or shutil.which("npm")):
        return {}
    npx = Path(npm).resolve().with_name("npx-cli.js")  # A fetched Node has no link to it.
    return {
        "node": Path(node).resolve(),
        "npm": Path(npm).resolve(),
        **({"npx": npx} if npx.exists() else {}),
    }


def _sudo() -> str:
    return sudo_script(f"unshare={shlex.quote(util_linux('unshare'))}\n{BECOMING}")


def _write_script(path: Path, text: str) -> None:
    replace_file(path, f"#!/bin/sh\n{text}\n", 0o755)
