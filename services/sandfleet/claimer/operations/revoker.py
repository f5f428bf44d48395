"""Writes each owner's revocations onto the sandboxes that it holds, from where routes carry them on."""

import asyncio
import contextlib
from typing import NoReturn

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.state.owners import Owners
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.claimer.state.sandbox_writer import SandboxWriter
from sandfleet.kube import KubeError
from sandfleet.resources.declared import Declared
from sandfleet.runtime.tasks import for_each, wait_for_event
from sandfleet.runtime.telemetry.event_stream import Events

WRITES_AT_ONCE = 8
RETRY_SECONDS = 2


class Revoker:
    """Every claimer runs one. Their writes are guarded, so a sandbox gets one new generation."""

    def __init__(self, owners: Owners, index: SandboxIndex, writer: SandboxWriter, events: Events) -> None:
        self._owners = owners
        self._index = index
        self._writer = writer
        self._events = events
        self._due = asyncio.Event()

    async def run(self) -> NoReturn:
        while True:
            self._due.clear()
            for owner in self._owners.with_revocations():
                with contextlib.suppress(KubeError):
                    await self._revoke_for(owner)
            await wait_for_event(self._due, RETRY_SECONDS)

    def on_owner_change(self, *_: Declared | None) -> None:
        self._due.set()

    def on_sandbox_change(self, _: CachedSandbox | None, new: CachedSandbox | None) -> None:
        if new and self._is_due(new):
            self._due.set()

    def _is_due(self, sandbox: CachedSandbox) -> bool:
        if sandbox.holder is None or sandbox.deleting:
            return False
        revocations = self._owners.revocations(sandbox.holder.claim.owner)
        return revocations is not None and revocations.is_due(
            sandbox.home_namespace, sandbox.holder.revocation
        )

    async def _revoke_for(self, owner: str) -> None:
        if any(map(self._is_due, self._index.by_owner[owner])):
            await self._owners.confirm(owner)  # An old copy would undo what another claimer has written.
            await for_each(list(self._index.by_owner[owner]), self._revoke, at_once=WRITES_AT_ONCE)

    async def _revoke(self, sandbox: CachedSandbox) -> None:
        revocations = self._owners.revocations(sandbox.owner or "")
        if revocations is None or not self._is_due(sandbox):
            return
        patch = {
            "metadata": {"annotations": revocations.annotations(sandbox.home_namespace, sandbox.previews)}
        }
        with contextlib.suppress(KubeError):  # Tried again, and one member must hold up no other.
            if await self._writer.write(sandbox.key, sandbox.version, patch):
                message = f"the tokens of {sandbox.key.name} were revoked"
                self._events.emit("tokens_revoked", message, **sandbox.about())
