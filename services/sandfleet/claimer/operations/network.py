"""update-network and denials."""

import hashlib
from dataclasses import dataclass
from functools import partial

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.network.denials import Denials
from sandfleet.claimer.network.pusher import Pusher
from sandfleet.claimer.operations.lifecycle import LifecycleOperations, PendingReply
from sandfleet.claimer.secrets.headers import SecretHeaders
from sandfleet.egress.caller import FirewallError
from sandfleet.kube import HUB, Json, Key
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.network_verbs import DenialsReply, DenialsRequest, UpdateNetworkRequest
from sandfleet.messages.replies import GetReply
from sandfleet.resources import names
from sandfleet.resources.sandboxes.pauses import annotating

PUSH_SECONDS = 10
_IN_EVENTS = "its earlier denials are egress_denied events, which `sandfleet tail --since 1h` shows"
REMEMBERED_UPDATES = 128


@dataclass(frozen=True)
class NetworkOperations:
    lifecycle: LifecycleOperations
    pusher: Pusher
    reader: Denials
    secrets: SecretHeaders

    async def update(self, owner: str, request: UpdateNetworkRequest) -> GetReply | PendingReply:
        """The write comes first, so that any claimer goes on with the push, and any later Pod gets it."""
        lifecycle, rules = self.lifecycle, request.network
        target = await lifecycle.target(owner, request)
        if not target.firewall:
            if rules.needs_firewall:
                raise self._no_firewall("network", target)
            return lifecycle.reply(target)
        assert target.holder
        rules = await self.secrets.sealed(owner, rules)
        await self.secrets.check(owner, rules)
        stored = await self.secrets.signed(owner, rules, target.id, target.holder.lock.text)
        before = target

        def patch(latest: CachedSandbox, whole: Json) -> Json:
            nonlocal before
            before = latest
            return _rules_patch(stored, _digest(request), whole)

        sandbox, _ = await lifecycle.change(target, patch)
        if sandbox.stored_rules != before.stored_rules:
            lifecycle.emit("network_updated", sandbox, "has new network rules")
        return partial(self._enforce, sandbox)

    async def denials(self, owner: str, request: DenialsRequest) -> PendingReply:
        try:
            sandbox = await self.lifecycle.still_usable(await self.lifecycle.target(owner, request))
        except SandfleetError as error:
            if error.code != Code.WRONG_STATE:
                raise
            raise SandfleetError(error.code, f"{error.message}; {_IN_EVENTS}") from error
        if not sandbox.firewall:
            raise self._no_firewall("denials", sandbox)
        return partial(self._read, sandbox)

    def _no_firewall(self, field: str, sandbox: CachedSandbox) -> SandfleetError:
        pool = self.lifecycle.pools.cache.get(Key(HUB, sandbox.home_namespace, sandbox.pool))
        lack = f"sandbox {sandbox.id} is of pool {sandbox.pool}, and lacks the firewall (spec.firewall)"
        return SandfleetError(Code.INVALID, f"{field}: {lack}{pool.why_no_firewall if pool else ''}")

    async def _enforce(self, sandbox: CachedSandbox) -> GetReply:
        try:
            await self.pusher.enforce(sandbox, PUSH_SECONDS)
        except SandfleetError as error:
            then = ". They are stored, and the claimers keep trying" if error.retryable else ""
            raise SandfleetError(error.code, f"sandbox {sandbox.id}: {error.message}{then}") from error
        return self.lifecycle.reply(await self.lifecycle.still_usable(sandbox))

    async def _read(self, sandbox: CachedSandbox) -> DenialsReply:
        if not (pod := sandbox.firewall_pod):
            raise SandfleetError(Code.WRONG_STATE, f"sandbox {sandbox.id} has no Pod now; {_IN_EVENTS}")
        try:
            reply = await self.reader.read(pod, unreported=False)
        except FirewallError as error:
            raise SandfleetError(Code.UNAVAILABLE, f"sandbox {sandbox.id}: {error}") from error
        if reply is None:
            raise SandfleetError(Code.UNAVAILABLE, f"the firewall of sandbox {sandbox.id} is busy")
        return reply


def _digest(request: UpdateNetworkRequest) -> str | None:
    """With the rules, so that an id used twice loses no change. Not with their headers, which are secret."""
    if not request.update_id:
        return None
    meaning = f"{request.update_id} {request.network.model_dump_json(exclude={'rules'})}"
    return hashlib.sha256(meaning.encode()).hexdigest()[:10]


def _rules_patch(stored: str, digest: str | None, whole: Json) -> Json:
    """A request that a frozen claimer holds may have been repeated, and followed by others, meanwhile."""
    annotations = whole["metadata"].get("annotations", {})
    done = annotations.get(names.NETWORK_UPDATES_ANNOTATION, "").split()
    if digest in done or (not digest and annotations.get(names.NETWORK_ANNOTATION) == stored):
        return {}
    remembered = " ".join([*done, digest][-REMEMBERED_UPDATES:] if digest else done) or None
    return annotating({names.NETWORK_ANNOTATION: stored, names.NETWORK_UPDATES_ANNOTATION: remembered})
