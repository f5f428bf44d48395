"""The local stack: real Kubernetes and NATS servers and every service, as processes on loopback ports."""

from sandfleet.devstack.errors import StackError
from sandfleet.devstack.nats_server import nats_config
from sandfleet.devstack.stack import Stack
from sandfleet.devstack.state import DEFAULT_DIRECTORY, StackOptions

__all__ = ["DEFAULT_DIRECTORY", "Stack", "StackError", "StackOptions", "nats_config"]
