"""Brings the agent into an image that lacks it. Pure.

Only the node knows an image's entrypoint, and a claim may change the image. So the command is left alone, and
a postStart hook starts the agent beside it.
"""

from sandfleet.envd import pod
from sandfleet.kube import Json
from sandfleet.pod_keeper.errors import Blocked
from sandfleet.resources.sandboxes.sandbox import POD_CREATE_FAILED
from sandfleet.resources.sandboxes.templates import agent_container
from sandfleet.resources.schemas.sandbox_models import AGENT_RUNTIME

COPY_DIRECTORY = "/mnt/agent"
COPYING_USER = 65532
_RESOURCES = ("cpu", "memory", "ephemeral-storage")


def with_injected_agent(spec: Json, agent: Json, image: str) -> Json:
    if not image:
        raise Blocked(
            POD_CREATE_FAILED,
            f"{AGENT_RUNTIME} needs the pod keeper's --agent-image: set it to Sandfleet's sandbox image",
        )
    chosen = agent_container({"spec": spec}, agent)
    assert chosen is not None
    return spec | {
        "initContainers": [_copier(image, chosen, spec), *(spec.get("initContainers") or ())],
        "containers": [_hooked(each) if each is chosen else each for each in spec["containers"]],
        "volumes": [*(spec.get("volumes") or ()), {"name": AGENT_RUNTIME, "emptyDir": {}}],
    }


def _copier(image: str, container: Json, spec: Json) -> Json:
    # It names a user only in place of root, since OpenShift refuses any but those that it assigns.
    pod_security = spec.get("securityContext")
    would_be_root = isinstance(pod_security, dict) and pod_security.get("runAsUser") == 0
    return {
        "name": AGENT_RUNTIME,
        "image": image,
        "command": ["cp", "-Rf", f"{pod.BUNDLE_DIRECTORY}/.", COPY_DIRECTORY],
        "volumeMounts": [{"name": AGENT_RUNTIME, "mountPath": COPY_DIRECTORY}],
        "resources": resources_like(container),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "runAsNonRoot": True,
            **({"runAsUser": COPYING_USER} if would_be_root else {}),
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def resources_like(container: Json) -> Json:
    """They add nothing to the Pod's, satisfy the same quotas, and keep its QoS class."""
    resources = container.get("resources")
    return {
        bound: {name: amounts[name] for name in _RESOURCES if name in amounts}
        for bound in ("requests", "limits")
        if isinstance(resources, dict) and isinstance(amounts := resources.get(bound), dict)
    }


def _hooked(container: Json) -> Json:
    hooks = container.get("lifecycle") or {}
    own = hooks["postStart"]["exec"]["command"] if hooks.get("postStart") else ()
    mount = {"name": AGENT_RUNTIME, "mountPath": pod.BUNDLE_DIRECTORY, "readOnly": True}
    return {
        # Most base images run a shell or an interpreter, which would end at once without an input.
        "stdin": True,
        **container,
        "env": [*(container.get("env") or ()), {"name": pod.INJECTED_VARIABLE, "value": "true"}],
        "volumeMounts": [*(container.get("volumeMounts") or ()), mount],
        "lifecycle": hooks | {"postStart": {"exec": {"command": [*pod.HOOK_COMMAND, *own]}}},
    }
