"""The languages that a sandbox can run, found afresh at each look, since a kernel may be installed later."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from string import Template

from sandfleet.agent.http.errors import Failure, invalid
from sandfleet.agent.http.json_fields import Fields

JUPYTER_BRIDGE = "jupyter_launch"
MAX_KERNELSPECS_IN_FOLDER = 64
MAX_KERNELSPEC_BYTES = 64 * 2**10
ALIASES = {"": "python", "python3": "python", "js": "javascript", "ts": "typescript"}
# Of each language that needs no kernelspec, the program that runs it, which also names its bridge.
PROGRAMS = {"javascript": "node", "typescript": "node", "bash": "bash"}


@dataclass(frozen=True)
class Language:
    name: str
    """What its contexts say. For a kernelspec, that is its language if no other kernel has taken that."""
    syntax: str
    bridge: str
    argv: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    interrupts_by_message: bool = False
    kernelspec: str = ""


PYTHON = Language("python", "python", JUPYTER_BRIDGE)


def normal_name(name: str) -> str:
    return ALIASES.get(name.lower(), name.lower())


def built_in_languages(environment: Mapping[str, str]) -> list[Language]:
    found = [PYTHON]
    for name, program in PROGRAMS.items():
        if path := shutil.which(program, path=environment["PATH"]):
            found.append(Language(name, name, program, (path,)))
    return found


def find_language(name: str, environment: Mapping[str, str]) -> Language:
    languages = _languages(environment)
    for language in languages:
        if normal_name(name) in (language.name, language.kernelspec):
            return language
    names = ", ".join(sorted(language.name for language in languages))
    needed = PROGRAMS.get(normal_name(name), "a Jupyter kernel")
    raise invalid(f"language {name[:100]!r} needs {needed}, which the sandbox lacks; it has {names}")


def _languages(environment: Mapping[str, str]) -> list[Language]:
    found = {language.name: language for language in built_in_languages(environment)}
    seen = set()
    for folder in _kernelspec_folders(environment):
        kernelspec = normal_name(folder.name)
        if kernelspec in seen:
            continue
        with suppress(OSError, Failure):  # Jupyter passes over a broken one too.
            spec = _read(folder / "kernel.json")
            syntax = normal_name(spec.text("language") or kernelspec)
            argv = tuple(word.replace("{resource_dir}", str(folder)) for word in spec.texts("argv"))
            name = kernelspec if syntax in found else syntax
            by_message = spec.text("interrupt_mode") == "message"
            if argv and name not in found:
                variables = _expanded(spec.variables("env"), environment)
                found[name] = Language(name, syntax, JUPYTER_BRIDGE, argv, variables, by_message, kernelspec)
                seen.add(kernelspec)
    return list(found.values())


def _kernelspec_folders(environment: Mapping[str, str]) -> Iterator[Path]:
    """In Jupyter's order."""
    shared = environment.get("XDG_DATA_HOME") or f"{environment['HOME']}/.local/share"
    python = shutil.which("python3", path=environment["PATH"]) or sys.executable
    prefixes = (Path(python).parents[1], sys.prefix, "/usr/local", "/usr")
    for root in (
        *filter(None, environment.get("JUPYTER_PATH", "").split(os.pathsep)),
        environment.get("JUPYTER_DATA_DIR") or f"{shared}/jupyter",
        *(f"{prefix}/share/jupyter" for prefix in prefixes),
    ):
        with suppress(OSError), os.scandir(f"{root}/kernels") as entries:
            yield from sorted(Path(entry.path) for entry in islice(entries, MAX_KERNELSPECS_IN_FOLDER))


def _read(path: Path) -> Fields:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # It may be a pipe.
    try:
        return Fields.parse(os.read(descriptor, MAX_KERNELSPEC_BYTES))
    finally:
        os.close(descriptor)


def _expanded(variables: dict[str, str], environment: Mapping[str, str]) -> dict[str, str]:
    return {name: Template(value).safe_substitute(environment) for name, value in variables.items()}
