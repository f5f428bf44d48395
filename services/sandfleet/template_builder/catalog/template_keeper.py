"""Reconciles a Template with its builds: takes in those of kubectl, and removes the old."""

import math
from dataclasses import dataclass

from sandfleet.kube import HUB, Json, Key, clock
from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.templates import DEFAULT_TAG
from sandfleet.resources import names
from sandfleet.resources.templates.objects import Build, BuildPhase, Template
from sandfleet.runtime.controller.reconciler import NotYet, earliest
from sandfleet.template_builder.catalog.admission import Admission, belonging_to
from sandfleet.template_builder.catalog.namespaces import DefaultNamespaces
from sandfleet.template_builder.catalog.retention import removal_times, standing
from sandfleet.template_builder.catalog.usage import Usage
from sandfleet.template_builder.pools import Pools
from sandfleet.template_builder.state import State

# Verbs wait while a template is reconciled.
REMOVALS_AT_ONCE = 20
RECHECK_SECONDS = 5


@dataclass(frozen=True)
class TemplateKeeper:
    state: State
    admission: Admission
    pools: Pools
    usage: Usage
    namespaces: DefaultNamespaces

    def keys(self) -> set[Key]:
        return {*self.state.templates.keys(), *(build.template.key for build in self.state.builds.values())}

    async def reconcile(self, key: Key) -> float | None:
        async with self.state.template_locks[key]:
            due = [await self._reconcile_build(build) for build in self._builds(key)]
            due.append(await self._remove_old(key))
            if (template := self.state.templates.get(key)) is None or template.deleting:
                return earliest(*due)
            if not (builds := self._builds(key)):
                return await self._remove_empty(template)
            await self._write_status(template, builds)
        return earliest(*due)

    def _builds(self, key: Key) -> list[Build]:
        return [build for build in self.state.builds_at[key] if not build.deleting]

    async def _reconcile_build(self, build: Build) -> float | None:
        if build.template_uid is None:
            return await self._adopt(build) if build.phase != BuildPhase.ERROR else None
        if not await self._has_template(build):
            await self.state.builds.remove(build, unchanged=False)
        elif build.phase == BuildPhase.WAITING and build.recipe:
            await self.admission.admit(build)
        elif build.phase == BuildPhase.WAITING:
            seconds = self.state.settings.unstarted_build_seconds
            if clock.now() < build.created_at + seconds:
                return build.created_at + seconds
            await self.admission.fail(build, f"it was not started within {seconds:g} s")
        elif build.is_ready:
            await self._restore_pool(build)
        return None

    async def _adopt(self, build: Build) -> float | None:
        """A build that kubectl wrote waits while its owner has too many."""
        async with self.admission.owner_locks[build.owner]:
            try:
                await self.namespaces.check(build.owner, build.key.namespace)
                template = await self.admission.make_room(build.template, build.cpu_count, build.memory_mb)
            except SandfleetError as error:
                if error.retryable:
                    return clock.now() + RECHECK_SECONDS
                await self.admission.fail(build, error.message)
            else:
                await self.state.builds.write(build, {"metadata": belonging_to(template)})
        return None

    async def _has_template(self, build: Build) -> bool:
        templates, key = self.state.templates, build.template.key
        template = templates.get(key)
        if template is None or template.uid != build.template_uid:
            template = await templates.get_live(key)
        return template is not None and template.uid == build.template_uid

    async def _restore_pool(self, build: Build) -> None:
        """In case somebody has deleted it. The policy may no longer allow it."""
        if (
            build.result
            and build.pool
            and not self.state.pools.get(Key(HUB, build.key.namespace, build.pool))
        ):
            try:
                await self.pools.ensure(build, build.result, autoscaled=True)
            except SandfleetError as error:
                if error.retryable:
                    raise NotYet(error.message) from None

    async def _remove_old(self, key: Key) -> float | None:
        def is_in_use(pool: str) -> bool:
            return self.usage.has_sandboxes(key._replace(name=pool))

        if not (builds := self._builds(key)):
            return None
        room_used = self.state.room_used_by(builds[0].owner)
        times = removal_times(builds, self.state.settings.old_build_seconds, is_in_use, room_used)
        due = sorted((each for each in times if each[1] < math.inf), key=lambda each: each[1])
        for number, (build, at) in enumerate(due):
            if at > clock.now() or number == REMOVALS_AT_ONCE:
                return at
            await self.state.builds.remove(build)
        return None

    async def _remove_empty(self, template: Template) -> float | None:
        """Its deletion would take its builds along, so the cache's word that it has none is not enough."""
        state, key = self.state, template.key
        if (at := template.created_at + state.settings.unused_pool_seconds) > clock.now():
            return at
        await state.builds.relist(HUB, key.namespace, f"{names.BUILD_OF_LABEL}={key.name}")
        if not self._builds(key):
            await state.templates.remove(template)
        return None

    async def _write_status(self, template: Template, builds: list[Build]) -> None:
        ready = standing(builds)
        status: Json = {
            "tags": {tag: build.id for tag, build in ready.items()},
            "builds": len(builds),
            "phase": max(builds, key=lambda build: build.created_at).phase,
            "pool": ready[DEFAULT_TAG].pool if DEFAULT_TAG in ready else None,
        }
        if any(template.status.get(name) != value for name, value in status.items()):
            status["tags"] = dict.fromkeys(template.status.get("tags", ())) | status["tags"]
            await self.state.templates.write_status(template, status)
