import time

from sandfleet.kube import Json, Key
from sandfleet.kube.resource import SECRETS
from sandfleet.reflector.copying.contention import Contention
from sandfleet.reflector.copying.errors import Refused, Superseded
from sandfleet.reflector.fields import copied
from sandfleet.reflector.job import Job
from sandfleet.reflector.kinds.dependency import Dependency
from sandfleet.reflector.policy import Policy
from sandfleet.reflector.state.reflector_state import ReflectorState

# Longer than the pause between two tries of a user that the member refuses.
AWAIT_SECONDS = 120


class Secrets(Dependency):
    """Secrets' data is never cached, so the source and the copy are read from their API servers."""

    name = "secret"
    resource = SECRETS
    source_kind = "Secret"
    policy = Policy.ALLOW_LIST
    memory: dict[Key, tuple[int, int, bool]]
    """When the copy was last found right: the source's version, the copy's, and whether it was used."""

    def exclusion(self, source: Json, job: Job) -> str | None:
        if source.get("type") == "kubernetes.io/service-account-token":
            return "is a ServiceAccount's token"
        return super().exclusion(source, job)

    def translate(self, source: Json, copy: Json | None, job: Job) -> Json:
        return copied(source, "data", "type", "immutable")

    async def reflect(self, job: Job) -> float | None:
        source, copy = job.source, job.copy
        if self._awaited.get(job.key, 0) <= time.time():
            self._awaited.pop(job.key, None)
        current = source and copy and (source.version, copy.version, self.is_used(job))
        if not current or self.memory.get(job.key) != current:
            await super().reflect(job)
        return self._awaited.get(job.key)

    async def put(self, source: Json, copy: Json | None, job: Job) -> Json:
        is_used = self.is_used(job)  # Which may change during the write.
        written = await super().put(source, copy, job)
        source_version, copy_version = (int(obj["metadata"]["resourceVersion"]) for obj in (source, written))
        self.memory[job.key] = (source_version, copy_version, is_used)
        return written

    async def send_ahead(self, state: ReflectorState, key: Key) -> None:
        """Copies a Secret before its user. The Secret's own job may do the same, and reports any refusal."""
        job = Job(state, self, key, Contention())
        if not (job.copy or await job.sources.get_live_json(job.source_key)):
            return
        if self._follows_users(state.settings):
            self._awaited[key] = time.time() + AWAIT_SECONDS
        try:
            if not job.copy:
                await self.reflect(job)
        except Refused:
            pass
        except Superseded:
            if not job.copy:
                raise
