"""Writes each owner's revocations onto the sandboxes that it holds, from where routes carry them on."""

import asyncio
import contextlib
from typing import NoReturn

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.parts import Parts
from sandfleet.kube import KubeError
from sandfleet.runtime.tasks import for_each, wait_for_event

WRITES_AT_ONCE = 8
RETRY_SECONDS = 2


class Revoker:
    """Every claimer runs one. Their writes are guarded, so a sandbox gets one new generation."""

    def __init__(self, parts: Parts) -> None:
        self._owners = parts.owners
        self._holdings = parts.holdings
        self._events = parts.runtime.events
        self._due = asyncio.Event()
        self._owners.cache.on_change(lambda *_: self._due.set())
        self._holdings.cache.on_change(self._on_sandbox_change)

    async def run(self) -> NoReturn:
        while True:
            self._due.clear()
            for owner in self._owners.with_revocations():
                with contextlib.suppress(KubeError):
                    await self._revoke_for(owner)
            await wait_for_event(self._due, RETRY_SECONDS)

    def _on_sandbox_change(self, _: CachedSandbox | None, new: CachedSandbox | None) -> None:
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
        if any(map(self._is_due, self._holdings.by_owner[owner])):
            await self._owners.confirm(owner)  # An old copy would undo what another claimer has written.
            await for_each(list(self._holdings.by_owner[owner]), self._revoke, at_once=WRITES_AT_ONCE)

    async def _revoke(self, sandbox: CachedSandbox) -> None:
        revocations = self._owners.revocations(sandbox.owner or "")
        if revocations is None or not self._is_due(sandbox):
            return
        patch = {
            "metadata": {"annotations": revocations.annotations(sandbox.home_namespace, sandbox.previews)}
        }
        with contextlib.suppress(KubeError):  # Tried again, and one member must hold up no other.
            if await self._holdings.write(sandbox.key, sandbox.version, patch):
                message = f"the tokens of {sandbox.key.name} were revoked"
                self._events.emit("tokens_revoked", message, **sandbox.about())
