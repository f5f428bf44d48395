"""The verbs that change templates and builds."""

from dataclasses import dataclass
from functools import partial

from sandfleet import tracing
from sandfleet.kube import HUB, Conflict, Json, Key, NotFound, clock
from sandfleet.messages import templates as messages
from sandfleet.messages.base import format_precise_time
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.templates import DEFAULT_TAG, MAX_TAGS, BuildReply, Reference
from sandfleet.resources import names
from sandfleet.resources.schemas.template_models import Recipe, Step
from sandfleet.resources.templates.objects import (
    REGISTERED_AT_ANNOTATION,
    Build,
    BuildPhase,
    Template,
    TemplateId,
)
from sandfleet.resources.templates.resolving import not_resolved, resolve
from sandfleet.runtime.audit.callers import current_actor
from sandfleet.runtime.tasks import for_each
from sandfleet.runtime.telemetry.event_stream import Events
from sandfleet.template_builder.catalog.admission import BASE_STEP, Admission, belonging_to
from sandfleet.template_builder.catalog.credentials import PullSecrets
from sandfleet.template_builder.catalog.provided import Provided
from sandfleet.template_builder.catalog.queries import Queries
from sandfleet.template_builder.catalog.usage import Usage
from sandfleet.template_builder.state import State

# All of a template's tags fit into one reply.
MAX_TAGS_PER_TEMPLATE = 1000
REMOVALS_AT_ONCE = 16
# Times are stored in thousandths of a second.
_INSTANT = 0.002


