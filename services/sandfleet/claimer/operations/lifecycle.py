"""extend, retain, pause, resume and update: one guarded write each, and then the wait for its effect."""

import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from sandfleet.claimer.agent_setup.reinitializer import AgentReinitializer
from sandfleet.claimer.model.claim_patches import add_image
from sandfleet.claimer.model.failures import names_another_image
from sandfleet.claimer.model.lifetime_patches import extend_patch
from sandfleet.claimer.model.pause_requests import pause_request_patch, resume_request_patch, retain_patch
from sandfleet.claimer.model.pause_waits import has_paused, has_resumed, overtaken
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.model.waking import wake_patch
from sandfleet.claimer.operations.pause_driver import PauseDriver
from sandfleet.claimer.state.owners import Owners
from sandfleet.claimer.state.pools import Pools
from sandfleet.claimer.state.presenter import SandboxPresenter
from sandfleet.claimer.state.sandbox_finder import SandboxFinder
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.claimer.state.sandbox_writer import SandboxWriter
from sandfleet.kube import HUB, Forbidden, Json, Key, Rejected
from sandfleet.messages.actors import TRAFFIC, Actor
from sandfleet.messages.base import format_time
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.internal import WakeNeed
from sandfleet.messages.replies import GetReply, PauseMode, Reply, SandboxInfo, State
from sandfleet.messages.requests import (
    ExtendRequest,
    GetRequest,
    PauseRequest,
    ResumeRequest,
    RetainRequest,
    UpdateRequest,
)
from sandfleet.resources import names
from sandfleet.resources.sandboxes.pauses import new_pause_id
from sandfleet.resources.sandboxes.readiness import why_not_ready
from sandfleet.resources.sandboxes.sandbox import START_FAILED
from sandfleet.resources.sandboxes.traces import with_trace
from sandfleet.runtime.audit.callers import current_actor
from sandfleet.runtime.tasks import wait_for_event
from sandfleet.runtime.telemetry.event_stream import Events

WRITE_ATTEMPTS = 10

PendingReply = Callable[[], Awaitable[Reply]]
"""The part of a request that only waits."""


@dataclass(frozen=True)
class LifecycleOperations:
    """The verbs that change a sandbox without ending it."""

    get: Callable[[str, GetRequest], Awaitable[GetReply]]
    index: SandboxIndex
    finder: SandboxFinder
    writer: SandboxWriter
    presenter: SandboxPresenter
    owners: Owners
    pools: Pools
    reinitializer: AgentReinitializer
    driver: PauseDriver
    events: Events
    now: Callable[[], float]

    async def extend(self, owner: str, request: ExtendRequest) -> GetReply:
        policy, seconds = self.owners.policy(owner), request.lifetime_seconds
        sandbox, changed = await self.change(
            await self.target(owner, request),
            lambda sandbox, _: extend_patch(sandbox, policy, seconds, self.now(), shorten=request.shorten),
        )
        if changed:
            self.emit("extended", sandbox, _timers(sandbox))
        return self.reply(sandbox)

    async def retain(self, owner: str, request: RetainRequest) -> GetReply:
        policy, seconds = self.owners.policy(owner), math.ceil(request.paused_retention_seconds)
        sandbox, changed = await self.change(
            await self.target(owner, request),
            lambda sandbox, _: retain_patch(sandbox, policy, seconds, self.now()),
        )
        if changed:
            self.emit("extended", sandbox, f"is kept for {seconds} s after a pause, and {_timers(sandbox)}")
        return self.reply(sandbox)

    async def pause(self, owner: str, request: PauseRequest) -> GetReply | PendingReply:
        policy = self.owners.policy(owner)
        sandbox, changed = await self.change(
            await self.target(owner, request),
            lambda sandbox, _: pause_request_patch(sandbox, policy, request, new_pause_id(), self.now()),
        )
        if changed:
            pausing = "is to pause, and " if sandbox.paused else ""
            self.emit("pause_requested", sandbox, pausing + _timers(sandbox))
        if request.after_seconds is not None:
            return self.reply(sandbox)
        return partial(
            self._wait, sandbox, partial(has_paused, sandbox.active_pause), request.timeout_seconds
        )

    async def resume(self, owner: str, request: ResumeRequest) -> PendingReply:
        policy = self.owners.policy(owner)
        sandbox, changed = await self.change(
            await self.target(owner, request),
            lambda sandbox, _: resume_request_patch(sandbox, policy, request, self.now()),
        )
        if changed:
            self.emit("resume_requested", sandbox, f"is to run, and {_timers(sandbox)}")
        return partial(self._wait, sandbox, self.has_resumed, request.timeout_seconds)

    async def wake(self, target: CachedSandbox, need: WakeNeed) -> CachedSandbox:
        """A resume for a request that a gateway holds. It does not wait."""
        policy = self.owners.policy(target.owner or "")
        sandbox, changed = await self.change(
            target, lambda sandbox, _: wake_patch(sandbox, policy, need, self.now()), TRAFFIC
        )
        if changed:
            self.emit("wake_requested", sandbox, f"is to run for a request, and {_timers(sandbox)}")
        return sandbox

    async def update(self, owner: str, request: UpdateRequest) -> PendingReply:
        before, image = await self.target(owner, request), request.image
        if before.holder and image not in (before.holder.first_image, *before.images[:1]):
            pool = await self.pools.find(Key(HUB, before.home_namespace, before.pool), owner)
            await self.pools.check_image(pool, image)
        sandbox, changed = await self.change(before, partial(_image_patch, image))
        if changed:
            self.emit("update_requested", sandbox, f"is to run {image}")
        is_done = partial(_runs_image, image, before if changed else None)
        return partial(self._wait, sandbox, is_done, request.timeout_seconds)

    def has_resumed(self, sandbox: CachedSandbox, now: float) -> bool:
        return has_resumed(sandbox, now) and (sandbox.pause is None or self.driver.has_thawed(sandbox))

    async def target(self, owner: str, request: GetRequest) -> CachedSandbox:
        info = (await self.get(owner, request)).sandbox
        sandbox = await self.finder.find(owner, info.id)
        if not isinstance(sandbox, CachedSandbox):
            raise _has_ended(info)
        return sandbox

    async def change(
        self,
        target: CachedSandbox,
        patch_for: Callable[[CachedSandbox, Json], Json],
        actor: Actor | None = None,
    ) -> tuple[CachedSandbox, bool]:
        """Reads first, because a cache that lags could make a needed write look needless."""
        actor = actor or current_actor.get()
        for _ in range(WRITE_ATTEMPTS):
            whole = await self.index.cache.get_live_json(target.key)
            sandbox = await self.still_usable(target)
            if sandbox.in_setup:
                raise SandfleetError(
                    Code.WRONG_STATE, f"sandbox {sandbox.id} has not been handed out yet", retryable=True
                )
            if whole is None or int(whole["metadata"]["resourceVersion"]) != sandbox.version:
                continue
            if not (patch := patch_for(sandbox, whole)):
                return sandbox, False
            patch = with_trace(patch, sandbox, self.now())
            try:
                if written := await self.writer.write(sandbox.key, sandbox.version, patch, actor):
                    return written, True
            except (Rejected, Forbidden) as error:
                code = Code.INVALID if isinstance(error, Rejected) else Code.FORBIDDEN
                raise SandfleetError(code, f"Kubernetes refused the change: {error}") from error
        raise SandfleetError(Code.UNAVAILABLE, f"sandbox {target.id} keeps being changed by somebody else")

    async def _wait(
        self, sandbox: CachedSandbox, is_done: Callable[[CachedSandbox, float], bool], seconds: float
    ) -> GetReply:
        give_up_at = time.monotonic() + seconds
        with self.index.changes.watching(sandbox.key) as changed:
            while seconds and not is_done(sandbox := await self.still_usable(sandbox), self.now()):
                if not await wait_for_event(changed, give_up_at - time.monotonic()):
                    await self.index.cache.get_live_json(sandbox.key)
                    if is_done(sandbox := await self.still_usable(sandbox), self.now()):
                        break
                    why = self.driver.problem_of(sandbox) or _why_waiting(sandbox)
                    raise SandfleetError(
                        Code.TIMEOUT, f"sandbox {sandbox.id} is still changing after {seconds:g} s: {why}"
                    )
                changed.clear()
        if seconds:
            await self.reinitializer.ensure(sandbox, give_up_at - time.monotonic())
        return self.reply(sandbox)

    async def still_usable(self, known: CachedSandbox) -> CachedSandbox:
        sandbox, now = self.index.by_id.first(known.id), self.now()
        if sandbox and sandbox.holder and sandbox.state(now) is not State.ENDED:
            return sandbox
        noted = await self.finder.ending(known.owner, known.id)
        raise _has_ended(noted or (sandbox or known).ending(now, "deleted"))

    def reply(self, sandbox: CachedSandbox) -> GetReply:
        return GetReply(sandbox=self.presenter.describe(sandbox))

    def emit(self, kind: str, sandbox: CachedSandbox, what: str) -> None:
        self.events.emit(kind, f"{sandbox.key.name} {what}", **sandbox.about())


