"""The claimer's view of sandboxes: who holds which, including what other claimers have just written."""

import asyncio
import secrets
import time
from collections.abc import Callable
from functools import partial

import orjson
from nats.aio.msg import Msg

from sandfleet.claimer.locks import Claimable, as_ended, read_claimable
from sandfleet.claimer.records import ClaimKey, Record, Records
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.kube import Json, KubeError
from sandfleet.messages import subjects
from sandfleet.messages.labels import without_reserved
from sandfleet.messages.replies import SandboxInfo, State
from sandfleet.resources import names
from sandfleet.resources.signing import Keyring
from sandfleet.runtime.runtime import Runtime


class Holdings:
    """A claimer tells its peers of a write before it answers, so the caller's next request, whichever
    claimer gets it, sees that write. The watcher brings the same news a little later."""

    def __init__(self, runtime: Runtime[ClaimerSettings], records: Records) -> None:
        self._runtime = runtime
        self._records = records
        self._gateway_url = runtime.settings.gateway_url.rstrip("/")
        self._own_subject = f"{subjects.PEERS}.{secrets.token_hex(6)}"
        self.keys = Keyring(runtime.settings.signing_keys.get_secret_value())
        self.cache = runtime.cache(names.SANDBOXES, partial(read_claimable, self.keys))
        self.by_id = self.cache.index(lambda sandbox: sandbox.id)
        self.by_claim = self.cache.index(lambda sandbox: sandbox.holder and sandbox.holder.claim)
        self.by_owner = self.cache.index(lambda sandbox: sandbox.holder and sandbox.owner)
        self.by_pool = self.cache.index(
            lambda sandbox: sandbox.holder and sandbox.key._replace(name=sandbox.pool)
        )

    async def learn_locks(self) -> None:
        for cluster in self._runtime.clusters:
            await self.cache.relist(cluster, "", names.CLAIM_LABEL)

    def describe(self, sandbox: Claimable) -> SandboxInfo:
        """For its owner's eyes only."""
        assert sandbox.holder
        now = time.time()
        if sandbox.state(now) is State.ENDED:
            info = sandbox.ending(now, "deleted")
        else:
            info = sandbox.summary(now)
            info.url = f"{self._gateway_url}/sandboxes/{sandbox.id}"
            info.token = self.keys.token(sandbox.id, sandbox.holder.lock.key_id)
        info.labels, info.annotations = without_reserved(sandbox.holder.labels), sandbox.holder.annotations
        return info

    async def served_by(self, record: Record) -> Claimable | None:
        """The sandbox that a served claim got, if it still exists."""
        assert record.intent
        sandbox = self.cache.get(record.intent.key)
        if not (sandbox and sandbox.locked_by(record.intent)):
            sandbox = await self.cache.confirm(record.intent.key)
        return sandbox if sandbox and sandbox.locked_by(record.intent) else None

    async def describe_served(self, owner: str, record: Record) -> SandboxInfo:
        assert record.sandbox
        try:
            sandbox = await self.served_by(record)
            if sandbox and not sandbox.deleting:
                return self.describe(sandbox)
            unknown = as_ended(record.sandbox, "deleted", None)
        except KubeError:
            unknown = record.sandbox.model_copy(update={"state": State.UNREACHABLE})
        return await self._records.ending(owner, record.sandbox.id) or unknown

    async def share_write(self, cluster: str, obj: Json) -> None:
        slim = {
            "metadata": {
                field: value for field, value in obj["metadata"].items() if field != "managedFields"
            },
            "spec": {"shutdownTime": obj["spec"].get("shutdownTime")},
            "status": obj.get("status", {}),
        }
        await self._tell_peers({"wrote": [cluster, slim]})

    async def delete(self, sandbox: Claimable, *, unchanged: bool) -> bool:
        deleted = await self.cache.remove(sandbox, unchanged=unchanged)
        if deleted:
            await self._tell_peers({"deleted": sandbox.id})
        return deleted

    async def announce_cancellation(self, claim: ClaimKey) -> None:
        await self._runtime.bus.tell(f"{subjects.PEERS}.all", orjson.dumps({"cancelled": list(claim)}))

    async def listen_to_peers(self, on_cancellation: Callable[[ClaimKey], None]) -> None:
        async def receive(message: Msg) -> None:
            news = {} if message.subject == self._own_subject else orjson.loads(message.data)
            if "wrote" in news:
                self.cache.remember(*news["wrote"])
            elif "deleted" in news and (sandbox := self.by_id.first(news["deleted"])):
                self.cache.forget(sandbox)
            elif "cancelled" in news:
                on_cancellation(ClaimKey(*news["cancelled"]))

        async with self._runtime.bus.subscription(f"{subjects.PEERS}.*", receive):
            await asyncio.Future()

    async def _tell_peers(self, news: Json) -> None:
        await self._runtime.bus.tell(self._own_subject, orjson.dumps(news))
