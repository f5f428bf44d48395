"""The claimer's view of sandboxes: who holds which, including what other claimers have just written."""

from functools import partial

from sandfleet.claimer.model.lifetime_patches import retained_until
from sandfleet.claimer.model.sandbox import CachedSandbox, read_sandbox
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.state.clusters import CLUSTER_REMOVED, ClusterSelection
from sandfleet.claimer.state.owners import Owners
from sandfleet.claimer.state.peers import Peers
from sandfleet.claimer.state.record_store import ClaimKey, Record, RecordStore
from sandfleet.claimer.state.relist import Relister
from sandfleet.claimer.state.unstored import Endings, is_stored
from sandfleet.kube import HUB, Conflict, Json, Key, KubeError, NotFound, clock
from sandfleet.kube.resource import FINAL_PHASES
from sandfleet.messages import subjects
from sandfleet.messages.base import moment
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.labels import without_reserved
from sandfleet.messages.replies import SandboxInfo, State
from sandfleet.resources import names
from sandfleet.resources.keys.revocation import CLOSED
from sandfleet.resources.keys.signing import Keyring
from sandfleet.resources.sandboxes.features import agent_of
from sandfleet.resources.sandboxes.sandbox import as_ended
from sandfleet.resources.sandboxes.templates import containers_of
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.sandboxes.endings import doubt_ending
from sandfleet.runtime.signals import KeyedEvents

LOOK_FOR_SECONDS = 10


