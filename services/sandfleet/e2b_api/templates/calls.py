"""E2B's calls on templates, their builds and their tags, for the holder of one key."""

import contextlib
import uuid
from collections.abc import Iterator

from aiohttp import web

from sandfleet.client import Code, SandfleetError
from sandfleet.e2b_api import snapshots
from sandfleet.e2b_api.caller import Caller
from sandfleet.e2b_api.errors import ApiError, unsupported
from sandfleet.e2b_api.templates import queries, views
from sandfleet.e2b_api.templates.bodies import NewBuild, NewTags, Recipe, RemovedTags, Visibility
from sandfleet.e2b_api.templates.catalog import Catalog
from sandfleet.kube import Json
from sandfleet.messages.labels import quoted
from sandfleet.messages.requests import is_snapshot_id
from sandfleet.messages.templates import DEFAULT_TAG, Reference


class Templates:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._owner = caller.client.owner
        self._catalog = Catalog(caller)

    async def register_build(self, request: web.Request) -> web.Response:
        new = NewBuild.parse(await request.read())
        build = await self._catalog.register(
            id=str(uuid.uuid4()),
            template=views.reference_in(new.name or new.alias, self._owner),
            tags=_lower(new.tags),
            cpuCount=new.cpu_count,
            memoryMB=new.memory_mb,
        )
        if new.min_free_disk_mb > build.disk_mb:
            await self._catalog.cancel(build.id)  # It would count among the owner's unfinished builds.
            why = f"the administrator lets a sandbox write {build.disk_mb} MiB"
            raise unsupported(f"minFreeDiskMb={new.min_free_disk_mb}", why)
        return web.json_response(views.registered(build, self._owner), status=202)

    async def start_build(self, request: web.Request) -> web.Response:
        recipe = Recipe.parse(await request.read())
        with _wrong_state_as_bad_request():
            await self._catalog.start(
                template=self._named(request),
                build=request.match_info["build"],
                fromTemplate=views.reference_in(recipe.from_template, self._owner) or None,
                **recipe.request_fields(),
            )
        return web.Response(status=202)

    async def build_status(self, request: web.Request) -> web.Response:
        reply = await self._catalog.status(
            template=self._named(request), build=request.match_info["build"], **queries.log(request.query)
        )
        return web.json_response(views.status(reply))

    async def list_builds(self, request: web.Request) -> web.Response:
        name = self._named(request)
        page = await self._catalog.builds(name, **queries.builds(request.query))
        tags = await self._catalog.tags(name)
        return _page([views.listed_build(each, tags) for each in page.builds], page.next_page_token)

    async def find_template(self, request: web.Request) -> web.Response:
        """Frameworks build only what this does not find, so it needs a ready build."""
        template = await self._catalog.get(self._named(request))
        return web.json_response({"templateID": template.name, "public": template.is_pool})

    async def describe_template(self, request: web.Request) -> web.Response:
        template = await self._catalog.get(self._named(request), ready=False)
        latest = default = template.build if template.is_pool else None
        for tag in [] if template.is_pool else await self._catalog.tags(template.name):
            if tag.tag == DEFAULT_TAG:
                latest = await self._catalog.build(tag.build)
                default = await self._catalog.build(tag.ready_build) if tag.ready_build else None
        return web.json_response(views.detail(template, self._owner, latest, default))

    async def list_templates(self, request: web.Request) -> web.Response:
        page = await self._catalog.page(**queries.page(request.query))
        return _page([views.listed(each, self._owner) for each in page.templates], page.next_page_token)

    async def list_all_templates(self, request: web.Request) -> web.Response:
        """The first generation has no pages."""
        queries.refuse_others(request.query)
        listed: list[Json] = []
        token: str | None = ""
        while token is not None:
            page = await self._catalog.page(pageToken=token)
            listed += (views.listed(each, self._owner) for each in page.templates)
            token = page.next_page_token or None
        return web.json_response(listed)

    async def set_visibility(self, request: web.Request) -> web.Response:
        """It can only confirm that a template is private."""
        Visibility.parse(await request.read())
        template = await self._catalog.get(self._named(request), ready=False)
        if template.is_pool:
            raise unsupported("making a pool private", "it is the administrator's")
        return web.json_response({"names": views.names(template.name, self._owner)})

    async def list_tags(self, request: web.Request) -> web.Response:
        return web.json_response(views.usable_tags(await self._catalog.tags(self._named(request))))

    async def assign_tags(self, request: web.Request) -> web.Response:
        asked = NewTags.parse(await request.read())
        given = _lower(asked.tags)
        with _wrong_state_as_bad_request():
            build = await self._catalog.assign_tags(self._catalog.reference(asked.target), given)
        return web.json_response({"tags": given, "buildID": build.id}, status=201)

    async def remove_tags(self, request: web.Request) -> web.Response:
        asked = RemovedTags.parse(await request.read())
        await self._catalog.remove_tags(self._catalog.reference(asked.name), _lower(asked.tags))
        return web.Response(status=204)

    async def delete_template(self, request: web.Request) -> web.Response:
        """The SDKs delete snapshots on this route too."""
        text, client, namespace = request.match_info["id"], self._caller.client, self._caller.namespace
        snapshot = snapshots.reference_in(text, self._owner)
        if snapshot and (is_snapshot_id(snapshot) or await self._means_snapshot(snapshot)):
            await client.delete_snapshot(snapshot, namespace=namespace)
            return web.Response(status=204)
        reference = Reference.parse(self._named(request))
        template = await self._catalog.get(str(reference), ready=False)
        if template.is_pool:
            raise unsupported("deleting a pool's template", "delete its SandboxSet")
        if reference.build or reference.tag not in (None, DEFAULT_TAG):
            raise ApiError(400, f"{quoted(text)} names one build: delete the template, or remove the tag")
        with _wrong_state_as_bad_request():
            await self._catalog.delete(template.name)
        return web.Response(status=204)

    async def _means_snapshot(self, name: str) -> bool:
        """Raises if a template has the name too, since the route does not say which is to go."""
        owned = await self._caller.client.snapshots(namespace=self._caller.namespace)
        if not (found := next((each for each in owned if each.name == name), None)):
            return False
        template = None
        with contextlib.suppress(ApiError):  # No template can have that name, or there is no builder.
            template = await self._catalog.find(self._catalog.reference(name), ready=False)
        if template and not template.is_pool:
            message = f"{quoted(name)} is both a template and a snapshot: first delete {found.id} by id"
            raise ApiError(409, message)
        return True

    def _named(self, request: web.Request) -> str:
        return self._catalog.reference(request.match_info["id"])


def _lower(tags: list[str]) -> list[str]:
    return list(dict.fromkeys(tag.lower() for tag in tags))


def _page(items: list[Json], token: str | None) -> web.Response:
    return web.json_response(items, headers={"X-Next-Token": token} if token else None)


@contextlib.contextmanager
def _wrong_state_as_bad_request() -> Iterator[None]:
    """As E2B answers. Harbor takes 409 for somebody else's build, and waits for that."""
    try:
        yield
    except SandfleetError as error:
        if error.code in (Code.WRONG_STATE, Code.CONFLICT):
            raise ApiError(400, str(error)) from error
        raise
