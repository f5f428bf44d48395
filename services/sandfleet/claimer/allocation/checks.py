"""Whether a claim may have a sandbox, and whether it still wants one."""

import asyncio
import contextlib
import re
from dataclasses import dataclass

from sandfleet.bus import Bus, BusError, NoResponders
from sandfleet.claimer.agent_setup.initializer import AgentInitializer
from sandfleet.claimer.model.idling import check_idle_pause
from sandfleet.claimer.model.pause_terms import refuse_pauses
from sandfleet.claimer.model.record import CANCELLED
from sandfleet.claimer.model.request import ResolvedOptions, SubmittedClaim, claim_defaults, resolve_options
from sandfleet.claimer.network.policies.selection import TrafficPolicies
from sandfleet.claimer.secrets.headers import SecretHeaders
from sandfleet.claimer.state.nats_clock import NatsClock
from sandfleet.claimer.state.owners import Owners
from sandfleet.claimer.state.pools import Pools
from sandfleet.claimer.state.quota import Quota
from sandfleet.claimer.state.recent_releases import RecentReleases
from sandfleet.claimer.state.record_store import RecordStore
from sandfleet.claimer.state.unstored import UnstoredReleases
from sandfleet.messages import subjects
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.sandboxes.features import agent_of
from sandfleet.resources.sandboxes.pauses import most_kept
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.resources.sandboxes.templates import InvalidSpec, agent_container

# A claim that is quicker, as a warm one is, is spared the question whether its caller lives.
QUICK_SECONDS = 1
# An e2b-api that lives may be reconnecting to NATS.
ASKS = 4
ASK_SECONDS = 1
_E2B_CLAIM = re.compile(rf"{subjects.E2B_REPLICA_CLAIM_PREFIX}([0-9a-f]+)-")


@dataclass(frozen=True)
class ClaimChecks:
    """Checks a claim against its owner's policy, its pool, and releases that its record does not show."""

    owners: Owners
    pools: Pools
    agents: AgentInitializer
    quota: Quota
    records: RecordStore
    unstored: UnstoredReleases
    recent: RecentReleases
    bus: Bus
    nats_clock: NatsClock
    secrets: SecretHeaders
    policies: TrafficPolicies

    async def find_pool(self, claim: SubmittedClaim) -> tuple[Pool, ResolvedOptions]:
        """The hub's pool and the claim's options."""
        policy, request = self.owners.policy(claim.owner), claim.request
        # First, so that an owner learns nothing of the pools in other namespaces.
        policy.check_namespace(claim.owner, request.namespace)
        pool = await self.pools.find(claim.pool_key, claim.owner)
        self.pools.check_sandboxes_valid(pool)
        spec = pool.spec
        if request.snapshot and "templateRef" in spec:  # Its preparation decides whether stock will do.
            with contextlib.suppress(InvalidSpec):
                spec = spec | (await self.pools.template(pool)).fields
        return pool, resolve_options(claim, claim_defaults(pool.spec), policy, spec)

    async def check(self, claim: SubmittedClaim, pool: Pool, options: ResolvedOptions) -> None:
        """Raises `SandfleetError` before any sandbox is spent."""
        request = claim.request
        if request.image:
            await self.pools.check_image(pool, request.image)
        await self.agents.check(pool, request)
        await self.secrets.check(claim.owner, request.network, claim.inheritance)
        if options.idle_seconds:
            check_idle_pause(request, pool.spec.get("claimDefaults", {}), await self.pools.features(pool))
        self.quota.check(claim.key, options.policy.max_sandboxes)
        if (options.needs_volumes or options.pause_mode) and "template" in (spec := pool.spec):
            agent = agent_of(spec)
            most = most_kept(None if agent is None else agent_container(spec["template"], agent), {})
            about, has_volumes = f"pool {pool.key.name}", bool(spec.get("volumeClaimTemplates"))
            if refusal := refuse_pauses(request, options, about, most, has_volumes):
                raise refusal

    def options(self, claim: SubmittedClaim) -> ResolvedOptions:
        """For a claim that has an intent already, and whose pool may have gone since."""
        pool = self.pools.cache.get(claim.pool_key)
        spec = pool.spec if pool else {}
        return resolve_options(claim, claim_defaults(spec), self.owners.policy(claim.owner), spec)

    async def released(self, claim: SubmittedClaim, *, has_record: bool = True) -> SandfleetError | None:
        """The error for a claim that was released in a way that its record does not show."""
        owner, batch, submitted_at = claim.owner, claim.request.batch, claim.submitted_at
        outlived_its_sandbox = not has_record and self.recent.covers(claim)
        if outlived_its_sandbox or self.unstored.covers(owner, "claim", claim.key.id, submitted_at):
            return SandfleetError(Code.CANCELLED, CANCELLED.message)
        if batch and (
            self.unstored.covers(owner, "batch", batch, submitted_at)
            or await self.records.batch_released_since(owner, batch, submitted_at)
        ):
            return SandfleetError(
                Code.CANCELLED, f"batch {batch} was released before this claim got a sandbox"
            )
        return None

    async def still_wanted(self, claim: SubmittedClaim) -> None:
        """Raises `cancelled` after a release, which may have come before the lock and so not have seen it.

        So too if the claim's e2b-api has died, since the SDK repeats that create on another replica.
        """
        if error := await self.released(claim):
            raise error
        named = _E2B_CLAIM.match(claim.key.id)
        if not named or self.nats_clock.now() - claim.submitted_at < QUICK_SECONDS:
            return
        with contextlib.suppress(BusError):  # Silence is no proof that it has gone.
            for _ in range(ASKS):
                with contextlib.suppress(NoResponders):
                    await self.bus.request(f"{subjects.E2B_REPLICAS}.{named[1]}", timeout=ASK_SECONDS)
                    return
                await asyncio.sleep(ASK_SECONDS)
            raise SandfleetError(Code.CANCELLED, "the e2b-api that made this claim has gone")
