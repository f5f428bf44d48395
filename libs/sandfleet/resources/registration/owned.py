"""Writes that touch an object only if a registration made it."""

from contextlib import suppress
from dataclasses import dataclass

from sandfleet.kube import Conflict, Json, Kube, NotFound, Resource
from sandfleet.resources.names import MANAGED_BY_LABEL, MANAGER
from sandfleet.resources.registration.errors import RegistrationError

REGISTRATION_LABEL = "sandfleet.io/registration"
WRITE_TRIES = 5


@dataclass(frozen=True)
class Owned:
    """One of the objects that register the member `cluster`. It need not exist."""

    cluster: str
    resource: Resource
    kind: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}" if self.namespace else f"{self.kind} {self.name}"

    @property
    def _labels(self) -> Json:
        return {MANAGED_BY_LABEL: MANAGER, REGISTRATION_LABEL: self.cluster}

    def as_new(self, fields: Json, **metadata: object) -> Json:
        """The whole object, as it is created or printed."""
        metadata = {"name": self.name, "namespace": self.namespace or None, "labels": self._labels} | metadata
        head = {"apiVersion": self.resource.api_version, "kind": self.kind, "metadata": metadata}
        return _without_none(head | fields)

    def is_ours(self, obj: Json) -> bool:
        return bool((obj["metadata"].get("labels") or {}).get(REGISTRATION_LABEL) == self.cluster)

    async def read(self, kube: Kube) -> Json | None:
        """Fails if the name is taken by an object that we may not change."""
        present = await kube.get(self.resource, self.namespace, self.name)
        if present and not self.is_ours(present):
            raise RegistrationError(
                f"{self} exists, and `sandfleet clusters add` did not create it; "
                "delete it, or choose another --name"
            )
        if present and present["metadata"].get("deletionTimestamp"):
            raise RegistrationError(f"{self} is being deleted; try again when it is gone")
        return present

    async def write(self, kube: Kube, fields: Json, labels: Json | None = None, **metadata: object) -> Json:
        """Creates it, or merges these fields into it. None removes a field."""
        metadata |= {"name": self.name, "labels": {**(labels or {}), **self._labels}}
        for _ in range(WRITE_TRIES):
            try:
                if present := await self.read(kube):
                    patch, version = fields | {"metadata": metadata}, present["metadata"]["resourceVersion"]
                    return await kube.patch(self.resource, self.namespace, self.name, patch, version=version)
                return await kube.call(
                    "POST", self.resource.path(self.namespace), self.as_new(fields, **metadata)
                )
            except Conflict:
                continue
        raise RegistrationError(f"{self} changed during each of {WRITE_TRIES} tries to write it; try again")

    async def delete(self, kube: Kube) -> bool:
        """Whether there was one of ours."""
        present = await kube.get(self.resource, self.namespace, self.name)
        if not present or not self.is_ours(present):
            return False
        with suppress(NotFound):
            await kube.delete(self.resource, self.namespace, self.name, uid=present["metadata"]["uid"])
        return True


def _without_none(fields: Json) -> Json:
    return {
        name: _without_none(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if value is not None
    }
