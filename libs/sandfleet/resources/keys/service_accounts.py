"""Who a service is to the hub's API server, in the chart and on the local stack alike."""

from sandfleet.resources.names import SYSTEM_NAMESPACE


def account_name(service: str) -> str:
    return f"sandfleet-{service}"


def account_user(service: str, namespace: str = SYSTEM_NAMESPACE) -> str:
    return f"system:serviceaccount:{namespace}:{account_name(service)}"
