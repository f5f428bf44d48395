from sandfleet.kube import Json, Key
from sandfleet.kube.resource import CONFIG_MAPS
from sandfleet.reflector.fields import annotations_of, copied
from sandfleet.reflector.job import Job
from sandfleet.reflector.kinds.dependency import Dependency
from sandfleet.reflector.policy import Policy

ROOT_CA = "kube-root-ca.crt"


def root_ca_copy(hub_id: str) -> str:
    """The member has one of its own. Pods need the hub's to talk to the hub."""
    return f"{ROOT_CA}.{hub_id[:5].rstrip('-')}"


class ConfigMaps(Dependency):
    name = "configmap"
    resource = CONFIG_MAPS
    source_kind = "ConfigMap"

    def copy_name(self, key: Key, hub_id: str) -> str:
        return root_ca_copy(hub_id) if key.name == ROOT_CA else key.name

    def exclusion(self, source: Json, job: Job) -> str | None:
        if job.name == ROOT_CA:
            return Policy.DENY_LIST.exclusion(annotations_of(source))
        return super().exclusion(source, job)

    def translate(self, source: Json, copy: Json | None, job: Job) -> Json:
        return copied(source, "data", "binaryData", "immutable")
