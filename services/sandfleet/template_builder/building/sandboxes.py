"""The sandboxes in which builds run. They are claimed as the owner, so the owner's limits apply."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, NoReturn, cast

from sandfleet.bus import Bus
from sandfleet.client import AsyncClient, AsyncSandbox
from sandfleet.client.retries import Retries
from sandfleet.envd import building, user_namespace
from sandfleet.envd.identity import BOOT_HEADER
from sandfleet.kube import Kube
from sandfleet.kube.resource import PODS
from sandfleet.messages import subjects
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import State
from sandfleet.resources.sandboxes.checkpoint import digest_of
from sandfleet.resources.schemas.template_models import Environment
from sandfleet.resources.templates.objects import Build
from sandfleet.template_builder.building.logs import BuildLog
from sandfleet.template_builder.policy import repository_of
from sandfleet.template_builder.pool_spec import READY_SECONDS

PUBLISHES = (
    f"{subjects.SUBMIT}.*",
    f"{subjects.RELEASE}.*",
    *(f"{subjects.API}.{verb}.*" for verb in ("get", "explain", "extend", "release")),
)
SUBSCRIBES = (f"{subjects.RESULT}.*.*",)

# It is extended while its build runs, so that it ends soon after a builder that dies.
LIFETIME_SECONDS = 180
RENEW_SECONDS = 30
RELEASE_SECONDS = 5
WAIT_SECONDS = 2
EXPLAIN_SECONDS = 5
_WORTH_WAITING = (Code.QUOTA_EXCEEDED, Code.OVERLOADED, Code.UNAVAILABLE, Code.UNKNOWN_POOL, Code.NO_STOCK)


class SandboxLost(SandfleetError):
    """Through no fault of the step that anybody can tell, so another sandbox may do better."""

    def __init__(self, why: str) -> None:
        super().__init__(Code.UNAVAILABLE, f"the build's sandbox was lost: {why}")


class BuildSandbox:
    """What a build asks of its sandbox besides commands."""

    def __init__(self, client: AsyncClient, sandbox: AsyncSandbox, kube: Kube) -> None:
        self._client = client
        self.sandbox = sandbox
        self._kube = kube
        self._boot: str | None = None

    async def account(self, name: str | None, *, add: bool = False) -> building.Account:
        return cast(building.Account, await self._post(building.ACCOUNT_PATH, {"name": name, "add": add}))

    async def open_folders(self) -> None:
        await Retries().call(lambda: self._send(building.BASE_PATH))

    async def copy(self, copy: building.Copy, archive: AsyncIterable[bytes]) -> None:
        """An error of `archive` is raised as it is, which aiohttp would report as a broken connection."""
        failures: list[SandfleetError] = []

        async def parts() -> AsyncIterator[bytes]:
            try:
                async for part in archive:
                    yield part
            except SandfleetError as error:
                failures.append(error)
                raise

        try:
            await self._send(building.COPY_PATH, params=copy, data=parts())
        except SandfleetError as error:
            raise (failures[0] if failures else error) from None

    async def check_unbroken(self) -> None:
        """A container that restarts has lost what the steps did, and nothing else would show that."""

        async def ask() -> str:
            async with self.sandbox.agent.request("GET", "health") as answer:
                return answer.headers.get(BOOT_HEADER, "")

        boot = await Retries().call(ask)
        if self._boot not in (None, boot):
            raise SandboxLost("its container restarted, perhaps for lack of memory")
        self._boot = boot

    async def blamed(self, error: SandfleetError) -> SandfleetError:
        """Returns the loss of the sandbox if that may be what lies behind the error, or else the error."""
        try:
            now = await self._client.get(self.sandbox.id)
            if now.state != State.RUNNING:
                why = now.message or now.reason
                return SandboxLost(f"it is {now.state}" + (f": {why}" if why else ""))
            await self.check_unbroken()
        except SandboxLost as lost:
            return lost
        except SandfleetError as other:
            if not other.retryable:
                return SandboxLost(other.message)
        return error

    async def pinned(self, environment: Environment) -> Environment:
        """Returns it with the digest that the node has pulled, if the node knows one."""
        if "@" in environment.image:
            return environment
        sandbox = self.sandbox
        if not (
            pod := await self._kube.get(PODS, sandbox.remote_namespace or sandbox.namespace, sandbox.name)
        ):
            raise SandboxLost("its Pod is gone")
        name, statuses = pod["spec"]["containers"][0]["name"], pod["status"].get("containerStatuses", ())
        image_id = next((each.get("imageID", "") for each in statuses if each["name"] == name), "")
        # An image that was loaded into the node by hand has a digest under a name that no registry has.
        is_loaded = environment.provided and repository_of(image_id) != repository_of(environment.image)
        if "@" not in image_id or is_loaded:
            return environment
        return environment.model_copy(update={"image": f"{environment.image}@{digest_of(image_id)}"})

    async def _post(self, path: str, message: dict[str, object]) -> Any:
        return await Retries().call(lambda: self.sandbox.agent.call(path, message))

    async def _send(self, path: str, **options: Any) -> None:
        async with self.sandbox.agent.request("POST", path, **options):
            pass


@dataclass(frozen=True)
class Sandboxes:
    bus: Bus
    kube: Callable[[str], Kube]
    gateway_url: str | None

    @contextlib.asynccontextmanager
    async def claimed(self, build: Build, pool: str, log: BuildLog) -> AsyncIterator[BuildSandbox]:
        async with AsyncClient(owner=build.owner, bus=self.bus) as client:
            try:
                sandbox = await _claim(client, build, pool, log)
                if self.gateway_url:
                    sandbox.url = f"{self.gateway_url.rstrip('/')}/sandboxes/{sandbox.id}"
                renewing = asyncio.create_task(_keep_alive(client, sandbox.id))
                try:
                    yield BuildSandbox(client, sandbox, self.kube(sandbox.cluster))
                finally:
                    renewing.cancel()
            finally:
                await _release(client, log)

    async def release_leftovers(self, build: Build, log: BuildLog) -> None:
        async with AsyncClient(owner=build.owner, bus=self.bus) as client:
            await _release(client, log)


async def _claim(client: AsyncClient, build: Build, pool: str, log: BuildLog) -> AsyncSandbox:
    """Waits out the owner's quota and outages, for as long as the build has time."""
    told = None
    while True:
        claim_id = f"{subjects.BUILD_CLAIM_PREFIX}{secrets.token_hex(8)}"
        refusal = asyncio.create_task(_explain_until_refused(client, claim_id, log))
        claim = asyncio.create_task(
            client.claim(
                pool,
                id=claim_id,
                batch=_batch(log),
                namespace=build.key.namespace,
                create_on_no_stock=True,
                reserve_failed_sandbox=True,  # So that the first failure is the answer.
                timeout_seconds=READY_SECONDS + LIFETIME_SECONDS,
                wait_ready_timeout_seconds=READY_SECONDS,
                lifetime_seconds=LIFETIME_SECONDS,
            )
        )
        try:
            await asyncio.wait((claim, refusal), return_when=asyncio.FIRST_COMPLETED)
            if claim.done():
                return claim.result()
            raise SandfleetError(Code.SETUP_FAILED, refusal.result())
        except SandfleetError as error:
            if error.code not in _WORTH_WAITING:
                why = error.message.rsplit("; it is kept as ", 1)[0]  # It is about to be released.
                raise SandfleetError(error.code, why, retryable=False) from None
            if told != (told := error.code):
                log.add(f"Waiting for a sandbox: {error.message}")
        finally:
            refusal.cancel()
            claim.cancel()
            await asyncio.gather(refusal, claim, return_exceptions=True)
        await asyncio.sleep(WAIT_SECONDS)


