"""Sandboxes that are started for one claim. Each is locked like a warm one, once it is ready."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterator

from sandfleet.claimer.holdings import Holdings
from sandfleet.claimer.locks import Claimable
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.kube import Conflict, Forbidden, Key, KubeError, NotFound, Rejected
from sandfleet.messages.base import format_time
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources import names
from sandfleet.resources.pool import Pool
from sandfleet.resources.templates import InvalidSpec, fetch_template, sandbox_from
from sandfleet.runtime.runtime import Runtime

CREATES_AT_ONCE = 8
# If its claim is never finished, the sandbox shuts itself down this long after the claim's deadline.
LINGER_SECONDS = 30


class ColdStarts:
    def __init__(self, runtime: Runtime[ClaimerSettings], holdings: Holdings) -> None:
        self._runtime = runtime
        self._cache = holdings.cache
        self._creates = asyncio.Semaphore(CREATES_AT_ONCE)
        self._watchers: dict[Key, Callable[[], None]] = {}
        self._cache.on_change(self._on_change)

    async def create(self, pool: Pool, name: str, deadline: float) -> None:
        cluster, namespace, pool_name = pool.key
        kube = self._runtime.kube(cluster)
        async with self._creates:
            if time.time() > deadline:
                raise SandfleetError(
                    Code.TIMEOUT, "too many sandboxes were being created to start this one in time"
                )
            try:
                spec = pool.spec
                if not spec.keys() & {"template", "templateRef"}:  # Too large for NATS, so cached without it.
                    spec = (await kube.get(names.SANDBOX_SETS, namespace, pool_name) or {}).get("spec", spec)
                obj = sandbox_from(await fetch_template(kube, namespace, spec), namespace, pool_name, name)
                obj["spec"]["shutdownTime"] = format_time(math.ceil(deadline + LINGER_SECONDS))
                self._cache.remember(cluster, await kube.create(names.SANDBOXES, obj))
            except Conflict:
                await self._cache.fetch(Key(cluster, namespace, name))
            except (InvalidSpec, Rejected, Forbidden, NotFound) as error:
                raise SandfleetError(Code.SETUP_FAILED, f"cannot create a sandbox: {error}") from error

    @contextlib.contextmanager
    def watching(self, key: Key, on_change: Callable[[], None]) -> Iterator[None]:
        self._watchers[key] = on_change
        try:
            yield
        finally:
            self._watchers.pop(key, None)

    async def discard(self, key: Key) -> None:
        """Saves waiting for its shutdownTime. One that has been locked is not ours to delete."""
        with contextlib.suppress(KubeError):
            for _ in range(3):  # Its status may be changing as it starts.
                sandbox = self._cache.get(key)
                if sandbox is None or sandbox.locked or sandbox.deleting or await self._cache.remove(sandbox):
                    return

    def _on_change(self, old: Claimable | None, new: Claimable | None) -> None:
        if (changed := new or old) and (watcher := self._watchers.get(changed.key)):
            watcher()
