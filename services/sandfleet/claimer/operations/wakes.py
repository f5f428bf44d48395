"""Resumes the sandboxes for which gateways hold requests."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

import structlog
from nats.aio.msg import Msg
from pydantic import ValidationError

from sandfleet import tracing
from sandfleet.bus import Bus, BusError
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.model.waking import has_failed, why_wait
from sandfleet.claimer.operations.lifecycle import LifecycleOperations
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.kube import KubeError
from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.internal import WAKE_ROUND_SECONDS, WakeNeed, WakeReply
from sandfleet.resources.sandboxes.readiness import why_not_ready
from sandfleet.runtime.tasks import Spawn, wait_for_event

log = structlog.get_logger()


@dataclass(frozen=True)
class Wakes:
    """Each question gets one round of waiting. All else is on the Sandbox, so any replica takes the next."""

    bus: Bus
    spawn: Spawn
    index: SandboxIndex
    lifecycle: LifecycleOperations
    now: Callable[[], float]

    def answer_gateway(self, message: Msg) -> None:
        with contextlib.suppress(ValidationError):
            self.spawn(self._answer(WakeNeed.model_validate_json(message.data), message.reply))

    async def _answer(self, need: WakeNeed, reply_to: str) -> None:
        reply = WakeReply(waits_for="the claimer does not see it")
        try:
            if sandbox := self.index.by_id.first(need.sandbox):
                with tracing.span("wake", kind="server") as span:
                    span.describe(sandbox=sandbox.id, owner=sandbox.owner)
                    reply.waits_for = await self._follow(sandbox, need)
        except SandfleetError as error:
            is_final = not error.retryable or self._has_failed(need)
            reply = WakeReply(error=error.info) if is_final else WakeReply(waits_for=error.message)
        except (KubeError, BusError) as error:
            reply.waits_for = str(error)
        except Exception:  # One bad sandbox must not stop the claimer.
            log.exception("a wake failed unexpectedly", sandbox=need.sandbox)
            reply.waits_for = "the claimer has met an internal error"
        reply.has_begun = need.has_begun
        await self.bus.publish_best_effort(reply_to, reply.encode())

    async def _follow(self, sandbox: CachedSandbox, need: WakeNeed) -> str | None:
        """None once it runs, or what it waits for when the round is over."""
        give_up_at = time.monotonic() + WAKE_ROUND_SECONDS
        with self.index.changes.watching(sandbox.key) as changed:
            sandbox = await self.lifecycle.wake(sandbox, need)
            while True:
                need.has_begun |= not sandbox.paused
                if sandbox.paused and not has_failed(sandbox, need):
                    waits_for = why_wait(sandbox, need)
                elif self.lifecycle.has_resumed(sandbox, self.now()):
                    return None
                else:
                    waits_for = self.lifecycle.driver.problem_of(sandbox) or why_not_ready(sandbox)
                left = give_up_at - time.monotonic()
                if waits_for is None and left > 0:
                    sandbox = await self.lifecycle.wake(sandbox, need)
                elif left > 0 and await wait_for_event(changed, left):
                    changed.clear()
                    sandbox = await self.lifecycle.still_usable(sandbox)
                else:
                    return waits_for or "it was paused again"

    def _has_failed(self, need: WakeNeed) -> bool:
        sandbox = self.index.by_id.first(need.sandbox)
        return sandbox is not None and has_failed(sandbox, need)