async def _explain_until_refused(client: AsyncClient, claim_id: str, log: BuildLog) -> str:
    """Logs what holds the claim up. Returns a cause that only an administrator can remove."""
    told: set[str] = set()
    while True:
        await asyncio.sleep(EXPLAIN_SECONDS)
        with contextlib.suppress(SandfleetError):
            if not (cause := (await client.explain(claim_id)).cause):
                continue
            if cause not in told:
                told.add(cause)
                log.add(f"Waiting for a sandbox: {cause}")
            elif _is_lasting_refusal(cause):  # Not at once: a new namespace refuses for a moment.
                return cause


def _is_lasting_refusal(cause: str) -> bool:
    """Whether the cluster will not run the Pod. A quota frees itself, and so does a node's room."""
    return user_namespace.UNAVAILABLE in cause or ("is forbidden" in cause and "quota" not in cause)


async def _keep_alive(client: AsyncClient, sandbox_id: str) -> NoReturn:
    while True:
        await asyncio.sleep(RENEW_SECONDS)
        with contextlib.suppress(SandfleetError):  # The build's next call finds a sandbox that has ended.
            await client.extend(sandbox_id, lifetime_seconds=LIFETIME_SECONDS)


async def _release(client: AsyncClient, log: BuildLog) -> None:
    with contextlib.suppress(SandfleetError, TimeoutError):  # It ends by itself.
        await asyncio.wait_for(client.release(batch=_batch(log)), RELEASE_SECONDS)


def _batch(log: BuildLog) -> str:
    return f"{subjects.BUILD_CLAIM_PREFIX}{log.id}"
