"""The table of sandboxes: its rows as they change, claims, and actions on many at once."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Annotated, Any, Literal, cast

from aiohttp import web
from pydantic import Field

from sandfleet.client import SandboxChanges, SandboxInfo
from sandfleet.client.claiming import ClaimedSandbox, claim_request
from sandfleet.client.options import ClaimOptions
from sandfleet.console.routing import Routes, read_json
from sandfleet.console.viewer import Viewer
from sandfleet.kube import Json
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.requests import Identifier, Request
from sandfleet.runtime.tasks import for_each

MAX_ROWS = 50_000
MAX_MESSAGE_CHARS = 300
MAX_CLAIMED = 100
MAX_TARGETS = 100
ACTIONS_AT_ONCE = 16
ROW_FIELDS = {
    *("id", "owner", "claim", "batch", "state", "reason", "pool", "template", "cluster", "namespace"),
    *("claimed_at", "expires_at", "pauses_at", "labels"),
}

routes = Routes()


class Claims(Request):
    """The form of a claim. The claim's own request checks each value."""

    count: int = Field(default=1, ge=1, le=MAX_CLAIMED)
    id: str
    """The name of the claim, or of the batch if there are several."""
    pool: str | None = None
    template: str | None = None
    snapshot: str | None = None
    lifetime_seconds: float | None = None
    pause_when_idle_seconds: float | None = None
    auto_resume: bool | None = None
    previews: str | None = None
    labels: dict[str, str] | None = None


class Action(Request):
    verb: Literal["release", "pause", "resume"]
    sandboxes: Annotated[list[Identifier], Field(min_length=1, max_length=MAX_TARGETS)]
    accept_data_loss: bool = False


def row_of(sandbox: SandboxInfo) -> Json:
    row = sandbox.model_dump(mode="json", include=ROW_FIELDS, exclude_none=True)
    return row | ({"message": sandbox.message[:MAX_MESSAGE_CHARS]} if sandbox.message else {})


@routes.feed("/api/sandboxes")
async def rows(viewer: Viewer, request: web.Request) -> AsyncIterator[Json]:
    """The list in pages, and from then on only its changes."""
    selector, batch = request.query.get("selector", ""), request.query.get("batch") or None
    source, owner = request.query.get("forkedFrom"), request.query.get("owner") or None
    watch: AsyncGenerator[SandboxChanges[Any]] = (
        viewer.admin.watch(selector, batch=batch, owner=owner)
        if viewer.is_admin
        else viewer.client.watch(selector, batch=batch)
    )
    shown: set[str] = set()
    was_complete = False
    async with contextlib.aclosing(watch):
        async for news in watch:
            changed = [
                each
                for each in news.changed
                if viewer.reaches(each.namespace) and source in (None, each.forked_from)
            ]
            gone = [each for each in news.gone if each in shown]
            shown.difference_update(gone)
            shown.update(each.id for each in changed)
            if len(shown) > MAX_ROWS:
                message = f"over {MAX_ROWS:,} sandboxes match: give labels or a batch to see fewer"
                raise SandfleetError(Code.INVALID, message)
            if changed or gone or news.is_complete != was_complete:
                yield {"changed": [*map(row_of, changed)], "gone": gone, "isComplete": news.is_complete}
            was_complete = news.is_complete


@routes.get("/api/claimable")
async def claimable(viewer: Viewer, _: web.Request) -> Json:
    """What a claim can name. A built template is offered by its name, and not by its pool's."""
    warm: dict[str, int] = {}
    for pool in await viewer.client.pools(viewer.namespace):
        if not pool.owner:
            warm[pool.name] = warm.get(pool.name, 0) + pool.available
    return {"pools": [{"name": name, "available": count} for name, count in sorted(warm.items())]}


@routes.get("/api/claimable/templates")
async def claimable_templates(viewer: Viewer, _: web.Request) -> list[str]:
    """Apart from the pools, since a fleet need not run the template builder."""
    templates = await viewer.client.templates.list(namespace=viewer.namespace)
    return [each.name for each in templates if each.build and not each.is_pool]


@routes.post("/api/sandboxes")
async def claim(viewer: Viewer, request: web.Request) -> Json:
    form = Claims.check(await read_json(request))
    given = form.model_dump(by_alias=False, exclude={"count", "id", "pool"}, exclude_none=True)
    options = cast("ClaimOptions", given | {"namespace": viewer.namespace})
    if form.count == 1:
        options["id"] = form.id
        wanted, was_served = claim_request(form.pool, options), await _is_repeated(viewer, form.id, None)
        result = await viewer.link.claim(wanted, is_repeatable=True, was_served=was_served)
        sandbox = ClaimedSandbox.from_result(result)
        sandbox.check_unspent("name")
        return {"sandboxes": [sandbox.id], "failures": []}
    options["batch"] = form.id
    batch = viewer.client.claim_batch(form.pool, form.count, **options)
    names = [f"{form.id}-{index}" for index in range(form.count)]
    await for_each(names, lambda name: _is_repeated(viewer, name, form.id), at_once=ACTIONS_AT_ONCE)
    results = [each async for each in batch]
    return {
        "sandboxes": [each.sandbox.id for each in results if each.sandbox],
        "failures": [{"id": each.claim, **each.error.info.plain()} for each in results if each.error],
    }


@routes.post("/api/sandbox-actions")
async def act(viewer: Viewer, request: web.Request) -> Json:
    """One sandbox's failure stops no other."""
    action = Action.check(await read_json(request))
    perform, failures = _performer(viewer, action), []

    async def attempt(sandbox: str) -> None:
        try:
            await perform(sandbox)
        except SandfleetError as error:
            failures.append({"id": sandbox, **error.info.plain()})

    await for_each(action.sandboxes, attempt, at_once=ACTIONS_AT_ONCE)
    return {"failures": failures}


async def _is_repeated(viewer: Viewer, claim: str, batch: str | None) -> bool:
    """Whether this form was served before. Raises `conflict` if the name is another claim's.

    A page that is closed withdraws its claims by their names, which the owner's namespaces share.
    """
    try:
        found = await viewer.client.get(claim=claim)
        if viewer.reaches(found.namespace) and found.batch == batch:
            return True
    except SandfleetError as error:
        if error.code == Code.NOT_FOUND:
            return False
        if error.code != Code.WRONG_STATE:  # Which is the answer about one that waits.
            raise
    raise SandfleetError(Code.CONFLICT, f"another claim has the name {claim}")


def _performer(viewer: Viewer, action: Action) -> Callable[[str], Awaitable[Any]]:
    if viewer.is_admin and action.verb == "release":
        return viewer.admin.release
    client = viewer.client

    async def perform(sandbox: str) -> None:
        await viewer.sandbox(sandbox)  # The verbs would also reach the owner's other namespaces.
        if action.verb == "release":
            await client.release(sandbox)
        else:
            change = client.pause if action.verb == "pause" else client.resume
            await change(sandbox, accept_data_loss=action.accept_data_loss)

    return perform