def _why_waiting(sandbox: CachedSandbox) -> str:
    if not sandbox.paused:
        return why_not_ready(sandbox)
    return "its Pod has not stopped yet" if sandbox.phase == "Paused" else "its files are still being saved"


def _image_patch(image: str, sandbox: CachedSandbox, whole: Json) -> Json:
    """Saved files are changes to the image on which they were made."""
    if not (patch := add_image({}, whole, image)):
        return patch
    pause = sandbox.active_pause
    if pause.mode is not PauseMode.VOLUMES if pause else sandbox.paused and sandbox.saves_on_pause:
        message = f"sandbox {sandbox.id} is paused with files that a new image would lose; resume it first"
        raise SandfleetError(Code.WRONG_STATE, message)
    if sandbox.saved:
        patch["metadata"]["annotations"][names.SAVED_STATE_ANNOTATION] = None
    return patch


def _runs_image(image: str, before: CachedSandbox | None, sandbox: CachedSandbox, now: float) -> bool:
    """A paused one counts, since it will start with that image. The old image's trouble may linger."""
    if sandbox.images[:1] != (image,):
        raise overtaken(sandbox, "given another image")
    is_old = (before and sandbox.message == before.message) or names_another_image(sandbox.message, image)
    if sandbox.reason == START_FAILED and not is_old:
        raise SandfleetError(
            Code.SETUP_FAILED,
            f"sandbox {sandbox.id} does not start with {image}, and keeps it until the next update: "
            f"{sandbox.message}",
        )
    return sandbox.state(now) in (State.RUNNING, State.PAUSED)


def _timers(sandbox: CachedSandbox) -> str:
    timers = (("pauses", sandbox.pause_at), ("expires", sandbox.shutdown_at))
    return " and ".join(f"{verb} at {format_time(at)}" for verb, at in timers if at) or "never expires"


def _has_ended(info: SandboxInfo) -> SandfleetError:
    if info.state == State.UNREACHABLE:
        return SandfleetError(Code.UNAVAILABLE, f"the cluster of sandbox {info.id} does not answer")
    return SandfleetError(Code.WRONG_STATE, f"sandbox {info.id} has ended ({info.reason})")
