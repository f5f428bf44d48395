from sandfleet.kube import Json
from sandfleet.kube.resource import SECRETS
from sandfleet.reflector.fields import copied
from sandfleet.reflector.job import Job
from sandfleet.reflector.kinds.base import Kind


class Secrets(Kind):
    """The caches have no Secret's data, so both sides are read from their API servers."""

    name = "secret"
    resource = SECRETS
    source_kind = "Secret"
    serves_pools = True

    def exclusion(self, source: Json, job: Job) -> str | None:
        if source.get("type") == "kubernetes.io/service-account-token":
            return "is a ServiceAccount's token"
        return super().exclusion(source, job)

    def translate(self, source: Json, copy: Json | None, job: Job) -> Json:
        return copied(source, "data", "type", "immutable")

    async def reflect(self, job: Job) -> float | None:
        source, copy = job.source, job.copy
        if (
            source
            and copy
            and job.memory.verified.get(job.key) == (source.version, copy.version, self.is_for_a_pool(job))
        ):
            return None
        return await super().reflect(job)

    async def put(self, source: Json, copy: Json | None, job: Job) -> Json:
        written = await super().put(source, copy, job)
        versions = (int(obj["metadata"]["resourceVersion"]) for obj in (source, written))
        job.memory.verified[job.key] = (*versions, self.is_for_a_pool(job))
        return written
