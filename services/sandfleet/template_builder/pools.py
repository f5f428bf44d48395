"""Makes the pools of templates and of their builds."""

import contextlib

from sandfleet.kube import HUB, Conflict, Forbidden, Json, Key, Rejected, clock
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources import names
from sandfleet.resources.sandboxes.autoscaling import default_autoscaler
from sandfleet.resources.schemas.template_models import Environment
from sandfleet.resources.templates.objects import BuildSummary
from sandfleet.runtime.signals import KeyedLocks
from sandfleet.template_builder.firewall import FirewallAdmission
from sandfleet.template_builder.pool_spec import new_pool
from sandfleet.template_builder.state import State


class Pools:
    def __init__(self, state: State) -> None:
        self._state = state
        self.firewall = FirewallAdmission(state)
        self.locks: KeyedLocks[Key] = KeyedLocks()
        """A pool is made and removed under its lock."""
        self.wanted_at: dict[Key, float] = {}
        """A pool is not removed soon after this, so that its build has time to name it."""

    async def ensure(self, build: BuildSummary, environment: Environment, *, autoscaled: bool = False) -> str:
        """Returns the name of the pool with the build's owner and sizes. A result's pool is `autoscaled`.

        Raises `SandfleetError` for what the owner's policy refuses, or a retryable one.
        """
        state, namespace = self._state, build.key.namespace
        state.check_access(build.owner, namespace)
        policy = state.policy(build.owner, namespace)
        policy.check_sizes(build.cpu_count, build.memory_mb)
        policy.check_image(environment)
        wanted = new_pool(build, environment, policy)
        if await self.firewall.admits(namespace, wanted["spec"]["template"]["spec"], policy):
            wanted["spec"]["firewall"] = {}
        key = Key.of(HUB, wanted)
        async with self.locks[key]:
            stored = await state.pools.get_live_json(key) or await self._create(wanted)
            pool = state.pools.apply_response(HUB, stored)
            self.wanted_at[key] = clock.now()
        if pool.deleting:
            raise SandfleetError(Code.UNAVAILABLE, f"the pool {key.name} is still being deleted")
        if not pool.is_built or pool.spec["owner"] != build.owner:
            raise SandfleetError(Code.CONFLICT, f"another SandboxSet has the name {key.name}")
        if autoscaled:
            with contextlib.suppress(Conflict):
                await state.hub.create(names.POOL_AUTOSCALERS, default_autoscaler(stored))
        return key.name

    async def _create(self, pool: Json) -> Json:
        try:
            return await self._state.hub.create(names.SANDBOX_SETS, pool)
        except (Forbidden, Rejected) as error:
            raise SandfleetError(Code.FORBIDDEN, f"the cluster refuses its pool: {error}") from None
