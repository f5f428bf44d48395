"""Which of a template's builds stay, and which give way to another. Pure."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from itertools import pairwise

from sandfleet.resources.schemas.template_models import Recipe
from sandfleet.resources.templates.objects import Build

MAX_SPARE_BUILDS = 50
# So that a client which still polls a build, or is about to claim from it, finds it.
SHORTEST_SECONDS = 600
# Beyond this share of an owner's room, spare builds go early. They must not keep out new ones.
CROWDED = 0.5


def standing(builds: Iterable[Build]) -> dict[str, Build]:
    """Returns the ready build that each tag stands for."""
    return {tag: holders[-1] for tag, holders in _ready_holders(builds).items()}


def removal_times(
    builds: Collection[Build], keep_seconds: float, is_in_use: Callable[[str], bool], room_used: float = 0
) -> list[tuple[Build, float]]:
    """Returns the finished builds that no tag stands for, each with the time from which it may go.

    That counts from when it was replaced. A pool that `is_in_use` keeps one of its builds.
    """
    retired = {build.uid: max(build.completed_at or 0, build.changed_at) for build in builds}
    kept: dict[str, Build] = {}
    for tag, holders in _ready_holders(builds).items():
        kept[holders[-1].uid] = holders[-1]
        for build, later in pairwise(holders):
            retired[build.uid] = max(retired[build.uid], later.tags[tag], later.completed_at or 0)
    pools = {build.pool for build in kept.values()}
    spare = [build for build in builds if build.is_finished and build.uid not in kept]
    most_spare = MAX_SPARE_BUILDS if room_used <= CROWDED else 0
    times: list[tuple[Build, float]] = []
    for number, build in enumerate(sorted(spare, key=lambda each: retired[each.uid], reverse=True)):
        seconds = keep_seconds if number < most_spare else min(keep_seconds, SHORTEST_SECONDS)
        if build.pool and build.pool not in pools and is_in_use(build.pool):
            seconds = math.inf
        pools.add(build.pool)
        times.append((build, retired[build.uid] + seconds))
    return times


def supersedes(new: Build, old: Build) -> bool:
    """Whether the start of `new` cancels `old`, which runs. Frameworks start one build many times over."""
    takes_every_tag = old.tags and all(new.tags.get(tag, 0) > at for tag, at in old.tags.items())
    return bool(takes_every_tag) and _outcome(new) != _outcome(old)


def _outcome(build: Build) -> object:
    """What it makes, forced or not."""
    recipe = build.recipe or Recipe()
    steps = [(step.type, step.args, step.files_hash) for step in recipe.steps or ()]
    base, commands = (recipe.from_image, recipe.from_template), (recipe.start_command, recipe.ready_command)
    return build.cpu_count, build.memory_mb, base, steps, commands


def _ready_holders(builds: Iterable[Build]) -> dict[str, list[Build]]:
    """For each tag, in the order in which they were given it."""
    given = [
        (at, build.id, tag, build) for build in builds if build.is_ready for tag, at in build.tags.items()
    ]
    holders: defaultdict[str, list[Build]] = defaultdict(list)
    for _, _, tag, build in sorted(given, key=lambda each: each[:2]):
        holders[tag].append(build)
    return holders
