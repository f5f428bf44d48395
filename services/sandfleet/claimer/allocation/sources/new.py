"""The source that creates a sandbox for one claim, for `createOnNoStock`."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from sandfleet.bus import BusError
from sandfleet.claimer.allocation.claim_run import ClaimRun
from sandfleet.claimer.model.claim_patches import safety_shutdown_time
from sandfleet.claimer.model.claim_state import Candidate
from sandfleet.claimer.model.failures import too_many_creates
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.scheduling.rate_limit import FairRateLimiter
from sandfleet.claimer.state.clusters import ClusterSelection
from sandfleet.claimer.state.owners import Owners
from sandfleet.claimer.state.pools import Pools
from sandfleet.claimer.state.quota import Quota
from sandfleet.kube import Conflict, Forbidden, Key, Kube, KubeError, NotFound, Rejected
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.requests import ClaimRequest
from sandfleet.resources import names
from sandfleet.resources.sandboxes.network_rules import stored_form
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.resources.sandboxes.templates import (
    InvalidSpec,
    images_of,
    sandbox_from,
    warm_sandbox_name,
    with_image,
)
from sandfleet.runtime.caching.cache import Cache

CREATES_AT_ONCE = 8


@dataclass(frozen=True)
class NewSource:
    """Stores a name in the record, and then creates an unowned sandbox that expires unless it is locked."""

    kube: Callable[[str], Kube]
    cache: Cache[CachedSandbox]
    pools: Pools
    clusters: ClusterSelection
    owners: Owners
    quota: Quota
    rate_limiter: FairRateLimiter
    _creates: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(CREATES_AT_ONCE))

    async def acquire(self, run: ClaimRun) -> None:
        key = run.record.cold_key
        if key is None:
            await self._choose_name(run)
        elif not (pool := self.pools.cache.get(key._replace(name=run.claim.request.pool))):
            await run.save(run.record.abandoning())
        else:
            sandbox = await self._get_or_create(run, pool, key)
            if sandbox and not sandbox.locked:
                run.seen.candidate = Candidate(sandbox, "create")
                return
            # If it is locked for this claim, another claimer did that, and has changed the record.
            if not (sandbox and sandbox.holder and sandbox.holder.claim == run.claim.key):
                raise SandfleetError(Code.SETUP_FAILED, f"the new sandbox {key.name} was deleted or taken")
        run.read_again()

    async def clean_up(self, run: ClaimRun) -> None:
        """Also what a claimer that has died created. This only saves waiting for its shutdownTime."""
        for key in filter(None, {*run.created, run.record.cold_key}):
            if not ((sandbox := self.cache.get(key)) and sandbox.locked):
                await self._delete_unless_locked(key)
                with contextlib.suppress(BusError):
                    await self.quota.withdraw(
                        run.claim.key, self.owners.policy(run.claim.owner).max_sandboxes, key
                    )

    async def _choose_name(self, run: ClaimRun) -> None:
        """Only once the rate limit grants that. Until then the claim queues for warm stock too."""
        run.reserve_wait_slot()
        if run.create_grant is None:
            run.create_grant = run.held.enter_context(
                self.rate_limiter.queueing(run.claim.owner, run.wake.set)
            )
            run.is_queued_to_create = True
        pool = self.pools.first_writable(run.claim.pool_key, self.clusters.asked_for(run.claim.request))
        if pool and run.create_grant.granted:
            await run.save(run.record.creating(pool.key._replace(name=warm_sandbox_name(pool.key.name))))
            run.create_grant, run.is_queued_to_create = None, False

    async def _get_or_create(self, run: ClaimRun, pool: Pool, key: Key) -> CachedSandbox | None:
        run.reserve_wait_slot()
        if self.cache.get(key) is None and key not in run.created:
            await self.quota.admit(run.claim.key, run.options.policy.max_sandboxes, key)
            async with self._creates:
                if run.now() > run.record.deadline:
                    raise too_many_creates()
                await self._create(pool, key, run.claim.request, run.record.deadline)
        if key not in run.created:
            run.created += (key,)
        return self.cache.get(key)

    async def _create(self, pool: Pool, key: Key, request: ClaimRequest, deadline: float) -> None:
        try:
            template = await self.pools.template(pool)
            obj = sandbox_from(template, key.namespace, pool.key.name, key.name, pool.home_namespace)
            obj["spec"]["shutdownTime"] = safety_shutdown_time(deadline)
            if request.snapshot:  # Before the lock, so that its pool's files are not restored into it.
                obj["metadata"]["annotations"][names.SNAPSHOT_ANNOTATION] = request.snapshot
            if request.network:  # So that its Pod never runs under its pool's defaults.
                obj["metadata"]["annotations"][names.NETWORK_ANNOTATION] = stored_form(request.network)
            if image := request.image:
                obj["spec"]["template"] = with_image(template.pod, image)
                obj["metadata"]["annotations"][names.FIRST_IMAGE_ANNOTATION] = images_of(template.pod)[0]
            self.cache.apply_response(key.cluster, await self.kube(key.cluster).create(names.SANDBOXES, obj))
        except Conflict:
            await self.cache.get_live_json(key)
        except (InvalidSpec, Rejected, Forbidden, NotFound) as error:
            raise SandfleetError(Code.SETUP_FAILED, f"cannot create a sandbox: {error}") from error

    async def _delete_unless_locked(self, key: Key) -> None:
        with contextlib.suppress(KubeError):
            for _ in range(3):  # Its status may be changing as it starts.
                sandbox = self.cache.get(key)
                if sandbox is None or sandbox.locked or sandbox.deleting or await self.cache.remove(sandbox):
                    return
