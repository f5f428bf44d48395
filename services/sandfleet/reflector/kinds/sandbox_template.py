from sandfleet.kube import Json
from sandfleet.reflector.fields import copied
from sandfleet.reflector.job import Job
from sandfleet.reflector.kinds.dependency import Dependency
from sandfleet.reflector.kinds.dependent import Dependent
from sandfleet.reflector.policy import Policy
from sandfleet.resources.names import SANDBOX_TEMPLATES


class SandboxTemplates(Dependency, Dependent):
    name = "sandboxtemplate"
    resource = SANDBOX_TEMPLATES
    source_kind = "SandboxTemplate"
    policy = Policy.ALLOW_LIST

    def translate(self, source: Json, copy: Json | None, job: Job) -> Json:
        return copied(source, "spec")
