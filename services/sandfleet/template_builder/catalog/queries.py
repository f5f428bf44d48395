"""The verbs that read templates and builds."""

import heapq
from dataclasses import dataclass
from datetime import UTC, datetime

from sandfleet.bus import Bus
from sandfleet.kube import HUB, Key
from sandfleet.messages import templates as messages
from sandfleet.messages.base import moment
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.templates import DEFAULT_TAG, BuildInfo, Reference, TagInfo, TemplateInfo
from sandfleet.resources.templates.objects import Build, TemplateId
from sandfleet.resources.templates.resolving import last_given, not_resolved, resolve
from sandfleet.template_builder.building.logs import read_log
from sandfleet.template_builder.catalog.provided import Provided
from sandfleet.template_builder.catalog.retention import standing
from sandfleet.template_builder.state import State

# Less than NATS carries in one message.
PAGE_BYTES = 512 << 10


@dataclass(frozen=True)
class Queries:
    state: State
    bus: Bus

    async def build_status(
        self, owner: str, request: messages.BuildStatusRequest
    ) -> messages.BuildStatusReply:
        # The build first: its log is whole before it ends.
        build = await self.find_build(owner, request)
        logs = await read_log(self.bus, build, request.logs_offset, request.limit, request.level)
        return messages.BuildStatusReply(build=self.build_info(build), logs=logs)

    async def template(self, owner: str, request: messages.TemplateRequest) -> messages.TemplateReply:
        reference = Reference.parse(request.template)
        template = TemplateId(request.namespace, owner, reference.name)
        builds = list(self.state.builds_of[template])
        if not builds and (pool := Provided.find(self.state, template)) and pool.answers_to(reference):
            return messages.TemplateReply(template=pool.template_info())
        build = resolve(reference, builds) if reference.tag or reference.build else _foremost(builds)
        if build is None or (request.ready and not build.is_ready):
            raise not_resolved(reference, builds)
        return messages.TemplateReply(template=self.template_info(builds, build))

    async def templates(self, owner: str, request: messages.TemplatesRequest) -> messages.TemplatesReply:
        state, namespace = self.state, request.namespace
        own = {each.id.name for each in state.templates_of[owner] if each.id.namespace == namespace}
        later = (
            template
            for name in own | {pool.key.name for pool in state.provided_in[namespace]}
            if name > request.page_token
            and (
                state.builds_of.count(template := TemplateId(namespace, owner, name))
                or Provided.find(state, template)
            )
        )
        found, page, size = heapq.nsmallest(request.limit + 1, later), [], 0
        for template in found[: request.limit]:
            builds = self.builds_or_pool(template)
            page.append(
                builds.template_info() if isinstance(builds, Provided) else self.template_info(builds)
            )
            if (size := size + len(page[-1].encode())) > PAGE_BYTES:
                break
        token = page[-1].name if len(found) > len(page) else None
        return messages.TemplatesReply(templates=page, next_page_token=token)

    async def templates_of_all(self, request: messages.AdminTemplatesRequest) -> messages.TemplatesReply:
        tokens = {"/".join(build.template): build.template for build in self.state.builds.values()}
        page, size = [], 0
        for token in sorted(token for token in tokens if token > request.page_token):
            page.append(self.template_info(list(self.state.builds_of[tokens[token]])))
            page[-1].owner = tokens[token].owner
            if (size := size + len(page[-1].encode())) > PAGE_BYTES:
                return messages.TemplatesReply(templates=page, next_page_token=token)
        return messages.TemplatesReply(templates=page)

    async def builds(self, owner: str, request: messages.BuildsRequest) -> messages.BuildsReply:
        builds = self.builds_or_pool(TemplateId(request.namespace, owner, request.template))
        infos = [builds.build_info()] if isinstance(builds, Provided) else map(self.build_info, builds)
        wanted = (
            info
            for info in infos
            if (not request.states or info.state in request.states)
            and (not request.tags or set(request.tags) & set(info.tags))
            and (not request.page_token or _page_token(info) < request.page_token)
        )
        found, page, size = heapq.nlargest(request.limit + 1, wanted, key=_page_token), [], 0
        for info in found[: request.limit]:
            page.append(info)
            if (size := size + len(info.encode())) > PAGE_BYTES:
                break
        token = _page_token(page[-1]) if len(found) > len(page) else None
        return messages.BuildsReply(builds=page, next_page_token=token)

    async def tags(self, owner: str, request: messages.NamedTemplateRequest) -> messages.TagsReply:
        builds = self.builds_or_pool(TemplateId(request.namespace, owner, request.template))
        if isinstance(builds, Provided):
            return messages.TagsReply(tags=[builds.tag_info()])
        ready = standing(builds)
        tags = [
            TagInfo(
                tag=tag,
                build=build.id,
                ready_build=ready[tag].id if tag in ready else None,
                assigned_at=_time(build.tags[tag]),
            )
            for tag in sorted({tag for each in builds for tag in each.tags})
            if (build := last_given(tag, builds))
        ]
        return messages.TagsReply(tags=tags)

    async def find_build(self, owner: str, request: messages.BuildRequest) -> Build:
        """A leader that has just taken over may not have heard of a new build yet."""
        named = (each for each in self.state.builds_by_id[request.namespace, request.build])
        build = next(named, None) or await self.state.builds.get_live(
            Key(HUB, request.namespace, request.build)
        )
        if not build or build.owner != owner or request.template not in (None, build.template.name):
            raise SandfleetError(Code.NOT_FOUND, f"build {request.build} does not exist")
        return build

    def builds_or_pool(self, template: TemplateId) -> list[Build] | Provided:
        found = list(self.state.builds_of[template]) or Provided.find(self.state, template)
        if not found:
            raise not_resolved(Reference(template.name), ())
        return found

    def template_info(self, builds: list[Build], shown: Build | None = None) -> TemplateInfo:
        shown = shown or _foremost(builds) or builds[0]
        template = self.state.templates.get(shown.template.key)
        newest = max(builds, key=lambda build: build.created_at)
        return TemplateInfo(
            name=shown.template.name,
            namespace=shown.template.namespace,
            build=self.build_info(shown),
            newer_build=self.build_info(newest) if newest.created_at > shown.created_at else None,
            build_count=len(builds),
            created_at=_time(template.created_at if template else min(each.created_at for each in builds)),
            updated_at=_time(max(map(_updated_at, builds))),
        )

    def build_info(self, build: Build) -> BuildInfo:
        environment = build.result or build.base
        return BuildInfo(
            id=build.id,
            template=build.template.name,
            namespace=build.key.namespace,
            state=build.phase.lower(),
            tags=list(build.tags),
            cpu_count=build.cpu_count,
            memory_mb=build.memory_mb,
            disk_mb=self.state.stated_policy(build.owner).disk_mb,
            step=None if build.is_ready else build.step,
            message=build.message,
            image=environment and environment.image,
            pool=build.pool,
            created_at=_time(build.created_at),
            updated_at=_time(_updated_at(build)),
            finished_at=moment(build.completed_at),
        )


def _foremost(builds: list[Build]) -> Build | None:
    """That of the tag `default`, or else the newest that is ready, or else the newest."""
    newest = max(builds, key=lambda build: (build.is_ready, build.created_at, build.id), default=None)
    return resolve(Reference("", DEFAULT_TAG), builds) or newest


def _updated_at(build: Build) -> float:
    return max(build.changed_at, build.started_at or 0, build.completed_at or 0)


def _page_token(build: BuildInfo) -> str:
    """Sorts by age, so that pages neither skip nor repeat while builds come and go."""
    return f"{round(build.created_at.timestamp() * 1000):015}-{build.id}"


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
