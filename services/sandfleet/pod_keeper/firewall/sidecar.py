"""Adds the firewall to a Pod, and takes from the other containers what would get past it. Pure."""

from contextlib import suppress
from typing import NamedTuple

from sandfleet.egress import pod
from sandfleet.egress.wire import READY_PATH
from sandfleet.envd.pod import IDLE_COMMAND, TRUST_DIRECTORY_VARIABLE
from sandfleet.kube import Json
from sandfleet.pod_keeper.errors import Blocked
from sandfleet.resources.sandboxes.firewall import CANNOT_RUN, FIREWALL_UNAVAILABLE
from sandfleet.resources.sandboxes.firewall_needs import DROPPED_CAPABILITIES, SIDECAR_SECURITY

# The answer waits for the first rules. Whoever waits for the Pod has a limit of their own.
_STARTUP_PROBE = {
    "httpGet": {"port": pod.CONTROL_PORT, "path": READY_PATH},
    "periodSeconds": 1,
    "timeoutSeconds": 30,
    "failureThreshold": 3600,
}
_REQUESTS = {"cpu": "10m", "memory": "32Mi"}
_MEMORY_LIMIT = "256Mi"  # Enough for the most connections that its proxy takes.
_GUARANTEED = {"cpu": "250m", "memory": _MEMORY_LIMIT}


class Sidecar(NamedTuple):
    """What the pod keeper's settings say of the firewall."""

    image: str
    authorities: str = ""


def with_firewall(spec: Json, sidecar: Sidecar, public_keys: str, agent_container: Json | None) -> Json:
    """It comes first, so that no other container starts before its rules are in force."""
    if not sidecar.image:
        raise Blocked(
            FIREWALL_UNAVAILABLE,
            f"{CANNOT_RUN} without the pod keeper's --agent-image: set it to Sandfleet's sandbox image",
        )
    variables = pod.trust_variables(pod.TRUST_DIRECTORY)

    def confined(container: Json) -> Json:
        if container is not agent_container:
            return _confined(container, variables)
        # A Pod's variable hides the image's, so where the agent starts every program, it sets them itself.
        for_entrypoint = {} if container.get("command") == list(IDLE_COMMAND) else variables
        return _confined(container, for_entrypoint | {TRUST_DIRECTORY_VARIABLE: pod.TRUST_DIRECTORY})

    volumes = [
        {"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": "8Mi"}}
        for name in (pod.STATE_VOLUME, pod.TRUST_VOLUME)
    ]
    first = _container(sidecar, public_keys, spec["containers"])
    return spec | {
        "initContainers": [first, *map(confined, spec.get("initContainers") or ())],
        "containers": [*map(confined, spec["containers"])],
        "volumes": [*(spec.get("volumes") or ()), *volumes],
    }


def _container(sidecar: Sidecar, public_keys: str, others: list[Json]) -> Json:
    env: list[Json] = [
        {"name": pod.POD_UID_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}},
        {"name": pod.PUBLIC_KEYS_VARIABLE, "value": public_keys},
    ]
    if sidecar.authorities:
        env.append({"name": pod.AUTHORITIES_VARIABLE, "value": sidecar.authorities})
    return {
        "name": pod.CONTAINER,
        "image": sidecar.image,
        "command": list(pod.COMMAND),
        "workingDir": "/",
        "restartPolicy": "Always",
        "env": env,
        "volumeMounts": [
            {"name": pod.STATE_VOLUME, "mountPath": pod.STATE_DIRECTORY},
            {"name": pod.TRUST_VOLUME, "mountPath": pod.TRUST_DIRECTORY},
        ],
        "resources": _resources(others),
        "startupProbe": _STARTUP_PROBE,
        "securityContext": SIDECAR_SECURITY,
    }


def _resources(others: list[Json]) -> Json:
    """They keep the Pod's QoS class, and satisfy a quota that asks each container for a CPU limit."""
    if all(map(_is_guaranteed, others)):
        return {"requests": _GUARANTEED, "limits": _GUARANTEED}
    limits = {"memory": _MEMORY_LIMIT}
    if cpu := _amounts(others[0], "limits").get("cpu"):
        # Slow to import, and needed only by these pools.
        from sandfleet.resources.quantities import quantity, thousandths

        with suppress(ValueError):  # The API server names it.
            limits["cpu"] = quantity(max(10, min(thousandths(str(cpu)), 1000)))
    return {"requests": _REQUESTS, "limits": limits}


def _is_guaranteed(container: Json) -> bool:
    requests, limits = _amounts(container, "requests"), _amounts(container, "limits")
    return all(
        name in limits and str(requests.get(name, limits[name])) == str(limits[name]) for name in _GUARANTEED
    )


def _amounts(container: Json, bound: str) -> Json:
    resources = container.get("resources")
    amounts = resources.get(bound) if isinstance(resources, dict) else None
    return amounts if isinstance(amounts, dict) else {}


def _confined(container: Json, variables: dict[str, str]) -> Json:
    security, env = container.get("securityContext") or {}, container.get("env") or ()
    capabilities = security.get("capabilities") or {}
    dropped = capabilities.get("drop") or []
    dropped = [*dropped, *(name for name in DROPPED_CAPABILITIES if name not in dropped)]
    own = [each.get("name") for each in env]
    mount = {"name": pod.TRUST_VOLUME, "mountPath": pod.TRUST_DIRECTORY, "readOnly": True}
    return container | {
        "env": [
            *({"name": name, "value": path} for name, path in variables.items() if name not in own),
            *env,
        ],
        "volumeMounts": [*(container.get("volumeMounts") or ()), mount],
        "securityContext": security | {"capabilities": capabilities | {"drop": dropped}},
    }
