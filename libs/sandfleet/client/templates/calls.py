"""The calls that build and manage an owner's templates."""

import builtins
from collections.abc import AsyncIterator, Sequence
from typing import Unpack

from sandfleet.client.link import Link
from sandfleet.client.options import documents_options
from sandfleet.client.templates.building import NewBuild, OnLog, log_pages, wait_for
from sandfleet.client.templates.options import BuildOptions
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.templates import (
    AssignTagsRequest,
    BuildInfo,
    BuildReply,
    BuildRequest,
    BuildsReply,
    BuildsRequest,
    BuildStatusReply,
    BuildStatusRequest,
    LogEntry,
    NamedTemplateRequest,
    RemoveTagsRequest,
    TagInfo,
    TagsReply,
    TemplateInfo,
    TemplateReply,
    TemplateRequest,
    TemplatesReply,
    TemplatesRequest,
)


@documents_options
class AsyncTemplates:
    """The calls that build and manage the owner's templates. A `namespace` is by default "default"."""

    def __init__(self, link: Link) -> None:
        self._link = link

    async def build(
        self, template: str, *, on_log: OnLog = None, **options: Unpack[BuildOptions]
    ) -> BuildInfo:
        """Builds a `template`, given as name or name:tag, and returns the ready build.

        `on_log` is called with each entry of the log. Without an id, cancelling the call cancels the build.
        Raises `BuildFailed`, `invalid` for what a build would not honour, and `forbidden` or `quota_exceeded`
        for the owner's limits.
        """
        return await NewBuild(self._link, template, options, on_log).run()

    async def start_build(
        self, template: str, *, on_log: OnLog = None, **options: Unpack[BuildOptions]
    ) -> BuildInfo:
        """Like `build` for a `template`, but returns once it has begun. `on_log` hears only of uploads."""
        return await NewBuild(self._link, template, options, on_log).start()

    async def wait(self, build: str, *, on_log: OnLog = None, namespace: str | None = None) -> BuildInfo:
        """Returns the `build` with this id in a `namespace` once it is ready, or raises `BuildFailed`.

        `on_log` is called with each entry of the log, from the first.
        """
        return await wait_for(self._link, {"build": build, "namespace": namespace}, on_log)

    async def logs(
        self, build: str, *, follow: bool = False, namespace: str | None = None
    ) -> AsyncIterator[LogEntry]:
        """Yields the log of the `build` with this id in a `namespace`, with `follow` to its end."""
        async for page in log_pages(self._link, {"build": build, "namespace": namespace}, follow=follow):
            for entry in page.logs:
                yield entry

    async def get_build(self, build: str, *, namespace: str | None = None) -> BuildInfo:
        """Returns the `build` with this id in a `namespace`, as it is now. Raises `not_found`."""
        request = BuildStatusRequest.check({"build": build, "namespace": namespace, "limit": 0})
        return (await self._link.ask("build-status", request, BuildStatusReply)).build

    async def cancel(self, build: str, *, namespace: str | None = None) -> BuildInfo:
        """Stops the `build` with this id in a `namespace`, unless it has ended, and returns it."""
        request = BuildRequest.check({"build": build, "namespace": namespace})
        return (await self._link.ask("cancel-build", request, BuildReply)).build

    async def get(self, template: str, *, namespace: str | None = None) -> TemplateInfo:
        """Returns a `template` of a `namespace`, given as name, name:tag or name:buildID, with that build.

        Raises `not_found` unless it has such a build that is ready.
        """
        request = TemplateRequest.check({"template": template, "namespace": namespace})
        return (await self._link.ask("template", request, TemplateReply)).template

    async def exists(self, template: str, *, namespace: str | None = None) -> bool:
        """Returns whether `get` finds the `template` in a `namespace`."""
        try:
            await self.get(template, namespace=namespace)
        except SandfleetError as error:
            if error.code != Code.NOT_FOUND:
                raise
            return False
        return True

    async def list(self, *, namespace: str | None = None) -> builtins.list[TemplateInfo]:
        """Returns the owner's templates in a `namespace`, and the pools that it may claim from, by name."""
        request = TemplatesRequest.check({"namespace": namespace, "limit": 500})
        pages = self._link.pages("templates", request, TemplatesReply)
        return [template async for page in pages for template in page.templates]

    async def builds(self, template: str, *, namespace: str | None = None) -> builtins.list[BuildInfo]:
        """Returns the builds of the `template` with this name in a `namespace`, newest first."""
        request = BuildsRequest.check({"template": template, "namespace": namespace})
        pages = self._link.pages("builds", request, BuildsReply)
        return [build async for page in pages for build in page.builds]

    async def tags(self, template: str, *, namespace: str | None = None) -> builtins.list[TagInfo]:
        """Returns the tags of the `template` with this name in a `namespace`. Raises `not_found`."""
        request = NamedTemplateRequest.check({"template": template, "namespace": namespace})
        return (await self._link.ask("tags", request, TagsReply)).tags

    async def tag(
        self, template: str, tags: str | Sequence[str], *, namespace: str | None = None
    ) -> BuildInfo:
        """Gives `tags` to the ready build that `template` names in a `namespace`, and returns the build."""
        request = AssignTagsRequest.check(
            {"template": template, "tags": _listed(tags), "namespace": namespace}
        )
        return (await self._link.ask("assign-tags", request, BuildReply)).build

    async def untag(
        self, template: str, tags: str | Sequence[str], *, namespace: str | None = None
    ) -> builtins.list[TagInfo]:
        """Removes `tags` from the `template` with this name in a `namespace`, and returns the other tags."""
        request = RemoveTagsRequest.check(
            {"template": template, "tags": _listed(tags), "namespace": namespace}
        )
        return (await self._link.ask("remove-tags", request, TagsReply)).tags

    async def delete(self, template: str, *, namespace: str | None = None) -> TemplateInfo:
        """Deletes the `template` with this name in a `namespace`, with all its builds, and returns it.

        Raises `not_found`, and `wrong_state` while a claimed sandbox uses it.
        """
        request = NamedTemplateRequest.check({"template": template, "namespace": namespace})
        return (await self._link.ask("delete-template", request, TemplateReply)).template


def _listed(tags: str | Sequence[str]) -> list[str]:
    return [tags] if isinstance(tags, str) else list(tags)
