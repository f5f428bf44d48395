"""The hashes by which builds and their steps are found in the cache. Pure."""

import hashlib
import itertools

import orjson

from sandfleet.resources.schemas.template_models import Environment, Recipe, Step
from sandfleet.resources.templates.objects import Build

_OF_FILES = {"image", "provided", "snapshot", "user", "workdir", "env"}


def step_hashes(owner: str, base: Environment, steps: list[Step]) -> list[str]:
    """Each covers the base and every step up to its own. Sizes and credentials change no file."""

    def chained(before: str, step: Step) -> str:
        return _hash(before, step.type, step.args, step.files_hash)

    first = _hash(owner, base.model_dump(include=_OF_FILES, exclude_none=True))
    return list(itertools.accumulate(steps, chained, initial=first))[1:]


def build_hash(build: Build) -> str | None:
    """Equal for builds that ask for the same, forced or not. None for one that was never admitted."""
    if not (build.recipe and build.base):
        return None
    return _hash(
        build.key.namespace,
        build.owner,
        build.cpu_count,
        build.memory_mb,
        build.base.plain(),
        step_hashes(build.owner, build.base, build.recipe.steps or [])[-1:],
        commands_of(build.recipe, build.base),
    )


def first_forced(recipe: Recipe) -> int | None:
    """How many steps come before the first that must run again. None if nothing must."""
    if recipe.force:
        return 0
    return next((index for index, step in enumerate(recipe.steps or ()) if step.force), None)


def commands_of(recipe: Recipe, base: Environment) -> dict[str, str | None]:
    """A build inherits both unless it sets either."""
    source = recipe if recipe.start_command or recipe.ready_command else base
    return {"start_command": source.start_command or None, "ready_command": source.ready_command or None}


def _hash(*parts: object) -> str:
    return hashlib.sha256(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS)).hexdigest()
