"""Templates, their builds and the builds' logs. The administrator reads every owner's, and changes none."""

import asyncio
from collections.abc import AsyncIterator

from aiohttp import web

from sandfleet.client.link import Link
from sandfleet.client.templates.building import log_pages
from sandfleet.client.templates.calls import AsyncTemplates
from sandfleet.console.routing import FETCH_SECONDS, Routes, poll
from sandfleet.console.viewer import Viewer
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.requests import check_owner

routes = Routes()


@routes.feed("/api/templates")
def templates(viewer: Viewer, _: web.Request) -> AsyncIterator[object]:
    async def fetch() -> object:
        try:
            if viewer.is_admin:
                found = await viewer.admin.templates()
            else:
                found = await viewer.client.templates.list(namespace=viewer.namespace)
        except SandfleetError as error:
            if error.code not in (Code.UNAVAILABLE, Code.FORBIDDEN):
                raise
            return {"templates": [], "problem": error.message}  # An installation may do without the builder.
        return {"templates": [template for template in found if not template.is_pool]}

    return poll(fetch)


@routes.feed("/api/templates/{namespace}/{owner}/{name}")
def template(viewer: Viewer, request: web.Request) -> AsyncIterator[object]:
    calls, name = AsyncTemplates(_reading_link(viewer, request)), request.match_info["name"]
    namespace = viewer.namespace_for(request.match_info["namespace"])

    async def fetch() -> object:
        builds, tags = await asyncio.gather(
            calls.builds(name, namespace=namespace), calls.tags(name, namespace=namespace)
        )
        return {"builds": builds, "tags": tags}

    return poll(fetch)


@routes.feed("/api/builds/{namespace}/{owner}/{build}")
async def build(viewer: Viewer, request: web.Request) -> AsyncIterator[object]:
    """Each message has the build, and the entries of its log that are new."""
    namespace = viewer.namespace_for(request.match_info["namespace"])
    named = {"build": request.match_info["build"], "namespace": namespace}
    pages, last = log_pages(_reading_link(viewer, request), named, follow=True), None
    while page := await asyncio.wait_for(anext(pages, None), FETCH_SECONDS):
        if page.logs or page.build != last:
            yield page
        last = page.build


@routes.post("/api/builds/{build}/cancel")
async def cancel(viewer: Viewer, request: web.Request) -> object:
    return await viewer.client.templates.cancel(request.match_info["build"], namespace=viewer.namespace)


@routes.delete("/api/templates/{name}")
async def delete(viewer: Viewer, request: web.Request) -> object:
    return await viewer.client.templates.delete(request.match_info["name"], namespace=viewer.namespace)


def _reading_link(viewer: Viewer, request: web.Request) -> Link:
    owner = request.match_info["owner"]
    if viewer.is_admin:
        check_owner(owner)
        return Link(None, owner, viewer.bus)
    if owner != viewer.owner:
        raise SandfleetError(Code.NOT_FOUND, "there is no such template")
    return viewer.link
