"""The template builder's verbs, for one caller."""

from collections.abc import Sequence
from typing import Any, TypeVar

from sandfleet.client import Code, SandfleetError
from sandfleet.e2b_api.caller import Caller
from sandfleet.e2b_api.errors import ApiError, no_such_template
from sandfleet.e2b_api.templates.views import reference_in
from sandfleet.messages.replies import Reply
from sandfleet.messages.templates import (
    TEMPLATE_VERBS,
    BuildInfo,
    BuildReply,
    BuildsReply,
    BuildStatusReply,
    Reference,
    TagInfo,
    TagsReply,
    TemplateInfo,
    TemplateReply,
    TemplatesReply,
)

PATIENCE_SECONDS = 5
# A build outlasts the change to another builder, and the SDKs give up on it after one failed poll.
POLL_PATIENCE_SECONDS = 45

R = TypeVar("R", bound=Reply)


class Catalog:
    """Keyword arguments are the fields of each verb's request."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    def reference(self, text: str) -> str:
        """Of a template that is to exist already, so one that is malformed is not found."""
        try:
            return str(Reference.parse(reference_in(text, self._caller.client.owner)))
        except ValueError as error:
            raise no_such_template(text, str(error)) from None

    async def find(self, reference: str, **fields: Any) -> TemplateInfo | None:
        try:
            return await self.get(reference, **fields)
        except SandfleetError as error:
            if error.code != Code.NOT_FOUND:
                raise
            return None

    async def get(self, reference: str, **fields: Any) -> TemplateInfo:
        return (await self._ask("template", TemplateReply, template=reference, **fields)).template

    async def page(self, **fields: Any) -> TemplatesReply:
        return await self._ask("templates", TemplatesReply, **fields)

    async def delete(self, name: str) -> None:
        await self._ask("delete-template", Reply, template=name)

    async def register(self, **fields: Any) -> BuildInfo:
        return (await self._ask("register-build", BuildReply, **fields)).build

    async def start(self, **fields: Any) -> BuildInfo:
        return (await self._ask("start-build", BuildReply, **fields)).build

    async def cancel(self, build_id: str) -> None:
        await self._ask("cancel-build", BuildReply, build=build_id)

    async def status(self, **fields: Any) -> BuildStatusReply:
        return await self._ask("build-status", BuildStatusReply, POLL_PATIENCE_SECONDS, **fields)

    async def build(self, build_id: str) -> BuildInfo:
        return (await self.status(build=build_id, limit=0)).build

    async def builds(self, name: str, **fields: Any) -> BuildsReply:
        return await self._ask("builds", BuildsReply, template=name, **fields)

    async def tags(self, name: str) -> list[TagInfo]:
        return (await self._ask("tags", TagsReply, template=name)).tags

    async def assign_tags(self, reference: str, tags: Sequence[str]) -> BuildInfo:
        return (await self._ask("assign-tags", BuildReply, template=reference, tags=tags)).build

    async def remove_tags(self, name: str, tags: Sequence[str]) -> None:
        await self._ask("remove-tags", Reply, template=name, tags=tags)

    async def _ask(
        self,
        verb: str,
        reply_type: type[R],
        patience_seconds: float = PATIENCE_SECONDS,
        /,
        **fields: Any,
    ) -> R:
        request = TEMPLATE_VERBS[verb][0].check({"namespace": self._caller.namespace, **fields})
        try:
            return await self._caller.link.ask(verb, request, reply_type, patience_seconds=patience_seconds)
        except SandfleetError as error:
            if error.code == Code.UNAVAILABLE:
                raise ApiError(503, str(error)) from error
            raise
