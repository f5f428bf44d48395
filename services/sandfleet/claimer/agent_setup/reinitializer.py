"""Sets an agent up again after a resume or a restart, since it keeps its init in memory only."""

import asyncio
import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import structlog
from nats.aio.msg import Msg
from pydantic import ValidationError

from sandfleet.bus import Bus
from sandfleet.claimer.agent_setup.initializer import AgentInitializer, pause_after
from sandfleet.claimer.model.agent_plan import SetupProblem
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.egress.caller import FirewallError, FirewallRefused
from sandfleet.envd.caller import AgentUnavailable
from sandfleet.envd.tunnel import TUNNEL_PATH
from sandfleet.kube import KubeError
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.internal import InitNeed, InitReply
from sandfleet.messages.replies import ClaimMetrics, State
from sandfleet.runtime.tasks import Spawn
from sandfleet.runtime.telemetry.event_stream import Events

TRYING_SECONDS = 60
AT_ONCE_PER_OWNER = 16

log = structlog.get_logger()


@dataclass(eq=False)
class AgentReinitializer:
    """It starts when a Sandbox turns ready. A restart may be too quick for that to show, and this may
    give up, so a gateway that meets an agent without a token asks for it too."""

    bus: Bus
    events: Events
    spawn: Spawn
    index: SandboxIndex
    initializer: AgentInitializer
    push_rules: Callable[[CachedSandbox], Awaitable[None]]
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self._under_way: dict[str, asyncio.Task[SandfleetError | None]] = {}
        self._turns: defaultdict[str | None, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(AT_ONCE_PER_OWNER)
        )

    async def ensure(self, sandbox: CachedSandbox, seconds: float) -> None:
        """Waits for at most `seconds`, while the work goes on."""
        if not _is_to_be_restored(sandbox, self.now()):
            return
        done, _ = await asyncio.wait([self._start(sandbox)], timeout=seconds)
        if not done:
            raise SandfleetError(Code.TIMEOUT, f"sandbox {sandbox.id} runs, but its agent is not set up yet")
        if failure := done.pop().result():
            raise SandfleetError(failure.code, failure.message)

    def answer_gateway(self, message: Msg) -> None:
        with contextlib.suppress(ValidationError):
            self.spawn(self._answer(InitNeed.model_validate_json(message.data), message.reply))

    async def _answer(self, need: InitNeed, reply_to: str) -> None:
        reply, sandbox = InitReply(), self.index.by_id.first(need.sandbox)
        try:
            if need.ticket_for is None:
                await self._initialise(sandbox)
            else:
                reply.ticket = await self._ticket(sandbox, need.ticket_for)
        except SandfleetError as error:
            reply.error = error.info
        await self.bus.publish_best_effort(reply_to, reply.encode())

    async def _initialise(self, sandbox: CachedSandbox | None) -> None:
        if sandbox and sandbox.holder and sandbox.runs_agent and not sandbox.agent_plan:
            raise SandfleetError(Code.FORBIDDEN, "it was claimed with skipInitRuntime")
        if sandbox is None or not _is_to_be_restored(sandbox, self.now()):
            raise SandfleetError(Code.UNAVAILABLE, "the claimer does not see it as running")
        await self.ensure(sandbox, TRYING_SECONDS)

    async def _ticket(self, sandbox: CachedSandbox | None, boot: str) -> str:
        if sandbox is None or not sandbox.pod_uid:
            raise SandfleetError(Code.UNAVAILABLE, "the claimer does not see it as running")
        try:
            signer = await self.initializer.keys.signer()
        except KubeError as error:
            raise SandfleetError(Code.UNAVAILABLE, "the claimer cannot read the agent keys") from error
        return signer.sign(TUNNEL_PATH, sandbox.pod_uid, boot.encode())

    def on_sandbox_change(self, old: CachedSandbox | None, new: CachedSandbox | None) -> None:
        if new and _is_to_be_restored(new, self.now()) and (old is None or _run_of(old) != _run_of(new)):
            self._start(new)

    def _start(self, sandbox: CachedSandbox) -> asyncio.Task[SandfleetError | None]:
        if sandbox.id not in self._under_way:
            self._under_way[sandbox.id] = self.spawn(self._restore(sandbox))
        return self._under_way[sandbox.id]

    async def _restore(self, sandbox: CachedSandbox) -> SandfleetError | None:
        try:
            await self._keep_trying(sandbox.id)
        except Exception as error:  # Unexpected ones too: one bad sandbox must not stop the claimer.
            is_passing = isinstance(error, AgentUnavailable | KubeError)
            if not is_passing and not isinstance(error, SetupProblem):
                log.exception("setting up an agent failed unexpectedly", sandbox=sandbox.id)
            code = Code.TIMEOUT if is_passing else Code.SETUP_FAILED
            message = f"the agent of {sandbox.key.name} could not be set up again: {error}"
            self.events.emit("agent_restore_failed", message, reason=code, **sandbox.about())
            return SandfleetError(code, message)
        finally:
            del self._under_way[sandbox.id]
            if not self._under_way:
                self._turns.clear()
        return None

    async def _keep_trying(self, sandbox_id: str) -> None:
        give_up_at = time.monotonic() + TRYING_SECONDS
        for tries in itertools.count():
            sandbox = self.index.by_id.first(sandbox_id)
            if sandbox is None or not _is_to_be_restored(sandbox, self.now()):
                return
            try:
                async with self._turns[sandbox.owner]:
                    had_no_token = await self.initializer.run(
                        sandbox, {}, ClaimMetrics(), before_init=self._confine
                    )
            except (AgentUnavailable, KubeError):
                if time.monotonic() > give_up_at:
                    raise
                await asyncio.sleep(pause_after(tries))
                continue
            if had_no_token:
                message = f"the agent of {sandbox.key.name} was set up again"
                self.events.emit("agent_restored", message, **sandbox.about())
            if _run_of(self.index.by_id.first(sandbox_id) or sandbox) == _run_of(sandbox):
                return

    async def _confine(self, sandbox: CachedSandbox) -> None:
        """Its lock may have handed it over before its claim's push, and no command may run sooner (G14)."""
        try:
            if sandbox.firewall:
                await self.push_rules(sandbox)
        except FirewallRefused:
            pass  # It then allows nothing.
        except FirewallError as error:
            raise AgentUnavailable(f"its network rules are not in force: {error}") from error


def _is_to_be_restored(sandbox: CachedSandbox, now: float) -> bool:
    """Not before a resume is over, which may yet find that the container has lost its files."""
    is_settled = not sandbox.in_setup and sandbox.pause is None
    return bool(sandbox.agent_plan) and is_settled and sandbox.state(now) is State.RUNNING


def _run_of(sandbox: CachedSandbox) -> tuple[object, ...]:
    """Differs between one run of its agent and the next, as far as the Sandbox tells."""
    return (
        sandbox.pod_uid,
        sandbox.ready,
        sandbox.ready_changed_at,
        sandbox.outdated,
        sandbox.paused,
        sandbox.pause,
    )
