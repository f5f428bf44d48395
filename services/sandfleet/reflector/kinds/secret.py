import time

from sandfleet.kube import Json
from sandfleet.kube.resource import SECRETS
from sandfleet.reflector.fields import copied
from sandfleet.reflector.job import Job
from sandfleet.reflector.kinds.base import Kind
from sandfleet.reflector.policy import Policy


class Secrets(Kind):
    """The caches have no Secret's data, so both sides are read from their API servers."""

    name = "secret"
    resource = SECRETS
    source_kind = "Secret"
    policy = Policy.ALLOW_LIST
    follows_users = True

    def exclusion(self, source: Json, job: Job) -> str | None:
        if source.get("type") == "kubernetes.io/service-account-token":
            return "is a ServiceAccount's token"
        return super().exclusion(source, job)

    def translate(self, source: Json, copy: Json | None, job: Job) -> Json:
        return copied(source, "data", "type", "immutable")

    async def reflect(self, job: Job) -> float | None:
        source, copy, awaited = job.source, job.copy, job.view.awaited
        if awaited.get((self.name, job.key), 0) <= time.time():
            awaited.pop((self.name, job.key), None)
        state = source and copy and (source.version, copy.version, self.is_used(job))
        if not state or job.memory.verified.get(job.key) != state:
            await super().reflect(job)
        return awaited.get((self.name, job.key))

    async def put(self, source: Json, copy: Json | None, job: Job) -> Json:
        is_used = self.is_used(job)  # Which may change during the write.
        written = await super().put(source, copy, job)
        versions = (int(obj["metadata"]["resourceVersion"]) for obj in (source, written))
        job.memory.verified[job.key] = (*versions, is_used)
        return written
