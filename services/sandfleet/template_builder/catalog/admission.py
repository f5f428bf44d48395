"""Lets a build begin, or fails it. Those of the verbs and those that kubectl wrote pass the same checks."""

from sandfleet.kube import HUB, Conflict, Json, clock
from sandfleet.messages.actors import KUBECTL, Actor
from sandfleet.messages.base import format_precise_time
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.event_types import Act
from sandfleet.messages.templates import Reference, step_problem
from sandfleet.resources import names
from sandfleet.resources.schemas.template_models import Environment, Recipe
from sandfleet.resources.templates.objects import Build, BuildPhase, Template, TemplateId
from sandfleet.resources.templates.resolving import not_resolved, resolve
from sandfleet.runtime.audit.log import AuditLog, Entry
from sandfleet.runtime.signals import KeyedLocks
from sandfleet.runtime.telemetry.event_stream import Events
from sandfleet.template_builder.catalog.provided import Provided
from sandfleet.template_builder.catalog.retention import supersedes
from sandfleet.template_builder.state import State

MAX_UNFINISHED_BUILDS = 10_000
BASE_STEP = "base"
# Harbor waits for its turn only if it finds these words.
TOO_MANY_BUILDS = "has reached the maximum number of concurrent template builds"


def belonging_to(template: Template) -> Json:
    """The metadata of its builds."""
    owner = {"apiVersion": names.TEMPLATES.api_version, "kind": "Template"}
    return {
        "labels": {names.BUILD_OF_LABEL: template.key.name},
        "ownerReferences": [owner | {"name": template.key.name, "uid": template.uid}],
    }


class Admission:
    def __init__(self, state: State, events: Events, audit_log: AuditLog) -> None:
        self._audit_log = audit_log
        self._state = state
        self._events = events
        self.owner_locks: KeyedLocks[str] = KeyedLocks()
        """Held from `make_room` until the build counts."""

    async def make_room(self, template: TemplateId, cpu_count: int, memory_mb: int) -> Template:
        """Checks that the owner may have one more such build. Returns its Template, which may be new."""
        state, owner = self._state, template.owner
        state.check_access(owner, template.namespace)
        policy = state.policy(owner, template.namespace)
        policy.check_sizes(cpu_count, memory_mb)
        present = await state.templates.get_live(template.key)
        if present and (present.deleting or present.id != template):
            raise SandfleetError(Code.CONFLICT, f"the template {template.name} is being deleted")
        if not present and Provided.find(state, template):
            raise SandfleetError(Code.CONFLICT, f"the name {template.name} is taken by a pool")
        policy.check_templates(owner, state.templates_of.count(owner), is_new=not present)
        self._check_builds(template, policy.max_builds)
        return present or await self._create(template)

    def check_size(self, owner: str) -> None:
        megabytes = self._state.settings.max_build_megabytes
        if self._state.room_used_by(owner) > 1:
            message = f"{owner}'s TemplateBuilds fill their {megabytes} MiB: delete templates or remove tags"
            raise SandfleetError(Code.QUOTA_EXCEEDED, message, retryable=False)

    def base_of(self, build: Build, recipe: Recipe) -> Environment:
        """Returns what the recipe starts from, if the owner may build it."""
        state, namespace = self._state, build.key.namespace
        state.check_access(build.owner, namespace)
        policy = state.policy(build.owner, namespace)
        policy.check_sizes(build.cpu_count, build.memory_mb)
        policy.check_templates(build.owner, state.templates_of.count(build.owner), is_new=False)
        for number, step in enumerate(recipe.steps or (), 1):
            if problem := step_problem(step.type, step.args, step.files_hash):
                raise SandfleetError(Code.INVALID, f"step {number}: {problem}")
        if recipe.from_template is None:
            secrets = [recipe.pull_secret] if recipe.pull_secret else None
            base = Environment(image=recipe.from_image or "", pull_secrets=secrets)
        else:
            base = self._result_of(build.template, recipe.from_template)
        policy.check_image(base)
        return base

    async def record_request(self, build: Build, actor: Actor) -> None:
        """Nothing is built without its audit event. The first to record a build has asked for it."""
        about = build.about() | {"template": build.template.name, "build": build.id}
        message = f"asked for build {build.id} of {build.template.name}"
        entry = Entry(build.uid, Act.BUILD_REQUESTED, actor, clock.now(), message, about)
        if not self._audit_log.has_stored(entry.subject):
            await self._audit_log.store(entry)

    async def admit(self, build: Build) -> None:
        """For a waiting build that has its recipe."""
        assert build.recipe
        await self.record_request(build, KUBECTL)
        try:
            base = self.base_of(build, build.recipe)
        except SandfleetError as error:
            return await self.fail(build, error.message, BASE_STEP)
        status = {"phase": BuildPhase.BUILDING, "base": base.plain(), "startTime": _now()}
        if not await self._state.builds.write_status(build, status):
            return None
        for other in list(self._state.builds_of[build.template]):
            if other.phase == BuildPhase.BUILDING and supersedes(build, other):
                await self.fail(other, f"cancelled, because the newer build {build.id} has taken its tags")
        return None

    async def fail(self, build: Build, message: str, step: str | None = None) -> None:
        """Unless it has ended. Its progress changes its version, so the write may have to be repeated."""
        status = {"phase": BuildPhase.ERROR, "message": message, "step": step, "completionTime": _now()}
        while (present := self._state.builds.get(build.key)) and present.uid == build.uid:
            if present.is_finished:
                return
            if await self._state.builds.write_status(present, status):
                text = f"build {build.id} of {build.template.name}: {message}"
                self._events.emit("template_build_failed", text, **build.about())

    def _check_builds(self, template: TemplateId, most: int) -> None:
        """Builds of one template count once, since frameworks start one for each sample."""
        owner = template.owner
        self.check_size(owner)
        counted = [build for build in self._state.unfinished_of[owner] if build.template_uid]
        busy = {build.template for build in counted}
        if template not in busy and len(busy) >= most:
            message = f"{owner} {TOO_MANY_BUILDS}, which is {most}"
            raise SandfleetError(Code.QUOTA_EXCEEDED, message, retryable=most > 0)
        if len(counted) >= MAX_UNFINISHED_BUILDS:
            message = f"{owner} {TOO_MANY_BUILDS}: {MAX_UNFINISHED_BUILDS} are unfinished"
            raise SandfleetError(Code.QUOTA_EXCEEDED, message)

    async def _create(self, template: TemplateId) -> Template:
        obj = {
            "apiVersion": names.TEMPLATES.api_version,
            "kind": "Template",
            "metadata": {
                "namespace": template.namespace,
                "name": template.key.name,
                "labels": {names.OWNER_LABEL: template.owner},
            },
            "spec": {"owner": template.owner, "name": template.name},
        }
        try:
            return self._state.templates.apply_response(
                HUB, await self._state.hub.create(names.TEMPLATES, obj)
            )
        except Conflict:
            raise SandfleetError(
                Code.UNAVAILABLE, f"the template {template.name} has just been made"
            ) from None

    def _result_of(self, own: TemplateId, text: str) -> Environment:
        try:
            reference = Reference.parse(text)
        except ValueError as error:
            raise SandfleetError(Code.INVALID, f"fromTemplate: {error}") from None
        template = own._replace(name=reference.name)
        builds = list(self._state.builds_of[template])
        if (build := resolve(reference, builds)) and build.result:
            return build.result
        if not builds and (pool := Provided.find(self._state, template)) and pool.answers_to(reference):
            return pool.environment()
        raise not_resolved(reference, builds)


def _now() -> str:
    return format_precise_time(clock.now())
