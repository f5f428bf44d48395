"""Stands in for an injected agent, on a node that has no image to copy it from and runs no hooks."""

from sandfleet.envd import pod
from sandfleet.kube import Json
from sandfleet.resources.schemas.sandbox_models import AGENT_RUNTIME

# The user is named, since a plain process could otherwise take the machine's account `user`.
AGENT = 'exec python3 -P -m sandfleet.agent --user "$(id -un)" -- "$@"'
LISTENING = {
    "tcpSocket": {"port": pod.AGENT_PORT},
    "periodSeconds": 10,
    "timeoutSeconds": 1,
    "successThreshold": 1,
    "failureThreshold": 3,
}


def with_local_agent(container: Json) -> Json:
    mounts = container.get("volumeMounts", ())
    if all(mount["name"] != AGENT_RUNTIME for mount in mounts):
        return container
    container = container | {"volumeMounts": [mount for mount in mounts if mount["name"] != AGENT_RUNTIME]}
    if container["name"] == AGENT_RUNTIME:
        return container | {"command": []}
    env = container.get("env", ())
    if all(entry["name"] != pod.INJECTED_VARIABLE for entry in env):
        return container
    has_own = tuple(container.get("command") or pod.IDLE_COMMAND) != pod.IDLE_COMMAND
    own = [*container["command"], *container.get("args", ())] if has_own else []
    return {
        "readinessProbe": LISTENING,
        **container,
        "command": ["sh", "-c", AGENT, "agent"],
        "args": own,
        "env": [entry for entry in env if entry["name"] != pod.INJECTED_VARIABLE],
    }
