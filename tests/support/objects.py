"""Kubernetes objects for tests of pure decisions."""

from sandfleet.messages.base import format_time
from sandfleet.resources.sandboxes.sandbox import Sandbox, controlled_by

NOW = 1_800_000_000


def sandbox_object(
    name, *, ready=True, phase="Running", reason="", age=0, revision="new", pool="pool", version=1, **metadata
):
    condition = {
        "type": "Ready",
        "status": str(ready),
        "reason": reason,
        "lastTransitionTime": format_time(NOW - age),
    }
    return {
        "metadata": {
            "name": name,
            "namespace": "default",
            "uid": f"uid-{name}",
            "resourceVersion": str(version),
            "creationTimestamp": format_time(NOW - age),
            "labels": {"agents.kruise.io/template-hash": revision},
            "ownerReferences": controlled_by("SandboxSet", pool, pool),
            **metadata,
        },
        "status": {"phase": phase, "conditions": [condition], "podInfo": {"podIP": "127.0.0.9"}},
    }


def sandbox(name, **fields):
    return Sandbox.read("hub", sandbox_object(name, **fields))