@dataclass(frozen=True)
class Changes:
    state: State
    queries: Queries
    admission: Admission
    secrets: PullSecrets
    usage: Usage
    events: Events

    async def register_build(self, owner: str, request: messages.RegisterBuildRequest) -> BuildReply:
        state, key = self.state, Key(HUB, request.namespace, request.id)
        template = TemplateId(request.namespace, owner, Reference.parse(request.template).name)
        async with state.template_locks[template.key], self.admission.owner_locks[owner]:
            build = state.builds.get(key) or await self._create(template, request)
        wanted = template, request.cpu_count, request.memory_mb
        if build is None or (build.template, build.cpu_count, build.memory_mb) != wanted:
            raise SandfleetError(Code.CONFLICT, f"another build has the id {request.id}")
        return self._reply(build)

    async def start_build(self, owner: str, request: messages.StartBuildRequest) -> BuildReply:
        build = await self.queries.find_build(owner, request)
        async with self.state.template_locks[build.template.key]:
            build = await self.queries.find_build(owner, request)
            recipe = await self._recipe(build, request)
            while build.recipe is None and build.phase == BuildPhase.WAITING:
                await self.admission.record_request(build, current_actor.get())
                traced = {"annotations": {names.TRACE_ANNOTATION: tracing.traceparent()}}
                await self.state.builds.write(build, {"metadata": traced, "spec": {"recipe": recipe.plain()}})
                build = await self.queries.find_build(owner, request)
            if build.recipe != recipe:
                why = "was started with another recipe" if build.recipe else f"has failed: {build.message}"
                raise SandfleetError(Code.WRONG_STATE, f"build {build.id} is not waiting: it {why}")
            if build.phase == BuildPhase.WAITING:
                await self.admission.admit(build)
        return self._reply(await self.queries.find_build(owner, request))

    async def cancel_build(self, owner: str, request: messages.BuildRequest) -> BuildReply:
        await self.admission.fail(await self.queries.find_build(owner, request), "cancelled by its owner")
        if (build := await self.queries.find_build(owner, request)).phase == BuildPhase.READY:
            raise SandfleetError(Code.WRONG_STATE, f"build {build.id} is ready, and cannot be cancelled")
        return self._reply(build)

    async def assign_tags(self, owner: str, request: messages.AssignTagsRequest) -> BuildReply:
        reference = Reference.parse(request.template)
        template = TemplateId(request.namespace, owner, reference.name)
        async with self.state.template_locks[template.key]:
            tagged = None
            while tagged is None:
                if (build := resolve(reference, builds := self._own_builds(template))) is None:
                    raise not_resolved(reference, builds)
                if len(tags := list(dict.fromkeys([*build.tags, *request.tags]))) > MAX_TAGS:
                    raise SandfleetError(Code.INVALID, f"a build has at most {MAX_TAGS} tags")
                times = self._giving(template, request.tags)
                tagged = await self._retag(build, tags, times)
        self.events.emit(
            "template_tagged", f"{reference.name} has {', '.join(request.tags)}", **tagged.about()
        )
        return self._reply(tagged)

    async def remove_tags(self, owner: str, request: messages.RemoveTagsRequest) -> messages.TagsReply:
        if DEFAULT_TAG in request.tags:
            raise SandfleetError(Code.INVALID, f"the tag {DEFAULT_TAG} cannot be removed")
        template, removed = TemplateId(request.namespace, owner, request.template), set(request.tags)
        now = format_precise_time(clock.now())
        async with self.state.template_locks[template.key]:
            # The oldest first, or a tag would stand for one older build after another on its way out.
            while holders := [each for each in self._own_builds(template) if removed & each.tags.keys()]:
                build = min(holders, key=lambda each: max(each.tags.get(tag, 0) for tag in removed))
                kept = [tag for tag in build.tags if tag not in removed]
                await self._retag(build, kept, dict.fromkeys(removed & build.tags.keys(), now))
        return await self.queries.tags(owner, request)

    async def delete_template(
        self, owner: str, request: messages.NamedTemplateRequest
    ) -> messages.TemplateReply:
        state, template = self.state, TemplateId(request.namespace, owner, request.template)
        async with state.template_locks[template.key]:
            builds = self._own_builds(template)
            info = self.queries.template_info(builds)
            if count := await self.usage.sandboxes_of(template, builds):
                message = f"the template {template.name} is in use by {count} running or paused sandboxes"
                raise SandfleetError(Code.WRONG_STATE, message)
            # The Template first: the reconciler then finishes a deletion that was interrupted.
            if stored := await state.templates.get_live(template.key):
                await state.templates.remove(stored, unchanged=False)
            await for_each(builds, partial(state.builds.remove, unchanged=False), at_once=REMOVALS_AT_ONCE)
        about = {"owner": owner, "namespace": template.namespace, "object": f"Template/{template.key.name}"}
        self.events.emit("template_deleted", f"{template.name} was deleted by its owner", **about)
        return messages.TemplateReply(template=info)

    async def _create(self, template: TemplateId, request: messages.RegisterBuildRequest) -> Build | None:
        state, times = self.state, self._giving(template, request.all_tags)
        try:
            stored = await self.admission.make_room(template, request.cpu_count, request.memory_mb)
            created = await state.hub.create(names.TEMPLATE_BUILDS, _new_build(stored, request, times))
        except NotFound:
            raise SandfleetError(Code.NOT_FOUND, f"there is no namespace {template.namespace}") from None
        except Conflict:
            return await state.builds.get_live(Key(HUB, request.namespace, request.id))
        return state.builds.apply_response(HUB, created)

    async def _recipe(self, build: Build, request: messages.StartBuildRequest) -> Recipe:
        """A build that is refused fails, so that it does not hold one of its owner's places."""
        recipe = Recipe(
            from_image=request.from_image,
            from_template=request.from_template,
            steps=[Step.model_validate(step.plain()) for step in request.steps],
            start_command=request.start_command or None,
            ready_command=request.ready_command or None,
            force=request.force,
        )
        is_unstarted = build.recipe is None and build.phase == BuildPhase.WAITING
        try:
            if is_unstarted:
                self.admission.check_size(build.owner)
                self.admission.base_of(build, recipe)
            if request.registry and request.from_image:
                namespace, image = build.key.namespace, request.from_image
                recipe.pull_secret = await self.secrets.store(namespace, build.owner, image, request.registry)
        except SandfleetError as error:
            if is_unstarted:
                await self.admission.fail(build, error.message, BASE_STEP)
            raise
        return recipe

    def _giving(self, template: TemplateId, tags: list[str]) -> dict[str, str]:
        """Returns the times to note for these tags. They are the latest, whatever the clocks have done."""
        builds = list(self.state.builds_of[template])
        if len({tag for build in builds for tag in build.tags}.union(tags)) > MAX_TAGS_PER_TEMPLATE:
            message = f"a template has at most {MAX_TAGS_PER_TEMPLATE} tags: remove some"
            raise SandfleetError(Code.QUOTA_EXCEEDED, message, retryable=False)
        latest = max((build.changed_at for build in builds), default=0)
        return dict.fromkeys(tags, format_precise_time(max(clock.now(), latest + _INSTANT)))

    async def _retag(self, build: Build, tags: list[str], times: dict[str, str]) -> Build | None:
        forgotten = dict.fromkeys(build.removed_tags)
        return await self.state.builds.write(build, {"spec": {"tags": tags, "taggedAt": forgotten | times}})

    def _own_builds(self, template: TemplateId) -> list[Build]:
        builds = self.queries.builds_or_pool(template)
        if isinstance(builds, Provided):
            raise SandfleetError(Code.FORBIDDEN, f"{template.name} is an administrator's pool")
        return builds

    def _reply(self, build: Build) -> BuildReply:
        return BuildReply(build=self.queries.build_info(build))


def _new_build(template: Template, request: messages.RegisterBuildRequest, times: dict[str, str]) -> Json:
    meta: Json = belonging_to(template) | {"namespace": request.namespace, "name": request.id}
    meta["labels"][names.OWNER_LABEL] = template.id.owner
    meta["annotations"] = {REGISTERED_AT_ANNOTATION: max(times.values())}
    return {
        "apiVersion": names.TEMPLATE_BUILDS.api_version,
        "kind": "TemplateBuild",
        "metadata": meta,
        "spec": {
            "owner": template.id.owner,
            "template": template.id.name,
            "tags": list(times),
            "taggedAt": times,
            "cpuCount": request.cpu_count,
            "memoryMB": request.memory_mb,
        },
    }
