"""Locks a sandbox for a claim: first the intent in the record, and then one guarded write (G1)."""

from dataclasses import dataclass

from sandfleet.claimer.allocation.claim_run import ClaimRun
from sandfleet.claimer.model.claim_patches import add_image, lock_patch
from sandfleet.claimer.model.claim_state import Candidate
from sandfleet.claimer.model.record import Intent
from sandfleet.claimer.model.sandbox import CachedSandbox, intent_for
from sandfleet.claimer.secrets.headers import SecretHeaders
from sandfleet.claimer.state.quota import Quota
from sandfleet.claimer.state.sandbox_writer import SandboxWriter
from sandfleet.kube import Forbidden, Rejected
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.keys.signing import Keyring
from sandfleet.resources.sandboxes.sandbox import sandbox_id
from sandfleet.runtime.caching.cache import Cache


@dataclass(frozen=True)
class Locker:
    """Takes the steps StoreIntent and Lock. `LockHistory` has the rule that these follow."""

    keys: Keyring
    cache: Cache[CachedSandbox]
    writer: SandboxWriter
    quota: Quota
    secrets: SecretHeaders

    async def store_intent(self, run: ClaimRun, candidate: Candidate, ready_by: float | None) -> None:
        if ready_by is not None:
            run.reserve_wait_slot()
        lock = self.keys.lock(candidate.sandbox.id, *run.claim.key, run.claim.digest)
        await run.save(run.record.locking(intent_for(candidate.sandbox, lock, candidate.lock_type, ready_by)))
        run.own_lock = lock

    async def lock(self, run: ClaimRun, intent: Intent, *, may_write: bool) -> None:
        """Ends with the lock seen on its sandbox, or lost. After an error, the lock may yet land."""
        with run.reservation:
            sandbox = _if_locked_by(intent, self.cache.get(intent.key))
            if not sandbox and may_write:
                sandbox = await self._write(run, intent)
            # The write may have failed only because an earlier copy of it has landed.
            run.seen.sandbox = sandbox or _if_locked_by(intent, await self.cache.get_live(intent.key))
        if not run.seen.sandbox:
            if not may_write:
                raise run.timeout()
            run.locks.note_lost(intent)
            run.read_again()

    async def _write(self, run: ClaimRun, intent: Intent) -> CachedSandbox | None:
        """None if the sandbox has left the intent's version."""
        claim, limit = run.claim, run.options.policy.max_sandboxes
        image, whole = claim.request.image, None
        if image and intent.ready_by is not None:
            whole = await self.cache.get_live_json(intent.key)
            if whole is None or int(whole["metadata"]["resourceVersion"]) != intent.version:
                return None
        stored_rules = None
        if rules := claim.request.network:
            locked = sandbox_id(intent.cluster, intent.uid)
            stored_rules = await self.secrets.signed(
                claim.owner, rules, locked, intent.lock, claim.inheritance
            )
        await self.quota.admit(claim.key, limit, intent.key, intent.uid, intent.version)
        patch = lock_patch(
            claim,
            run.options,
            intent,
            run.record.deadline,
            run.now(),
            stored_rules,
            agent_answers=run.probed is not None,
        )
        if audit := self.writer.audit:
            patch = audit.noting_claim(patch, intent.lock, intent.uid, claim.actor)
        run.locks.note_tried(intent)
        try:
            return await self.writer.write(
                intent.key, intent.version, add_image(patch, whole, image) if whole and image else patch
            )
        except (Rejected, Forbidden) as error:
            await self.quota.withdraw(claim.key, limit, intent.key)
            code = Code.INVALID if isinstance(error, Rejected) else Code.FORBIDDEN
            raise SandfleetError(code, f"Kubernetes refused the claim: {error}") from error


def _if_locked_by(intent: Intent, sandbox: CachedSandbox | None) -> CachedSandbox | None:
    return sandbox if sandbox and sandbox.locked_by(intent) else None
