"""The writes that add sandboxes to a pool and remove them, a batch at a time."""

from collections.abc import Awaitable, Callable, Sequence
from enum import Enum
from typing import TypeVar

from sandfleet.kube import Conflict, Key, Kube, KubeError
from sandfleet.resources import names
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.resources.sandboxes.sandbox import Sandbox, controlled_by
from sandfleet.resources.sandboxes.templates import Template, sandbox_from, warm_sandbox_name
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.tasks import for_each
from sandfleet.runtime.telemetry.event_stream import Events
from sandfleet.runtime.telemetry.kube_events import Recorder, Subject

WRITES_AT_ONCE = 16
NAMES_SHOWN = 3

T = TypeVar("T")


class Removal(Enum):
    """The Kubernetes Event's reason, our event's type, and the word for such sandboxes."""

    SURPLUS = ("SandboxScaledDown", "scaled_down", "surplus")
    OUTDATED = ("RollingUpdate", "members_replaced", "outdated")
    DEAD = ("FailedSandboxDeleted", "members_failed", "dead")


class SandboxWrites:
    """A batch always completes, and reports only what really happened. Then its first error is raised."""

    def __init__(
        self,
        sandboxes: Cache[Sandbox],
        kube: Callable[[str], Kube],
        can_write: Callable[[str], bool],
        events: Events,
        recorder: Recorder,
    ) -> None:
        self._sandboxes = sandboxes
        self._kube = kube
        self._can_write = can_write
        self._events = events
        self._recorder = recorder

    async def create(self, pool: Pool, template: Template, count: int, unsure: set[str]) -> None:
        """`unsure` holds the names that may or may not have been created. They go first."""
        cluster, namespace, pool_name = pool.key

        async def create_one(name: str) -> bool:
            obj = sandbox_from(template, namespace, pool_name, name, pool.home_namespace)
            obj["metadata"]["ownerReferences"] = controlled_by("SandboxSet", pool_name, pool.uid)
            unsure.add(name)  # Beforehand, since the sandbox may be seen before the request fails.
            try:
                self._sandboxes.apply_response(
                    cluster, await self._kube(cluster).create(names.SANDBOXES, obj)
                )
            except Conflict:
                await self._sandboxes.get_live_json(Key(cluster, namespace, name))
            unsure.discard(name)
            return True

        chosen = sorted(unsure)[:count]
        chosen += [warm_sandbox_name(pool_name) for _ in range(count - len(chosen))]
        created, error = await self._batch(cluster, create_one, chosen)
        if created:
            self.report(
                pool, "SandboxCreated", "scaled_up", f"created {_listed(created)}", count=len(created)
            )
        if error:
            self.report(pool, "CreateSandboxFailed", "create_failed", str(error), warning=True)
            raise error

    async def remove(self, pool: Pool, sandboxes: Sequence[Sandbox], why: Removal, cause: str = "") -> None:
        """A sandbox that changed meanwhile, as by a claim, is skipped, and the cache corrected."""
        removed, error = await self._batch(pool.key.cluster, self._sandboxes.remove, sandboxes)
        if removed:
            reason, kind, adjective = why.value
            message = f"deleted {_listed([sandbox.key.name for sandbox in removed])} as {adjective}"
            self.report(pool, reason, kind, f"{message}: {cause}" if cause else message, count=len(removed))
        if error:
            raise error

    def report(
        self, pool: Pool, reason: str, kind: str, message: str, *, count: int = 1, warning: bool = False
    ) -> None:
        subject = Subject(names.SANDBOX_SETS, "SandboxSet", pool.key, pool.uid)
        self._recorder.record(subject, reason, message, count=count, warning=warning)
        cluster, _, name = pool.key
        self._events.emit(
            kind, message, cluster=cluster, namespace=pool.home_namespace, pool=name, reason=reason
        )

    async def _batch(
        self, cluster: str, write: Callable[[T], Awaitable[bool]], items: Sequence[T]
    ) -> tuple[list[T], KubeError | None]:
        done: list[T] = []
        errors: list[KubeError] = []

        async def attempt(item: T) -> None:
            try:
                if self._can_write(cluster) and await write(item):
                    done.append(item)
            except KubeError as error:
                errors.append(error)

        await for_each(items, attempt, at_once=WRITES_AT_ONCE)
        return done, errors[0] if errors else None


def _listed(sandboxes: list[str]) -> str:
    more = len(sandboxes) - NAMES_SHOWN
    return ", ".join(sandboxes[:NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
