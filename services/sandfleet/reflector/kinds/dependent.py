from sandfleet.kube import Json
from sandfleet.messages.labels import is_subdomain
from sandfleet.reflector.job import Job
from sandfleet.reflector.kinds.base import Kind
from sandfleet.reflector.kinds.secret import Secrets
from sandfleet.reflector.model.references import references_in


class Dependent(Kind):
    """A kind whose spec may refer to Secrets, ConfigMaps and templates."""

    uses_others = True

    async def put(self, source: Json, copy: Json | None, job: Job) -> Json:
        fields = self.metadata(source, job) | self.translate(source, copy, job)
        await self.send_secrets_ahead(source, job)
        return await job.writer.write(source, copy, fields)

    async def send_secrets_ahead(self, source: Json, job: Job) -> None:
        """A container that starts before an optional Secret is there runs without it."""
        secrets, known = job.state.kinds.get(Secrets.name), job.copy.references if job.copy else frozenset()
        for reference in set(references_in(source.get("spec", {}))) - known:
            if (
                isinstance(secrets, Secrets)
                and reference.kind == secrets.name
                and is_subdomain(reference.name)
            ):
                await secrets.send_ahead(job.state, job.key._replace(name=reference.name))
