"""The canary's Pods, and the policy that opens the one port which its probe should reach. Pure."""

import inspect

from sandfleet.envd.pod import BUNDLE_PYTHON
from sandfleet.kube import Json
from sandfleet.kube.resource import NETWORK_POLICIES
from sandfleet.pod_keeper.canary import program
from sandfleet.resources import names

NAME = "sandfleet-canary"
LABEL = "sandfleet.io/canary"
LISTENER, PROBE = "listener", "probe"
# Neighbours, so that no firewall between nodes is likely to tell them apart.
ALLOWED_PORT, DENIED_PORT = 49981, 49982
PATIENCE_SECONDS = 20
# Long enough for a new node and a pull. After it the Pods end by themselves.
RUN_SECONDS = 600
RESULT_PATH = "/dev/termination-log"

# The sandboxes' policy selects the probe by the second label. No Sandbox owns it, or has that id.
PROBE_LABELS = {LABEL: PROBE, names.SANDBOX_ID_LABEL: "canary"}
SMALL = {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"cpu": "250m", "memory": "64Mi"}}
# What a namespace may demand of every Pod, or a Pod needs to get an image and a node there.
_INHERITED = ("imagePullSecrets", "serviceAccountName", "runtimeClassName", "tolerations")
# A mesh would carry both ports over one of its own.
_NO_MESH_LABELS = {"sidecar.istio.io/inject": "false", "istio.io/dataplane-mode": "none"}


def place_under(policy: Json) -> Json:
    """Metadata for what the tested policy owns. Amazon's plugin may skip a Pod that has no owner."""
    meta = policy["metadata"]
    owner = {"apiVersion": NETWORK_POLICIES.api_version, "kind": "NetworkPolicy"}
    return {
        "namespace": meta["namespace"],
        "ownerReferences": [owner | {"name": meta["name"], "uid": meta["uid"]}],
    }


def policy_spec() -> Json:
    """It admits the probe to both ports, so only the probe's own egress rules can keep it from one."""
    listener, probe = ({"podSelector": {"matchLabels": {LABEL: role}}} for role in (LISTENER, PROBE))
    allowed, denied = ({"port": port, "protocol": "TCP"} for port in (ALLOWED_PORT, DENIED_PORT))
    return {
        "podSelector": {"matchExpressions": [{"key": LABEL, "operator": "Exists"}]},
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [{"from": [probe], "ports": [allowed, denied]}],
        "egress": [{"to": [listener], "ports": [allowed]}],
    }


def listener_pod(policy: Json, image: str, sandbox: Json, resources: Json) -> Json:
    """`sandbox` is the spec of a sandbox's Pod in the policy's namespace."""
    container = {
        "image": image,
        "resources": resources,
        "args": [LISTENER, "$(POD_IP)", str(ALLOWED_PORT), str(DENIED_PORT)],
        "env": [{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
    }
    return _pod(policy, {LABEL: LISTENER}, container, sandbox)


def probe_pod(policy: Json, image: str, sandbox: Json, resources: Json, listener_ip: str) -> Json:
    args = [PROBE, listener_ip, str(ALLOWED_PORT), str(DENIED_PORT), str(PATIENCE_SECONDS), RESULT_PATH]
    return _pod(policy, PROBE_LABELS, {"image": image, "resources": resources, "args": args}, sandbox)


def _pod(policy: Json, labels: dict[str, str], container: Json, sandbox: Json) -> Json:
    role = labels[LABEL]
    # It names no user, since OpenShift refuses any but those that it assigns. The image's is not root.
    restricted = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    fixed = {
        "name": role,
        "command": [BUNDLE_PYTHON, "-c", inspect.getsource(program)],
        "securityContext": restricted,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            **place_under(policy),
            "generateName": f"{NAME}-{role}-",
            "labels": labels | {names.MANAGED_BY_LABEL: names.MANAGER} | _NO_MESH_LABELS,
            "annotations": {"linkerd.io/inject": "disabled"},
        },
        "spec": {
            **{field: sandbox[field] for field in _INHERITED if sandbox.get(field)},
            **_near(sandbox),
            "containers": [container | fixed],
            "restartPolicy": "Never",
            "activeDeadlineSeconds": RUN_SECONDS,
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
        },
    }


def _near(sandbox: Json) -> Json:
    """The sandbox's nodes are only preferred, or a pool that fits no node would hold up all the others."""
    selector = sandbox.get("nodeSelector") or {}
    wanted = [{"key": key, "operator": "In", "values": [value]} for key, value in selector.items()]
    affinity = (sandbox.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}
    terms = [*([{"matchExpressions": wanted}] if wanted else ()), *(required.get("nodeSelectorTerms") or ())]
    preferred = [{"weight": 100, "preference": term} for term in terms]
    return {
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}},
    }
