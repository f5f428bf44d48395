import time

from sandfleet.kube import Json
from sandfleet.messages.labels import is_subdomain
from sandfleet.reflector.copying.errors import Refused
from sandfleet.reflector.job import Job
from sandfleet.reflector.kinds.base import Kind
from sandfleet.reflector.kinds.secret import Secrets
from sandfleet.reflector.model.references import references_in

CRD_RECHECK_SECONDS = 30


class Dependent(Kind):
    """A kind whose spec may refer to Secrets, ConfigMaps and templates."""

    uses_others = True

    async def put(self, source: Json, copy: Json | None, job: Job) -> Json:
        fields = self.metadata(source, job) | self.translate(source, copy, job)
        if "firewall" in source.get("spec", {}) and not (copy and "firewall" in copy["spec"]):
            await self._check_firewall_is_kept(fields["spec"], job)
        await self.send_secrets_ahead(source, job)
        return await job.writer.write(source, copy, fields)

    async def _check_firewall_is_kept(self, spec: Json, job: Job) -> None:
        """A member whose CRDs are older than the field would drop it without a word."""
        meta = {"generateName": "trial-"}
        trial = {
            "apiVersion": self.resource.api_version,
            "kind": self.source_kind,
            "metadata": meta,
            "spec": spec,
        }
        kube, path = job.state.clusters.kube(job.member), self.resource.path(job.copy_key.namespace)
        if "firewall" not in (await kube.call("POST", path, trial, query={"dryRun": "All"}))["spec"]:
            message = (
                "the member would store it without spec.firewall. Give it the new CRDs with "
                "`sandfleet clusters add --sandboxes`"
            )
            raise Refused(message, time.time() + CRD_RECHECK_SECONDS)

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
