"""Takes each TemplateBuild from Building to its end."""

import asyncio
from dataclasses import dataclass, field
from typing import NoReturn

from sandfleet.kube import Json, Key, clock
from sandfleet.messages.base import format_precise_time
from sandfleet.messages.errors import SandfleetError
from sandfleet.resources.templates.objects import Build, BuildPhase
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.tasks import Spawn
from sandfleet.runtime.telemetry.event_stream import Events
from sandfleet.template_builder.building.hashes import build_hash, first_forced
from sandfleet.template_builder.building.logs import BuildLog
from sandfleet.template_builder.building.metrics import BUILDS
from sandfleet.template_builder.building.run import (
    BASE,
    FINALIZE,
    Built,
    Failed,
    Means,
    Run,
    log_cached_steps,
)

Identity = tuple[str | None, int | None]
"""A build's hash, and its first forced step."""


@dataclass(eq=False)
class Builder:
    """All that it keeps in memory, its successor finds again in the statuses and the layers."""

    builds: Cache[Build]
    means: Means
    events: Events
    spawn: Spawn
    due: Signal[[Key]] = field(default_factory=Signal)
    _joinable: dict[Identity, Run] = field(default_factory=dict)
    _run_of: dict[Key, tuple[str, Run]] = field(default_factory=dict)
    _tasks: dict[Run, asyncio.Task[None]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._by_hash = self.builds.index(build_hash)

    async def keep_runs(self) -> NoReturn:
        """Runs outlast a reconcile, but not the term."""
        try:
            while True:
                await asyncio.Future()
        finally:
            tasks = list(self._tasks.values())
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._joinable.clear()
            self._run_of.clear()

    async def reconcile(self, key: Key) -> None:
        build = self.builds.get(key)
        if build and (
            build.deleting or build.phase != BuildPhase.BUILDING or not (build.recipe and build.base)
        ):
            build = None
        if key in self._run_of and not (build and build.uid == self._run_of[key][0]):
            self._leave(key)
        if build is None:
            return
        if key not in self._run_of and (built := await self._unchanged(build)):
            await self._finish_unchanged(build, built)
            return
        run = self._run_of[key][1] if key in self._run_of else self._join(build)
        status = {"log": run.log.id, "step": run.log.step, "buildPool": run.build_pool}
        if run.outcome:
            await self._finish(build, run.outcome, status, "built")
        elif (build.log, build.step, build.build_pool) != tuple(status.values()):
            await self.builds.write_status(build, status)

    async def _unchanged(self, build: Build) -> Built | Failed | None:
        """The result of the owner's latest build of the same, if its files are still there."""
        wanted, forced = _identity(build)
        earlier = (each for each in self._by_hash[wanted] if each.is_ready and each.result)
        latest = max(earlier, key=lambda each: each.completed_at or 0, default=None)
        if forced is not None or not (latest and latest.result):
            return None
        if not await self.means.layers.reuse(latest.result):
            return None
        try:
            return Built(latest.result, await self.means.pools.ensure(build, latest.result, autoscaled=True))
        except SandfleetError as error:
            if error.retryable:
                return None
            return Failed(error.message, error.code)

    async def _finish_unchanged(self, build: Build, outcome: Built | Failed) -> None:
        if not build.log and isinstance(outcome, Built):
            log = BuildLog(self.means.bus, build.owner, build.uid)
            log_cached_steps(log, build, len((build.recipe and build.recipe.steps) or ()))
            log.step = FINALIZE
            log.add("Nothing has changed since an earlier build, whose result this one shares")
            await log.finish()
        await self._finish(build, outcome, {"log": build.log or build.uid, "step": BASE}, "unchanged")

    async def _finish(self, build: Build, outcome: Built | Failed, status: Json, how: str) -> None:
        """A write that meets a change brings another reconcile."""
        status = status | {"buildPool": None, "completionTime": format_precise_time(clock.now())}
        name = f"build {build.id} of {build.template.name}"
        if isinstance(outcome, Failed):
            status |= {"phase": BuildPhase.ERROR, "message": outcome.message}
            if await self.builds.write_status(build, status):
                BUILDS.labels("failed").inc()
                message = f"{name}: {outcome.message.splitlines()[0]}"
                self.events.emit("template_build_failed", message, reason=outcome.reason, **build.about())
        else:
            status |= {"phase": BuildPhase.READY, "step": None, "message": None, "pool": outcome.pool}
            if await self.builds.write_status(build, status | {"result": outcome.result.plain()}):
                BUILDS.labels(how).inc()
                about = build.about() | {"pool": outcome.pool}
                self.events.emit("template_built", f"{name} is ready", reason=how, **about)

    def _join(self, build: Build) -> Run:
        identity = _identity(build)
        run = self._joinable.get(identity)
        if run is None or run.outcome:
            run = self._joinable[identity] = self._start(build)
        run.builds.add(build.key)
        self._run_of[build.key] = build.uid, run
        return run

    def _start(self, build: Build) -> Run:
        """A build that is Building with a log had another builder, and its readers have their offsets."""
        twins = (each for each in self._by_hash[build_hash(build)] if _identity(each) == _identity(build))
        logs = [
            each.log for each in twins if each.phase == BuildPhase.BUILDING and each.key not in self._run_of
        ]
        former_log = build.log or next(filter(None, logs), None)
        run = Run(self.means, build, former_log or build.uid, self._follow)
        self._tasks[run] = self.spawn(run.run(is_taken_over=former_log is not None))
        self._tasks[run].add_done_callback(lambda _: self._tasks.pop(run))
        if former_log:
            message = f"build {build.id} of {build.template.name} goes on under another builder"
            self.events.emit("template_build_resumed", message, **build.about())
        return run

    def _follow(self, run: Run) -> None:
        for key in run.builds:
            self.due.emit(key)

    def _leave(self, key: Key) -> None:
        """The last build to leave cancels the run."""
        _, run = self._run_of.pop(key)
        run.builds.discard(key)
        if not run.builds:
            self._joinable = {identity: each for identity, each in self._joinable.items() if each is not run}
            if task := self._tasks.get(run):
                task.cancel()


def _identity(build: Build) -> Identity:
    return build_hash(build), first_forced(build.recipe) if build.recipe else None
