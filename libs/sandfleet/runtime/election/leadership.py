"""One active replica, chosen by a Kubernetes Lease. This saves work; it does not fence."""

import asyncio
import contextlib
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Coroutine
from datetime import UTC, datetime
from typing import Any, NoReturn

import structlog

from sandfleet.bus.ticks import until_tick
from sandfleet.kube import Conflict, Json, Kube, KubeError
from sandfleet.kube.resource import LEASES
from sandfleet.runtime.election.lease_observer import LeaseObserver
from sandfleet.runtime.tasks import race

# A leader stops this far into its lease, leaving the rest for its last writes to land.
TRUSTED_SHARE = 0.8
RENEWALS_PER_LEASE = 5
RELEASE_SECONDS = 2
CHECK_SECONDS = 0.2
# An admission webhook can slow every write of the Lease, which then has to outlast several of them.
WRITES_PER_LEASE = 4
MAX_STRETCHED_SECONDS = 160

log = structlog.get_logger()


def new_identity(instance: str) -> str:
    return f"{instance}_{secrets.token_hex(4)}"


class _Vetoed(Exception):
    pass


class Leadership:
    """Campaigns for one Lease, and runs the service's work while it holds the Lease."""

    def __init__(
        self,
        kube: Kube,
        namespace: str,
        name: str,
        instance: str,
        seconds: int,
        *,
        identity: str | None = None,
        veto: Callable[[], Awaitable[str | None]] | None = None,
    ) -> None:
        """`veto` can keep a term from starting. It is asked again once the Lease is ours."""
        self._kube = kube
        self._namespace = namespace
        self._name = name
        self._instance = instance
        self._identity = identity or new_identity(instance)
        self._veto = veto
        self._seconds = self._least_seconds = seconds
        self._trusted_until = -math.inf
        self._lease: Json | None = None
        self._observer = LeaseObserver()
        self._acquired = asyncio.Event()
        self._between_terms = asyncio.Event()
        self._between_terms.set()
        self.problem: str | None = f"Lease {namespace}/{name}: not read yet"

    @property
    def held(self) -> bool:
        """Read from the clock, so it is false at once in a process that thaws past its lease."""
        return time.monotonic() < self._trusted_until

    async def lead(self, work: Callable[[], Coroutine[Any, Any, object]]) -> NoReturn:
        """Run `work` during each term of leadership, and cancel it when the term ends."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._campaign())
                while True:
                    await self._acquired.wait()
                    await self._serve_term(work)
        finally:
            await self._release()

    async def _serve_term(self, work: Callable[[], Coroutine[Any, Any, object]]) -> None:
        log.info("leading", lease=self._name)
        try:
            await race(work(), self._until_lost())
        finally:
            log.info("stopped work", lease=self._name)
        self._acquired.clear()
        self._between_terms.set()
        log.warning("no longer leading", why=self.problem or "the lease ran out")

    async def _until_lost(self) -> None:
        while self.held:
            await asyncio.sleep(min(self._trusted_until - time.monotonic(), until_tick(CHECK_SECONDS)))

    async def _campaign(self) -> NoReturn:
        while True:
            started = time.monotonic()
            try:
                async with asyncio.timeout(self._seconds / 2):
                    await self._acquire_or_renew()
                self.problem = None
            except Conflict:
                self._trusted_until = -math.inf
            except _Vetoed as veto:
                self.problem = str(veto)
            except (KubeError, TimeoutError) as error:
                self.problem = f"Lease {self._namespace}/{self._name}: {error or 'no answer'}"
            pause = self._least_seconds / RENEWALS_PER_LEASE / (1 if self.held else 2)
            await asyncio.sleep(min(started + pause - time.monotonic(), until_tick(pause)))

    async def _acquire_or_renew(self) -> None:
        started, first_look, seconds = time.monotonic(), self._lease is None, self._seconds
        lease = await self._kube.get(LEASES, self._namespace, self._name)
        spec = lease.get("spec", {}) if lease else {}
        self._lease = lease
        holder = spec.get("holderIdentity")
        expired = self._observer.has_expired(spec, spec.get("leaseDurationSeconds", 0))
        is_predecessor = first_look and holder and holder.rpartition("_")[0] == self._instance
        if holder and holder != self._identity and not expired and not is_predecessor:
            self._trusted_until = -math.inf
            return
        if self.held:
            # Others go by the shorter duration once this write lands, even if its answer is lost.
            self._trusted_until = min(self._trusted_until, started + seconds * TRUSTED_SHARE)
            await self._renew(seconds)
        if not self.held:
            # A gap in the lease ends the term, even if nobody else took over meanwhile.
            await self._between_terms.wait()
            await self._check_veto()
            await self._renew(seconds)
            await self._check_veto()
        self._trusted_until = started + seconds * TRUSTED_SHARE
        self._between_terms.clear()
        self._acquired.set()

    async def _renew(self, seconds: int) -> None:
        """How long this takes, even if it is given up, sets the duration of the next."""
        started = time.monotonic()
        try:
            await self._write(self._identity, seconds)
        finally:
            needed = math.ceil((time.monotonic() - started) * WRITES_PER_LEASE)
            self._seconds = max(self._least_seconds, min(needed, MAX_STRETCHED_SECONDS))

    async def _check_veto(self) -> None:
        if self._veto and (veto := await self._veto()):
            raise _Vetoed(veto)

    async def _write(self, holder: str, seconds: int) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": seconds, "renewTime": now}
        if self._lease is None:
            meta = {"namespace": self._namespace, "name": self._name}
            self._lease = await self._kube.create(LEASES, {"metadata": meta, "spec": spec})
        else:
            version = self._lease["metadata"]["resourceVersion"]
            self._lease = await self._kube.patch(
                LEASES, self._namespace, self._name, {"spec": spec}, version=version
            )

    async def _release(self) -> None:
        if self.held:
            self._trusted_until = -math.inf
            with contextlib.suppress(KubeError, TimeoutError):
                async with asyncio.timeout(RELEASE_SECONDS):
                    await self._write("", self._least_seconds)
