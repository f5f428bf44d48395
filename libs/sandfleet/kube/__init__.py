"""A thin Kubernetes client over plain dictionaries."""

from sandfleet.kube.client import Kube
from sandfleet.kube.errors import (
    Conflict,
    CredentialsError,
    Denied,
    Expired,
    Forbidden,
    KubeError,
    NotFound,
    NotServed,
    Rejected,
    Unavailable,
    WebhookFailed,
)
from sandfleet.kube.resource import HUB, Json, Key, Resource

__all__ = [
    "HUB",
    "Conflict",
    "CredentialsError",
    "Denied",
    "Expired",
    "Forbidden",
    "Json",
    "Key",
    "Kube",
    "KubeError",
    "NotFound",
    "NotServed",
    "Rejected",
    "Resource",
    "Unavailable",
    "WebhookFailed",
]
