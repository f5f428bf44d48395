"""One sandbox: its fields, resources, previews, network, snapshots and forks."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime
from urllib.parse import urlsplit

from aiohttp import web

from sandfleet.client import AsyncClient, SandboxInfo, SnapshotInfo
from sandfleet.console.routing import Routes, poll, read_json
from sandfleet.console.screens.inside import distrusting_agent, entered
from sandfleet.console.viewer import Viewer
from sandfleet.kube import Json
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.requests import Identifier, Lifetime, Request

PATH = "/api/sandboxes/{id}"
FIELDS_SECONDS = 1
LIST_SECONDS = 2
USAGE_SECONDS = 5
MAX_SAMPLES = 720
MAX_SNAPSHOTS = 500

routes = Routes()


class Extension(Request):
    lifetime_seconds: Lifetime


class Preview(Request):
    port: int
    path: str = "/"


class NewSnapshot(Request):
    id: Identifier
    name: str | None = None
    move_name: bool = False


class NewFork(Request):
    id: Identifier
    count: int


async def seen(viewer: Viewer, request: web.Request) -> SandboxInfo:
    sandbox = request.match_info["id"]
    return await (viewer.admin.get(sandbox) if viewer.is_admin else viewer.sandbox(sandbox))


def reader_for(viewer: Viewer, sandbox: SandboxInfo) -> AsyncClient:
    """For the verbs that change nothing and return no token, which the administrator asks as the owner."""
    return AsyncClient(owner=sandbox.owner, bus=viewer.bus) if viewer.is_admin else viewer.client


@routes.feed(PATH)
async def fields(viewer: Viewer, request: web.Request) -> AsyncIterator[object]:
    async for sandbox in poll(lambda: seen(viewer, request), FIELDS_SECONDS):
        yield sandbox


@routes.post(f"{PATH}/extend")
async def extend(viewer: Viewer, request: web.Request) -> SandboxInfo:
    extension, sandbox = Extension.check(await read_json(request)), await entered(viewer, request)
    await sandbox.extend(extension.lifetime_seconds)
    return sandbox


@routes.feed(f"{PATH}/usage")
async def usage(viewer: Viewer, request: web.Request) -> AsyncIterator[object]:
    """The samples that the agent keeps, and then those from the last one on."""
    sandbox, since = await entered(viewer, request), None

    async def latest() -> list[Json]:
        nonlocal since
        if samples := (await sandbox.usage(since=since))[-MAX_SAMPLES:]:
            since = datetime.fromtimestamp(samples[-1].timestamp_unix, UTC)
        return [each.plain() for each in samples]

    with distrusting_agent():
        async for samples in poll(latest, USAGE_SECONDS):
            yield samples


@routes.post(f"{PATH}/preview")
async def preview(viewer: Viewer, request: web.Request) -> Json:
    """Only the address. The console never fetches or serves a sandbox's page."""
    wanted = Preview.check(await read_json(request))
    # Not the handle of `entered`, whose URL is the console's own way to the gateway.
    sandbox = await viewer.client.get((await entered(viewer, request)).id)
    url = sandbox.preview_url(wanted.port, wanted.path)
    if urlsplit(url).netloc == urlsplit(request.headers.get("Origin", str(request.url))).netloc:
        message = "this preview would have the console's own origin: give the claimer a --domain for previews"
        raise SandfleetError(Code.FORBIDDEN, message)
    return {"url": url}


@routes.put(f"{PATH}/network")
async def update_network(viewer: Viewer, request: web.Request) -> SandboxInfo:
    sandbox = await entered(viewer, request)
    await sandbox.update_network(await read_json(request))
    return sandbox


@routes.feed(f"{PATH}/denials")
async def denials(viewer: Viewer, request: web.Request) -> AsyncIterator[object]:
    sandbox = await seen(viewer, request)
    client = reader_for(viewer, sandbox)
    async for reply in poll(lambda: client.denials(sandbox.id), LIST_SECONDS):
        yield reply


@routes.feed(f"{PATH}/snapshots")
async def snapshots(viewer: Viewer, request: web.Request) -> AsyncIterator[object]:
    sandbox = await seen(viewer, request)
    client = reader_for(viewer, sandbox)

    async def newest() -> list[SnapshotInfo]:
        return (await client.snapshots(sandbox=sandbox.id))[:MAX_SNAPSHOTS]

    async for found in poll(newest, LIST_SECONDS):
        yield found


@routes.post(f"{PATH}/snapshots")
async def take_snapshot(viewer: Viewer, request: web.Request) -> SnapshotInfo:
    wanted, sandbox = NewSnapshot.check(await read_json(request)), await entered(viewer, request)
    if wanted.name and not wanted.move_name:
        others = await viewer.client.snapshots(namespace=viewer.namespace)
        if any(each.name == wanted.name for each in others):
            raise SandfleetError(Code.CONFLICT, f"another snapshot has the name {wanted.name}")
    return await sandbox.take_snapshot(id=wanted.id, name=wanted.name)


@routes.delete("/api/snapshots/{snapshot}")
async def delete_snapshot(viewer: Viewer, request: web.Request) -> SnapshotInfo:
    return await viewer.client.delete_snapshot(request.match_info["snapshot"], namespace=viewer.namespace)


@routes.post(f"{PATH}/forks")
async def fork(viewer: Viewer, request: web.Request) -> Json:
    wanted = NewFork.check(await read_json(request))
    made = await (await entered(viewer, request)).fork(wanted.count, id=wanted.id)
    return {
        "sandboxes": [each.id for each in made.sandboxes],
        "failures": [{"id": each.claim, **each.error.info.plain()} for each in made.children if each.error],
    }
