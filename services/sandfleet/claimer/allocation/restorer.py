"""The steps that only a claim from a snapshot takes."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from sandfleet.claimer.agent_setup.initializer import pause_after
from sandfleet.claimer.allocation.claim_run import ClaimRun
from sandfleet.claimer.allocation.setup import LAST_TRY_SECONDS, Setup
from sandfleet.claimer.model.claim_patches import SAFETY_SHUTDOWN_SECONDS
from sandfleet.claimer.model.claim_state import AgentFailure
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.model.snapshot import CachedSnapshot, check_restorable, exact_image
from sandfleet.claimer.state.pools import Pools
from sandfleet.claimer.state.snapshots import Snapshots
from sandfleet.envd.caller import AgentError
from sandfleet.envd.identity import Identity
from sandfleet.kube import Kube, KubeError
from sandfleet.kube.resource import PODS
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import Step
from sandfleet.resources.sandboxes.checkpoint import digest_of
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.resources.sandboxes.sandbox import Sandbox
from sandfleet.resources.sandboxes.templates import InvalidSpec, agent_container, images_of
from sandfleet.runtime.sandboxes.snapshots import hold, release, restore


@dataclass(frozen=True)
class Restorer:
    """Refuses all that it can before a sandbox is locked, and lets none through that lacks a file (G12)."""

    kube: Callable[[str], Kube]
    snapshots: Snapshots
    pools: Pools
    setup: Setup

    async def find(self, run: ClaimRun) -> None:
        """Once the record has the snapshot's id, neither a name that moves nor a deletion affects it."""
        claim, record, snapshots = run.submitted, run.record, self.snapshots
        asked = claim.request
        assert asked.snapshot
        if record.snapshot or claim.forked_from:
            snapshot = await snapshots.find_held(claim.owner, record.snapshot or asked.snapshot)
        else:
            namespace = asked.namespace if "namespace" in asked.model_fields_set else None
            snapshot = await snapshots.find(claim.owner, asked.snapshot, namespace)
        check_restorable(snapshot, run.now())
        if asked.image not in (None, snapshot.image, exact_image(snapshot)):
            message = f"image: snapshot {snapshot.id} can be restored only onto {snapshot.image}"
            raise SandfleetError(Code.INVALID, message)
        await snapshots.check_keeper()
        if run.held_snapshot is None and not claim.forked_from:  # A fork holds it for all of its children.
            await hold(snapshots.hub, snapshot, _holder(run), record.deadline + SAFETY_SHUTDOWN_SECONDS)
            run.held_snapshot = snapshot
        pool = asked.pool or snapshot.pool
        built_from = snapshot.built_from if pool == snapshot.pool else None
        run.revise(record.restoring(snapshot.id, snapshot.key.namespace, pool).of_template(pool, built_from))
        run.inherit(snapshot)
        run.seen.snapshot = snapshot

    async def recall_rules(self, run: ClaimRun) -> None:
        """For a claimer that takes over a stored intent, and so has not looked for the snapshot."""
        assert run.record.snapshot
        run.inherit(await self.snapshots.find_held(run.claim.owner, run.record.snapshot))

    async def match_image(self, run: ClaimRun, sandbox: Sandbox) -> None:
        """Has the lock change the candidate's image to the snapshot's, if that differs."""
        snapshot, pool, image = run.seen.snapshot, run.seen.pool, None
        assert snapshot and pool
        if not sandbox.available(run.now()):  # It has no digest yet. The snapshot keeper checks that later.
            is_same = snapshot.image in sandbox.images and not run.record.has_tag_moved
        else:
            pod = await self.kube(sandbox.key.cluster).get(PODS, *sandbox.pod_key[1:]) or {}
            containers = pod.get("status", {}).get("containerStatuses", ())
            digests = {digest_of(each.get("imageID")) for each in containers} - {""}
            is_same = digest_of(snapshot.image_id) in digests if digests else snapshot.image in sandbox.images
        if is_same:
            await self._check_agent(sandbox, pool)
        else:
            image = await self._allowed_image(snapshot, pool)
        run.revise(run.record.needing_image(image))
        run.seen.is_image_matched = True

    async def restore(self, run: ClaimRun, sandbox: CachedSandbox, ready_by: float) -> None:
        """A restore counts only for one start of the agent, since a container's restart undoes it."""
        assert run.record.snapshot
        if run.record.step != Step.WAITING_READY:
            await run.save(run.record.setting_up())
        # Nothing of the snapshot may run without its rules.
        if not await self.setup.enforce(run, sandbox, ready_by):
            return
        snapshot = await self.snapshots.find_held(run.claim.owner, run.record.snapshot)
        run.agent_tries += 1
        retry_at, metrics, began = pause_after(run.agent_tries), run.stopwatch.metrics, time.monotonic()
        try:
            async with asyncio.timeout(max(ready_by - run.now(), LAST_TRY_SECONDS)):
                boot = (await self._identity_of(sandbox)).boot
                if boot != run.record.restored_boot:
                    await restore(self.snapshots.bus, snapshot, run.claim.owner, sandbox, boot)
        except TimeoutError:
            run.seen.agent_failure = AgentFailure(f"snapshot {snapshot.id} was not restored in time", None)
        except AgentError as error:
            run.seen.agent_failure = AgentFailure(str(error), run.now() + retry_at)
        except SandfleetError as error:
            if error.code == Code.CONFLICT and not (run.record.snapshot_image or run.record.has_tag_moved):
                run.revise(run.record.knowing_tag_moved())  # The next sandbox is given the exact image.
            elif error.code in (Code.DATA_LOSS, Code.CONFLICT):
                raise await self._give_up(run, sandbox, snapshot, error) from error
            why = f"snapshot {snapshot.id} was not restored: {error.message}"
            run.seen.agent_failure = AgentFailure(why, run.now() + retry_at if error.retryable else None)
        else:
            if boot != run.record.restored_boot:
                await run.save(run.record.restored(boot))
            if snapshot.damaged_at:
                await self.snapshots.note_damage(snapshot, is_damaged=False)
            run.seen.is_restored = True
        finally:
            metrics.restore_seconds = (metrics.restore_seconds or 0) + time.monotonic() - began

    async def confirm(self, run: ClaimRun, sandbox: CachedSandbox) -> None:
        """After the hand-over, which does not conflict with a restart that the Sandbox has yet to show."""
        try:
            if (await self._identity_of(sandbox)).boot == run.record.restored_boot:
                run.seen.is_restore_confirmed = True
                return
            why = "its container restarted after the restore"
        except AgentError as error:
            why = str(error)
        failure = f"{sandbox.key.name} may have lost the snapshot's files: {why}"
        await self.setup.abandon(run, failure, sandbox.id)
        await self.setup.writer.end(sandbox, "abandoned", failure)

    async def let_go(self, run: ClaimRun) -> None:
        """A hold that is left behind lapses soon after the claim's deadline."""
        if run.held_snapshot:
            with contextlib.suppress(KubeError):
                await release(self.snapshots.hub, run.held_snapshot, _holder(run))

    async def _give_up(
        self, run: ClaimRun, sandbox: CachedSandbox, snapshot: CachedSnapshot, cause: SandfleetError
    ) -> SandfleetError:
        """No other sandbox would fare better. The failure in the record keeps a repeat from trying one."""
        is_damaged = cause.code == Code.DATA_LOSS
        if is_damaged:
            await self.snapshots.note_damage(snapshot, is_damaged=True)
        await self.setup.abandon(run, cause.message, sandbox.id)
        error = SandfleetError(Code.DATA_LOSS if is_damaged else Code.WRONG_STATE, cause.message)
        run.must_read = False  # The record was just saved, and a read would forget this error.
        return error

    async def _allowed_image(self, snapshot: CachedSnapshot, pool: Pool) -> str:
        image, why = exact_image(snapshot), "it cannot be pulled by its digest"
        try:
            template = await self.pools.template(pool)
        except InvalidSpec as error:
            raise SandfleetError(Code.INVALID, f"pool {pool.key.name} is not usable: {error}") from error
        own = (agent_container(template.pod, template.agent or {}) or {}).get("image")
        if (own,) != images_of(template.pod)[:1]:
            why = "only the first container's image can be changed"
        elif image:
            for name in (image.partition("@")[0], snapshot.image or image):
                with contextlib.suppress(SandfleetError):
                    await self.pools.check_image(pool, name)
                    return image
            why = "it is not among the pool's allowedImages"
        raise SandfleetError(
            Code.WRONG_STATE,
            f"snapshot {snapshot.id} needs the image {image or snapshot.image}, "
            f"but the stock of pool {pool.key.name} runs another, and {why}",
        )

    async def _identity_of(self, sandbox: Sandbox) -> Identity:
        async with self.setup.agents.dialer.agent(sandbox) as agent:
            return agent.identity

    async def _check_agent(self, sandbox: Sandbox, pool: Pool) -> None:
        with contextlib.suppress(AgentError):  # Its setup deals with an agent that does not answer.
            if not (await self._identity_of(sandbox)).snapshots:
                message = f"the agent in the stock of pool {pool.key.name} is too old to restore a snapshot"
                raise SandfleetError(Code.WRONG_STATE, message)


def _holder(run: ClaimRun) -> str:
    return "/".join(run.claim.key)
