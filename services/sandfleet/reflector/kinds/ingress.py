from sandfleet.kube import Json
from sandfleet.kube.resource import INGRESSES
from sandfleet.reflector.fields import copied
from sandfleet.reflector.job import Job
from sandfleet.reflector.kinds.dependent import Dependent


class Ingresses(Dependent):
    name = "ingress"
    resource = INGRESSES
    source_kind = "Ingress"
    dropped_annotations = ("kubernetes.io/ingress.class",)

    def translate(self, source: Json, copy: Json | None, job: Job) -> Json:
        fields = copied(source, "spec/defaultBackend", "spec/rules", "spec/tls")
        if ingress_class := job.link.options.ingress_class:
            fields["spec/ingressClassName"] = ingress_class
        return fields
