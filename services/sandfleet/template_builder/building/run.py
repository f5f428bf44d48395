"""One run of a recipe, which serves all the identical builds that want it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import structlog

from sandfleet import tracing
from sandfleet.bus import Bus, BusError
from sandfleet.kube import Forbidden, Key, KubeError, Rejected
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.schemas.template_models import Environment
from sandfleet.resources.templates.objects import Build
from sandfleet.runtime.sandboxes.uploads import upload_size
from sandfleet.runtime.tasks import race
from sandfleet.runtime.turns import Turns
from sandfleet.template_builder.building import metrics
from sandfleet.template_builder.building.hashes import commands_of, first_forced, step_hashes
from sandfleet.template_builder.building.layers import (
    HOLD_SECONDS,
    MAX_NOTE_BYTES,
    Layers,
    furthest,
    is_worth_saving,
)
from sandfleet.template_builder.building.logs import BuildLog
from sandfleet.template_builder.building.sandboxes import BuildSandbox, Sandboxes
from sandfleet.template_builder.building.steps import Steps, describe
from sandfleet.template_builder.pools import Pools

BASE, FINALIZE = "base", "finalize"
MAX_ATTEMPTS = 3
RETRY_SECONDS = 2
# The snapshot keeper may evict an upload after two hours without use, and a build may wait for longer.
KEEP_UPLOADS_SECONDS = 1800
NO_COMMANDS = {"start_command": None, "ready_command": None}

logger = structlog.get_logger()


@dataclass(frozen=True)
class Means:
    """What all runs share."""

    bus: Bus
    pools: Pools
    layers: Layers
    sandboxes: Sandboxes
    turns: Turns
    build_seconds: float


@dataclass(frozen=True)
class Built:
    result: Environment
    pool: str


@dataclass(frozen=True)
class Failed:
    message: str
    reason: str


class Run:
    """It writes to no TemplateBuild. `on_change` is called when its builds' statuses should follow it."""

    def __init__(self, means: Means, build: Build, log_id: str, on_change: Callable[["Run"], None]) -> None:
        assert build.recipe and build.base
        self.builds: set[Key] = set()
        self.log = BuildLog(means.bus, build.owner, log_id)
        self.log.step = BASE
        self.build_pool: str | None = None
        self.outcome: Built | Failed | None = None
        self._means = means
        self._build = build
        self._base = build.base
        self._steps = build.recipe.steps or []
        self._hashes = step_hashes(build.owner, build.base, self._steps)
        self._commands = commands_of(build.recipe, build.base)
        self._forced = first_forced(build.recipe)
        self._on_change = on_change
        self._held: str | None = None
        self._has_described_sandbox = False

    async def run(self, *, is_taken_over: bool) -> None:
        outcome: list[Built | Failed] = []

        async def work() -> None:
            with tracing.span("run build", self._build.trace) as span:
                span.describe(
                    owner=self._build.owner, build=self._build.id, template=self._build.template.name
                )
                outcome.append(await self._run_in_turn())
                if isinstance(outcome[0], Failed):
                    span.fail(outcome[0].reason)

        if is_taken_over:
            await self._take_over()
        await race(work(), self.log.keep_flushing(), self._keep_holding(), self._keep_uploads())
        if isinstance(outcome[0], Failed):
            self.log.add(outcome[0].message.partition("\n")[0], "error")
        await self.log.finish()
        self.outcome = outcome[0]
        self._on_change(self)

    async def _take_over(self) -> None:
        while True:
            with contextlib.suppress(BusError):
                await self.log.resume()
                break
            await asyncio.sleep(RETRY_SECONDS)
        self.log.add("The builder was interrupted. The build goes on from its last saved step", "warn")
        await self._means.sandboxes.release_leftovers(self._build, self.log)

    async def _run_in_turn(self) -> Built | Failed:
        means, began = self._means, time.monotonic()
        try:
            async with self._turn(), asyncio.timeout(means.build_seconds):
                began = time.monotonic()
                built = await self._attempt_until_done()
        except TimeoutError:
            error = SandfleetError(Code.TIMEOUT, f"the build took over {means.build_seconds:g} s")
        except SandfleetError as failure:
            error = failure
        except Exception:
            logger.exception("a build failed unexpectedly", key=str(self._build.key))
            error = SandfleetError(Code.UNAVAILABLE, "the builder met an error, which is in its own log")
        else:
            self.log.add(f"Built in {time.monotonic() - began:.1f} s")
            return built
        return Failed(f"{self._stage()} failed: {error.message}", error.code)

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        turns, owner = self._means.turns, self._build.owner
        if not turns.is_free_for(owner):
            self.log.add("Waiting for other builds to finish")
        async with turns.turn(owner):
            with metrics.DURATION.time():
                yield

    async def _attempt_until_done(self) -> Built:
        for _ in range(MAX_ATTEMPTS - 1):
            try:
                return await self._attempt()
            except SandfleetError as error:
                if not error.retryable:
                    raise
                self.log.add(f"Trying again, since {error.message}", "warn")
            await asyncio.sleep(RETRY_SECONDS)
        return await self._attempt()

    async def _attempt(self) -> Built:
        try:
            done, environment = await self._from_cache()
            # With nothing left to do, the proof of the commands also shows that the image starts.
            if done < len(self._steps) or not any(self._commands.values()):
                try:
                    environment = await self._run_steps(done, environment)
                except SandfleetError as error:
                    if not (done and self.log.step == BASE and error.code == Code.SETUP_FAILED):
                        raise
                    # The layer may be damaged, or the registry may have dropped its image.
                    self._forced = 0
                    raise SandfleetError(
                        error.code, f"the cache is unusable: {error.message}", True
                    ) from None
            self._enter(FINALIZE)
            environment = environment.model_copy(update=self._commands)
            if any(self._commands.values()):
                environment = await self._prove(environment)
            return Built(
                environment, await self._means.pools.ensure(self._build, environment, autoscaled=True)
            )
        except KubeError as error:
            is_refusal = isinstance(error, Rejected | Forbidden)
            raise SandfleetError(Code.INVALID if is_refusal else Code.UNAVAILABLE, str(error)) from error

    async def _from_cache(self) -> tuple[int, Environment]:
        """Returns how many steps are done, and what they have left."""
        self._enter(BASE)
        self.log.add(f"FROM {(self._build.recipe and self._build.recipe.from_template) or self._base.image}")
        notes = [self._means.layers.notes(self._build, each) for each in self._hashes]
        while found := furthest(notes, self._forced, self.log.id):
            done, note = found
            if await self._means.layers.reuse(note.environment):
                self._held = note.environment.snapshot
                log_cached_steps(self.log, self._build, done)
                return done, note.environment.model_copy(update={"pull_secrets": self._base.pull_secrets})
            self.log.add(f"The saved files of step {done} are damaged or gone, so it runs again", "warn")
            del notes[done - 1 :]
        return 0, self._base.model_copy(update=NO_COMMANDS)

    async def _run_steps(self, done: int, environment: Environment) -> Environment:
        # Each command is given its user, folder and variables, so the sandbox shows the image's own.
        files = environment.model_copy(update={"user": None, "workdir": None, "env": None})
        async with self._sandbox(files) as box:
            steps = Steps(box, await self._pinned(box, environment), self._means.bus, self.log)
            saved_at, save_seconds, saved_bytes = time.monotonic(), 0.0, 0
            for number, step in enumerate(self._steps[done:], done + 1):
                self._enter(str(number))
                self.log.add(f"[{number}/{len(self._steps)}] {describe(step)}")
                metrics.STEPS.labels("run").inc()
                with tracing.child("step") as span:
                    span.describe(step=number)
                    await steps.apply(step)
                ended_at, is_last = time.monotonic(), number == len(self._steps)
                is_due = is_last or is_worth_saving(ended_at - saved_at, save_seconds, saved_bytes)
                if steps.has_changed_files and is_due:
                    saved_bytes = await self._save(box, steps, self._hashes[number - 1])
                    saved_at = time.monotonic()
                    save_seconds = saved_at - ended_at
            self._enter(FINALIZE)
            await steps.check_defaults()
            return steps.environment

    async def _save(self, box: BuildSandbox, steps: Steps, step_hash: str) -> int:
        """Returns the layer's size."""
        layers, on_slow = self._means.layers, partial(self.log.add, "Saving its files")
        await steps.open_folders()
        layer = await layers.save(self._build, step_hash, box.sandbox.id, on_slow)
        await box.check_unbroken()
        steps.environment = steps.environment.model_copy(update={"snapshot": layer.id})
        steps.has_changed_files, self._held = False, layer.id
        if not await layers.publish(layer, steps.environment, self.log.id):
            self.log.add(
                f"This step is not cached: its variables have over {MAX_NOTE_BYTES >> 10} KiB", "warn"
            )
        return layer.size_bytes

    async def _prove(self, environment: Environment) -> Environment:
        """Starts one sandbox exactly as the template's will start."""
        for name, command in (("Start", environment.start_command), ("Ready", environment.ready_command)):
            if command:
                self.log.add(f"{name} command: {' '.join(command.split())}")
        async with self._sandbox(environment) as box:
            return await self._pinned(box, environment)

    @contextlib.asynccontextmanager
    async def _sandbox(self, environment: Environment) -> AsyncIterator[BuildSandbox]:
        self.build_pool = await self._means.pools.ensure(self._build, environment)
        self._on_change(self)
        async with self._means.sandboxes.claimed(self._build, self.build_pool, self.log) as box:
            try:
                await box.check_unbroken()
                if not self._has_described_sandbox and (await box.account(None))["isLocal"]:
                    self.log.add(
                        "The local stack has no images: this build runs on the stack's own root", "warn"
                    )
                self._has_described_sandbox = True
                yield box
            except SandfleetError as error:
                raise await box.blamed(error) from None

    async def _pinned(self, box: BuildSandbox, environment: Environment) -> Environment:
        pinned = await box.pinned(environment)
        if pinned.image != environment.image:
            self.log.add(f"The image is {pinned.image}")
        return pinned

    async def _keep_holding(self) -> NoReturn:
        while True:
            await asyncio.sleep(HOLD_SECONDS / 4)
            if self._held:
                with contextlib.suppress(KubeError):
                    await self._means.layers.hold(self._held)

    async def _keep_uploads(self) -> NoReturn:
        while True:
            await asyncio.sleep(KEEP_UPLOADS_SECONDS)
            for files_hash in {step.files_hash for step in self._steps if step.files_hash}:
                with contextlib.suppress(SandfleetError):  # Its step reports one that is gone.
                    await upload_size(self._means.bus, self._build.owner, files_hash)

    def _enter(self, step: str) -> None:
        self.log.step = step
        self._on_change(self)

    def _stage(self) -> str:
        if (step := self.log.step or BASE).isdecimal():
            return f"step {step} ({describe(self._steps[int(step) - 1])})"
        return "starting the image" if step == BASE else "starting the template"


def log_cached_steps(log: BuildLog, build: Build, count: int) -> None:
    steps, before = (build.recipe and build.recipe.steps) or [], log.step
    for number, step in enumerate(steps[:count], 1):
        log.step = str(number)
        log.add(f"CACHED [{number}/{len(steps)}] {describe(step)}")
    log.step = before
    metrics.STEPS.labels("cache").inc(count)
