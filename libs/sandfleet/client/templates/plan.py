"""Turns a build's options into its recipe and its uploads. It reads files, and sends nothing."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sandfleet.client.templates import archives
from sandfleet.client.templates.context import Context, read_text
from sandfleet.client.templates.dockerfile import read_dockerfile
from sandfleet.client.templates.options import BuildOptions
from sandfleet.client.templates.steps import Copy, Env, Run, TemplateStep, User, Workdir
from sandfleet.messages.errors import Code, SandfleetError

MAX_DOCKERFILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Upload:
    origin: str
    paths: dict[str, Path]


@dataclass
class Plan:
    image: str | None
    start_command: str | None
    steps: list[dict[str, Any]] = field(default_factory=list)
    origins: list[str] = field(default_factory=list)
    """For each step, where its author wrote it."""
    uploads: dict[str, Upload] = field(default_factory=dict)
    """By their hashes."""
    notes: list[str] = field(default_factory=list)


@contextlib.contextmanager
def refusing(origin: str = "") -> Iterator[None]:
    """Turns a fault in the caller's files into `invalid`."""
    try:
        yield
    except (ValueError, OSError) as error:
        has_path = isinstance(error, OSError) and error.filename
        cause = f"{error.filename}: {error.strerror}" if has_path else str(error)  # type: ignore[union-attr]
        raise SandfleetError(Code.INVALID, f"{origin}: {cause}" if origin else cause) from None


def make_plan(options: BuildOptions) -> Plan:
    plan = Plan(options.get("image"), options.get("start_command"))
    with refusing():
        path = _dockerfile_in(options)
        context = Context(Path(options.get("context") or (path.parent if path else ".")), path)
        text = read_text(path) if path else ""
    if path:
        dockerfile = read_dockerfile(text, path.name, options.get("build_args") or {})
        if not (plan.image or options.get("from_template")):
            plan.image = dockerfile.image
        if plan.start_command is None:
            plan.start_command = dockerfile.start_command
        plan.notes += dockerfile.notes
        for line in dockerfile.lines:
            _add(plan, context, line.step, f"{path.name} line {line.number}", line.instruction == "ADD")
    for index, step in enumerate(options.get("steps") or ()):
        _add(plan, context, step, f"steps[{index}]")
    return plan


def _dockerfile_in(options: BuildOptions) -> Path | None:
    image, template, given = options.get("image"), options.get("from_template"), options.get("dockerfile")
    if (image and template) or not (image or template or given):
        raise ValueError("a build needs a Dockerfile, or else either an image or a template")
    if not given:
        if options.get("build_args"):
            raise ValueError("build arguments need a Dockerfile")
        return None
    path = Path(given, "Dockerfile") if Path(given).is_dir() else Path(given)
    if path.stat().st_size > MAX_DOCKERFILE_BYTES:
        raise ValueError(
            f"{path} has over {MAX_DOCKERFILE_BYTES >> 20} MiB, which is too much for a Dockerfile"
        )
    return path


def _add(plan: Plan, context: Context, step: TemplateStep, origin: str, is_add: bool = False) -> None:
    sent: dict[str, Any] | None
    with refusing(origin):
        match step:
            case Run(command, user):
                sent = {"type": "RUN", "args": [command, user] if user else [command]}
            case Env(variables):
                sent = {"type": "ENV", "args": [text for pair in variables.items() for text in pair]}
            case Workdir(path):
                sent = {"type": "WORKDIR", "args": [path]}
            case User(name):
                sent = {"type": "USER", "args": [name]}
            case Copy():
                sent = _copy(plan, context, step, origin, is_add)
            case _:
                raise ValueError("a step is a Run, Copy, Env, Workdir or User")
    if sent:
        plan.steps.append(sent)
        plan.origins.append(origin)


def _copy(plan: Plan, context: Context, step: Copy, origin: str, is_add: bool) -> dict[str, Any] | None:
    sources = [step.source] if isinstance(step.source, str | Path) else step.source
    selection = context.select(list(map(str, sources)), step.destination)
    if not selection.paths:
        plan.notes.append(f"{origin} copies nothing: no file matches")
        return None
    if is_add and (archive := next(filter(archives.is_archive, selection.matches), None)):
        raise ValueError(
            f"ADD of the archive {archive.name} is not supported: COPY it, and unpack it in a RUN"
        )
    files_hash = archives.files_hash(selection.paths)
    plan.uploads[files_hash] = Upload(origin, selection.paths)
    mode = "" if step.mode is None else f"{step.mode:04o}"
    args = [selection.source, step.destination, step.owner, mode]
    return {"type": "COPY", "args": args, "filesHash": files_hash}
