"""The reflected kinds. To add one, write a `Kind` and list it here."""

from sandfleet.reflector.kinds.base import Kind
from sandfleet.reflector.kinds.config_map import ConfigMaps
from sandfleet.reflector.kinds.endpoint_slice import EndpointSlices
from sandfleet.reflector.kinds.event import Events
from sandfleet.reflector.kinds.ingress import Ingresses
from sandfleet.reflector.kinds.pod.kind import Pods
from sandfleet.reflector.kinds.pod.token import Tokens
from sandfleet.reflector.kinds.sandbox_set import SandboxSets
from sandfleet.reflector.kinds.sandbox_template import SandboxTemplates
from sandfleet.reflector.kinds.secret import Secrets
from sandfleet.reflector.kinds.service import Services
from sandfleet.reflector.kinds.volume_claim import VolumeClaims

KINDS: tuple[Kind, ...] = (
    Pods(),
    Services(),
    EndpointSlices(),
    Ingresses(),
    ConfigMaps(),
    Secrets(),
    Tokens(),
    VolumeClaims(),
    SandboxSets(),
    SandboxTemplates(),
    Events(),
)
