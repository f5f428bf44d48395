"""A thin Kubernetes client over plain dictionaries."""

from sandfleet.kube.client import Kube
from sandfleet.kube.credentials import CredentialsError
from sandfleet.kube.errors import Conflict, Expired, Forbidden, KubeError, NotFound, Rejected, Unavailable
from sandfleet.kube.resource import HUB, Json, Key, Resource

__all__ = [
    "HUB",
    "Conflict",
    "CredentialsError",
    "Expired",
    "Forbidden",
    "Json",
    "Key",
    "Kube",
    "KubeError",
    "NotFound",
    "Rejected",
    "Resource",
    "Unavailable",
]