class Holdings:
    """A claimer tells its peers of a write before it answers, so the caller's next request, whichever
    claimer gets it, sees that write. The watcher brings the same news a little later."""

    def __init__(
        self,
        runtime: Runtime[ClaimerSettings],
        peers: Peers,
        hosts: ClusterSelection,
        owners: Owners,
        records: RecordStore,
    ) -> None:
        self._records = records
        self._owners = owners
        self._hosts = hosts
        self._runtime = runtime
        self._peers = peers
        self._gateway_url = runtime.settings.gateway_url.rstrip("/")
        self.changes: KeyedEvents[Key] = KeyedEvents()
        self.strays: set[str] = set()
        """The ids of sandboxes whose lock is abandoned, but whose member does not answer."""
        self.endings = Endings(runtime.bus, peers)
        self.keys = Keyring(runtime.settings.signing_keys.get_secret_value())
        self.cache = runtime.cache(
            names.SANDBOXES, partial(read_sandbox, self.keys), serve_stale_members=True
        )
        self.by_id = self.cache.index(lambda sandbox: sandbox.id)
        self.by_claim = self.cache.index(lambda sandbox: sandbox.holder and sandbox.holder.claim)
        self.by_owner = self.cache.index(lambda sandbox: sandbox.holder and sandbox.owner)
        self.by_pool = self.cache.index(
            lambda s: s.key._replace(name=s.pool) if s.holder and s.phase not in FINAL_PHASES else None
        )
        self.catching_up = Relister(self.cache, hosts)
        self.cache.on_change(self._on_change)
        hosts.watch_addresses(self.cache)
        peers.on("wrote", self.cache.apply_response)
        peers.on("deleted", self._forget)

    async def learn_locks(self) -> None:
        """Claims must not wait for a member. Its probe cuts short a list that gets no answer."""
        await self._hosts.wait_until_connected()
        errors = await self.catching_up.list_in(list(self._runtime.clusters), names.CLAIM_LABEL)
        if HUB in errors:
            raise errors[HUB]

    def all_held(self, owner: str) -> list[CachedSandbox]:
        return [sandbox for sandbox in self.by_owner[owner] if sandbox.id not in self.strays]

    async def find(
        self, owner: str | None, sandbox_id: str, *, also_unverified: bool = False
    ) -> CachedSandbox | SandboxInfo | None:
        """The sandbox that the owner holds, or else how it ended. None stands for any owner."""
        ended = None if self.by_id.count(sandbox_id) else await self.ending(owner, sandbox_id)
        if not ended and not self.by_id.count(sandbox_id):
            try:
                await self.catching_up.on(owner, LOOK_FOR_SECONDS)
            except KubeError:
                if not self.by_id.count(sandbox_id):
                    raise
            await self._check_not_missed(owner, sandbox_id)
        sandbox = await self._locked(sandbox_id)
        if sandbox and owner in (None, sandbox.owner) and (sandbox.holder or also_unverified):
            return sandbox
        return ended or await self.ending(owner, sandbox_id)

    async def _check_not_missed(self, owner: str | None, sandbox_id: str) -> None:
        """A silent member spoils the answer only for an id that was handed out there."""
        if self.by_id.count(sandbox_id) or not (silent := self._hosts.silent()):
            return
        if (member := await self._records.cluster_of(owner, sandbox_id)) in silent:
            raise SandfleetError(
                Code.UNAVAILABLE, f"sandbox {sandbox_id} is in {member}, which does not answer"
            )

    async def _locked(self, sandbox_id: str) -> CachedSandbox | None:
        sandbox = self.by_id.first(sandbox_id)
        if sandbox and not sandbox.locked:  # News of its claim may still be on the way.
            sandbox = await self.cache.get_live(sandbox.key)
        return sandbox if sandbox and sandbox.id == sandbox_id and sandbox.locked else None

    def no_such_sandbox(self, owner: str | None, name: str) -> SandfleetError:
        """None stands for an administrator."""
        if unknown := self._hosts.unknown():
            return SandfleetError(
                Code.UNAVAILABLE, f"sandbox {name} may be in {unknown[0]}, which cannot be listed"
            )
        message = f"{owner} has no sandbox {name}" if owner else f"no sandbox has the id {name}"
        if owner and self.by_claim.count(ClaimKey(owner, name)):
            message += ", but has a claim of that id: give it as the claim (--claim)"
        return SandfleetError(Code.NOT_FOUND, message)

    def describe(self, sandbox: CachedSandbox, *, with_token: bool = True) -> SandboxInfo:
        """With the token, for its owner's eyes only."""
        now, holder = clock.now(), sandbox.holder
        info = sandbox.ending(now, "deleted") if sandbox.state(now) is State.ENDED else sandbox.summary(now)
        if info.state != State.ENDED:
            if sandbox.awaits_retention:  # What the janitor is about to write.
                info.expires_at = moment(retained_until(sandbox, self._owners.policy(info.owner), now))
            if sandbox.in_setup:
                info.state, info.ip, info.expires_at = State.STARTING, None, None
            elif holder and with_token and (generation := sandbox.token_generation) != CLOSED:
                info.url = f"{self._gateway_url}/sandboxes/{sandbox.id}"
                info.token = self.keys.token(sandbox.id, holder.lock.key_id, generation)
                if sandbox.previews:
                    info.preview_token = self.keys.preview_token(sandbox.id, holder.lock.key_id, generation)
            if self._hosts.is_unreachable(sandbox.key.cluster):
                info.message = f"its cluster {sandbox.key.cluster} does not answer"
                if info.state != State.PAUSED:  # It has no Pod to reach, and none comes without a resume.
                    info.state = State.UNREACHABLE
        if holder:
            info.labels, info.annotations = without_reserved(holder.labels), holder.annotations
            info.size = sandbox.size
        return info

    async def served_by(self, record: Record) -> CachedSandbox | None:
        """The sandbox that a claim has locked, if it still exists."""
        assert record.intent
        if self._hosts.has_left(record.intent.cluster):
            return None
        sandbox = self.cache.get(record.intent.key)
        if not (sandbox and sandbox.locked_by(record.intent)) or (record.sandbox and sandbox.in_setup):
            sandbox = await self.cache.get_live(record.intent.key)
        return sandbox if sandbox and sandbox.locked_by(record.intent) else None

    async def describe_served(self, record: Record, *, with_token: bool = True) -> SandboxInfo:
        assert record.sandbox
        try:
            sandbox = await self.served_by(record)
            if sandbox and not sandbox.deleting:
                return self.describe(sandbox, with_token=with_token)
            reason = CLUSTER_REMOVED if self._hosts.has_left(record.sandbox.cluster) else "deleted"
            unknown = as_ended(record.sandbox, reason, None)
        except KubeError:
            unknown = record.sandbox.model_copy(update={"state": State.UNREACHABLE})
        return await self.endings.find(record.sandbox.id) or unknown

    async def ending(self, owner: str | None, sandbox_id: str) -> SandboxInfo | None:
        """None stands for any owner."""
        ended = await self.endings.find(sandbox_id)
        return ended if ended and owner in (None, ended.owner) else None

    async def write(self, key: Key, version: int, patch: Json) -> CachedSandbox | None:
        """None if the sandbox has left that version. For a lock, this guard is what decides G1."""
        try:
            written = await self._runtime.kube(key.cluster).patch(
                names.SANDBOXES, *key[1:], patch, version=version
            )
        except (Conflict, NotFound):
            return None
        await self._peers.tell("wrote", key.cluster, _slim(written))
        return self.cache.apply_response(key.cluster, written)

    async def end(self, sandbox: CachedSandbox, reason: str, message: str | None = None) -> bool:
        """Whether this call deleted it."""
        if sandbox.deleting:
            return False
        # First, or a claimer that sees the deletion would note it as one that nobody asked for.
        ended = sandbox.ending(clock.now(), reason, message)
        is_noted = await self.endings.note(ended)
        try:
            deleted = await self.cache.remove(sandbox, unchanged=False)
        except KubeError:
            await self.endings.withdraw(ended.id)
            if is_noted:
                await is_stored(doubt_ending(self._runtime.bus, ended))
            raise
        if deleted:
            await self._peers.tell("deleted", sandbox.id)
            # E2B's callers ask the gateway whether it runs, sooner than its route ends.
            if sandbox.runs_agent:
                await self._runtime.bus.publish_best_effort(subjects.ENDED, sandbox.id.encode())
        return deleted

    def _on_change(self, old: CachedSandbox | None, new: CachedSandbox | None) -> None:
        if old and not (new and new.uid == old.uid):
            self.strays.discard(old.id)
        if sandbox := new or old:
            self.changes.notify(sandbox.key)

    def _forget(self, sandbox_id: str) -> None:
        if sandbox := self.by_id.first(sandbox_id):
            self.cache.forget(sandbox)


def _slim(obj: Json) -> Json:
    """All that `CachedSandbox` reads."""
    spec = obj["spec"]
    fields = ["shutdownTime", "pauseTime", "paused", "volumeClaimTemplates"]
    container_fields = ["image"]
    if agent_of(spec) is not None:
        fields += ["agent", "runtimes"]
        container_fields += ["name", "resources"]
    containers = [_only(each, container_fields) for each in containers_of(spec.get("template"))]
    return {
        "metadata": {field: value for field, value in obj["metadata"].items() if field != "managedFields"},
        "spec": _only(spec, fields) | {"template": {"spec": {"containers": containers}}},
        "status": obj.get("status", {}),
    }


def _only(obj: Json, fields: list[str]) -> Json:
    return {field: obj[field] for field in fields if field in obj}
