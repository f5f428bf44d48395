"""One try at runtime init and the volume mounts. Any number may run, here and on other claimers."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from sandfleet.claimer.agent_setup import env_secret, volumes
from sandfleet.claimer.metrics import timed
from sandfleet.claimer.model.agent_plan import SetupProblem, lacking, needed_features
from sandfleet.claimer.model.policy import matches_any
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.state.pools import Pools
from sandfleet.envd.caller import AgentConnection, AgentError, AgentRefused, AgentUnavailable
from sandfleet.envd.messages import Init, Mount
from sandfleet.envd.preparation import Stage
from sandfleet.kube import HUB, Kube
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import ClaimMetrics
from sandfleet.messages.requests import ClaimRequest, VolumeMount
from sandfleet.resources.keys.agent_keys import AgentKeys
from sandfleet.resources.keys.secret_access import NamespacedSecrets
from sandfleet.resources.keys.signing import Keyring
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.runtime.backoff import backoff_seconds
from sandfleet.runtime.sandboxes.pod_dialer import PodDialer

FIRST_PAUSE_SECONDS = 0.02
LONGEST_PAUSE_SECONDS = 0.5
# A claim holds one of its cluster's turns to lock for this long, if its sandbox's agent is silent.
PROBE_SECONDS = 0.25


def pause_after(tries: int) -> float:
    return backoff_seconds(tries, first=FIRST_PAUSE_SECONDS, longest=LONGEST_PAUSE_SECONDS)


@dataclass(frozen=True)
class AgentInitializer:
    """Gives a sandbox's agent its token, its variables and its volumes."""

    kube: Callable[[str], Kube]
    system_namespace: str
    tokens: Keyring
    pools: Pools
    keys: AgentKeys
    secrets: NamespacedSecrets
    dialer: PodDialer

    async def check(self, pool: Pool, request: ClaimRequest) -> None:
        """Before a sandbox is spent."""
        if needed_features(request) and (problem := lacking(request, await self.pools.features(pool))):
            raise SandfleetError(Code.INVALID, problem + pool.why_no_firewall)
        for wanted in request.dynamic_volumes_mount:
            if not matches_any(wanted.pv_name, pool.spec.get("allowedVolumes", ())):
                raise SandfleetError(
                    Code.FORBIDDEN,
                    f"volume {wanted.pv_name} is not among the allowedVolumes of pool {pool.key.name}",
                )
            try:
                await self._mount_for(wanted, pool.home_namespace)
            except SetupProblem as problem:
                code = Code.FORBIDDEN if isinstance(problem, volumes.VolumeClosed) else Code.INVALID
                raise SandfleetError(code, f"dynamicVolumesMount: {problem}") from problem

    async def keep_variables(self, sandbox: CachedSandbox, given: dict[str, str]) -> dict[str, str]:
        """Returns the sandbox's variables. Without any, it costs no call."""
        if not (sandbox.agent_plan and sandbox.agent_plan.has_variables):
            return {}
        return await env_secret.keep(self.kube(sandbox.key.cluster), self.secrets, sandbox, given)

    async def probe(self, sandbox: CachedSandbox, stack: contextlib.AsyncExitStack) -> AgentConnection | None:
        """A connection that lasts with `stack`, if the agent answers at once and is fit for any init."""
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                agent = await stack.enter_async_context(self.dialer.agent(sandbox))
        except (AgentError, TimeoutError):
            return None
        found = agent.identity
        return (
            agent
            if found.snapshots and not found.initialised and found.stage in ("", Stage.PREPARED)
            else None
        )

    async def init(
        self, sandbox: CachedSandbox, variables: dict[str, str], probed: AgentConnection | None
    ) -> None:
        """For a sandbox that is handed over, has no mounts, and whose `variables` are stored."""
        try:
            async with contextlib.nullcontext(probed) if probed else self.dialer.agent(sandbox) as agent:
                if not agent.identity.initialised:
                    await agent.init(await self.keys.signer(), self._init_for(sandbox, variables))
        except AgentRefused as error:
            raise SetupProblem(str(error)) from error

    async def run(
        self,
        sandbox: CachedSandbox,
        given: dict[str, str],
        metrics: ClaimMetrics,
        boot: str | None = None,
        *,
        must_save: bool = False,
        before_init: Callable[[CachedSandbox], Awaitable[None]] | None = None,
    ) -> bool:
        """Whether the agent had no token yet. After `AgentUnavailable` or `KubeError`, try again.

        With a `boot`, an agent that has restarted since counts as unavailable.
        """
        assert sandbox.agent_plan
        try:
            async with contextlib.AsyncExitStack() as connection:
                with timed(metrics, "init_runtime_seconds"):
                    agent = await connection.enter_async_context(self.dialer.agent(sandbox))
                    if boot not in (None, agent.identity.boot):
                        raise AgentUnavailable("its container restarted after the restore")
                    if sandbox.in_setup and sandbox.idle_seconds and not agent.identity.snapshots:
                        raise SetupProblem("pauseWhenIdleSeconds: its agent is of a release that lacks this")
                    if must_save and not agent.identity.snapshots:
                        raise SetupProblem("pauseOnExpiry: its agent is of a release that cannot save files")
                    # In setup it is sent regardless, since only its answer shows whose token the agent has.
                    if sandbox.in_setup or not agent.identity.initialised:
                        if before_init:
                            await before_init(sandbox)
                        init = self._init_for(sandbox, await self.keep_variables(sandbox, given))
                        await agent.init(await self.keys.signer(), init)
                for wanted in sandbox.agent_plan.mounts:
                    with timed(metrics, "volume_mount_seconds"):
                        mount = await self._mount_for(wanted, sandbox.home_namespace)
                        await agent.mount(await self.keys.signer(), mount)
                return not agent.identity.initialised
        except AgentRefused as error:
            raise SetupProblem(str(error)) from error

    async def _mount_for(self, wanted: VolumeMount, namespace: str) -> Mount:
        return await volumes.mount_for(self.kube(HUB), self.system_namespace, wanted, namespace)

    def _init_for(self, sandbox: CachedSandbox, variables: dict[str, str]) -> Init:
        assert sandbox.holder
        key_id = sandbox.holder.lock.key_id
        return Init(
            sandboxId=sandbox.id,
            accessToken=self.tokens.token(sandbox.id, key_id),
            trafficToken=self.tokens.preview_token(sandbox.id, key_id),
            envVars=variables,
        )
