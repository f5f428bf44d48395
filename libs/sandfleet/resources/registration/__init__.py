"""Registers a member cluster with the hub, from a kubeconfig context, and takes it out again."""

from sandfleet.resources.registration.contexts import connect
from sandfleet.resources.registration.errors import RegistrationError, in_hub
from sandfleet.resources.registration.manifest import register_by_manifest
from sandfleet.resources.registration.plan import Registered
from sandfleet.resources.registration.register import register
from sandfleet.resources.registration.request import Request
from sandfleet.resources.registration.status import Summary, summarise, wait_for_conditions
from sandfleet.resources.registration.sync_list import DEFAULT_RESOURCES
from sandfleet.resources.registration.unregister import Unregistered, unregister

__all__ = [
    "DEFAULT_RESOURCES",
    "Registered",
    "RegistrationError",
    "Request",
    "Summary",
    "Unregistered",
    "connect",
    "in_hub",
    "register",
    "register_by_manifest",
    "summarise",
    "unregister",
    "wait_for_conditions",
]
