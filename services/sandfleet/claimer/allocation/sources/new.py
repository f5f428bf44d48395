"""Sandboxes that are created for one claim. Each is then locked like a member that is still starting."""

import asyncio
import contextlib

from sandfleet.claimer.model.claim_patches import safety_shutdown_time
from sandfleet.claimer.scheduling.rate_limit import FairRateLimiter
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.state.pools import Pools
from sandfleet.claimer.state.sandbox_index import Holdings
from sandfleet.kube import Conflict, Forbidden, Key, KubeError, NotFound, Rejected, clock
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources import names
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.resources.sandboxes.templates import InvalidSpec, images_of, sandbox_from, with_image
from sandfleet.runtime.runtime import Runtime

CREATES_AT_ONCE = 8


def too_many_creates() -> SandfleetError:
    return SandfleetError(Code.TIMEOUT, "too many sandboxes were being created to start this one in time")


class ColdStarts:
    def __init__(self, runtime: Runtime[ClaimerSettings], holdings: Holdings, pools: Pools) -> None:
        self._runtime = runtime
        self._cache = holdings.cache
        self._pools = pools
        self._creates = asyncio.Semaphore(CREATES_AT_ONCE)
        self.pacer = FairRateLimiter(runtime.settings.creates_per_second)

    async def create(self, pool: Pool, name: str, image: str | None, deadline: float) -> None:
        cluster, namespace, pool_name = pool.key
        async with self._creates:
            if clock.now() > deadline:
                raise too_many_creates()
            try:
                template = await self._pools.template(pool)
                obj = sandbox_from(template, namespace, pool_name, name, pool.home_namespace)
                obj["spec"]["shutdownTime"] = safety_shutdown_time(deadline)
                if image:
                    obj["spec"]["template"] = with_image(template.pod, image)
                    obj["metadata"]["annotations"][names.FIRST_IMAGE_ANNOTATION] = images_of(template.pod)[0]
                self._cache.apply_response(
                    cluster, await self._runtime.kube(cluster).create(names.SANDBOXES, obj)
                )
            except Conflict:
                await self._cache.get_live_json(Key(cluster, namespace, name))
            except (InvalidSpec, Rejected, Forbidden, NotFound) as error:
                raise SandfleetError(Code.SETUP_FAILED, f"cannot create a sandbox: {error}") from error

    async def discard(self, key: Key) -> None:
        """Saves waiting for its shutdownTime. One that has been locked is not ours to delete."""
        with contextlib.suppress(KubeError):
            for _ in range(3):  # Its status may be changing as it starts.
                sandbox = self._cache.get(key)
                if sandbox is None or sandbox.locked or sandbox.deleting or await self._cache.remove(sandbox):
                    return
