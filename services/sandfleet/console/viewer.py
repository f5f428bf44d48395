"""Who has signed in, and the calls that the console may make for them."""

from sandfleet.bus import Bus
from sandfleet.client import AsyncClient, AsyncSandbox
from sandfleet.client.admin import AsyncAdmin
from sandfleet.client.link import Link
from sandfleet.console.sessions import Holder
from sandfleet.console.settings import ConsoleSettings
from sandfleet.messages.actors import voucher_for
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.labels import quoted

# All owners share the console's memory, and parsed JSON can take 25 times its size.
MAX_ANSWER_BYTES = 8 << 20


class Viewer:
    """The holder of a key, or with none the administrator, during one request or feed.

    The console's own NATS user may act as anybody, so these properties are what keeps viewers apart.
    """

    def __init__(self, settings: ConsoleSettings, bus: Bus, holder: Holder) -> None:
        key_hash, grant = holder or ("", None)
        self.settings = settings
        self.bus = bus
        self.is_admin = grant is None
        self.owner = grant.owner if grant else None
        self.namespace = grant.namespace if grant else None
        self._voucher = voucher_for(key_hash, grant.owner) if grant else None
        self._client = AsyncClient(
            owner=self.owner or "admin", bus=bus, voucher=self._voucher, max_answer_bytes=MAX_ANSWER_BYTES
        )

    @property
    def client(self) -> AsyncClient:
        self._require_owner()
        return self._client

    @property
    def link(self) -> Link:
        return Link(None, self._require_owner(), self.bus, voucher=self._voucher)

    @property
    def admin(self) -> AsyncAdmin:
        self.require_admin()
        return self._client.admin

    def require_admin(self) -> None:
        if not self.is_admin:
            raise SandfleetError(Code.FORBIDDEN, "only the administrator may see or do this")

    def namespace_for(self, asked: str | None) -> str | None:
        """Returns the one to ask about: for the administrator by default all, and for an owner its key's."""
        if asked and not self.reaches(asked):
            raise SandfleetError(Code.FORBIDDEN, f"this key is for the namespace {self.namespace} alone")
        return asked or self.namespace

    def reaches(self, namespace: str | None) -> bool:
        """A key is for one namespace."""
        return self.is_admin or namespace == self.namespace

    async def sandbox(self, sandbox_id: str) -> AsyncSandbox:
        """Returns one of the owner's sandboxes, with the URL by which the console reaches it."""
        found = await self.client.get(sandbox_id)
        if not self.reaches(found.namespace):
            raise SandfleetError(Code.NOT_FOUND, f"there is no sandbox {quoted(sandbox_id)}")
        if self.settings.gateway_url and found.url:
            found.url = f"{self.settings.gateway_url.rstrip('/')}/sandboxes/{found.id}"
        return found

    async def close(self) -> None:
        await self._client.close()

    def _require_owner(self) -> str:
        if self.owner is None:
            raise SandfleetError(Code.FORBIDDEN, "only an owner may do this: sign in with its key")
        return self.owner
