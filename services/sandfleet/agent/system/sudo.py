"""Gives an image that lacks sudo a stand-in: a script, and for each sudoer a setuid copy of setpriv."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from sandfleet.agent.system.users import FALLBACK_PATH
from sandfleet.envd.sudo import sudo_script

PROGRAM = Path("/usr/local/bin/sudo")
HELPERS = Path("/run/sandfleet-sudo")  # No snapshot holds it.
# The real one takes over once it is installed.
BECOMING = """[ ! -x /usr/bin/sudo ] || exec /usr/bin/sudo "$@"
helper={helpers}/$(id -u)/setpriv
[ -x "$helper" ] || {{ echo "sudo: $(id -un) may not use sudo" >&2; exit 1; }}
find_home() {{
    home=$(getent passwd "$name" | cut -d: -f6)
    [ -n "$home" ] || {{ echo "sudo: unknown user $name" >&2; return 1; }}
}}
become() {{ exec "$helper" --reuid "$name" --regid "$(id -g "$name")" --init-groups -- "$@"; }}"""


def provide_sudo(uids: Iterable[int], program: Path = PROGRAM, helpers: Path = HELPERS) -> None:
    """For an agent that is root. An image that lacks util-linux's setpriv too stays without sudo."""
    setpriv = shutil.which("setpriv", path=FALLBACK_PATH)
    if not setpriv or Path(setpriv).resolve().name == "busybox":
        return
    helpers.mkdir(0o755, parents=True, exist_ok=True)
    for uid in {0, *uids}:
        (folder := helpers / str(uid)).mkdir(0o700, exist_ok=True)
        (helper := folder / "setpriv").unlink(missing_ok=True)
        shutil.copyfile(setpriv, helper)
        helper.chmod(0o4755)
        os.chown(folder, uid, -1)
    if not program.exists():
        program.parent.mkdir(parents=True, exist_ok=True)
        program.write_text(f"#!/bin/sh\n{sudo_script(BECOMING.format(helpers=helpers))}")
        program.chmod(0o755)
