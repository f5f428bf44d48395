"""The chart, through real helm."""

import functools
import json
import subprocess
from pathlib import Path

import yaml

from sandfleet.devstack.which import which

DEPLOY = Path(__file__).parents[2] / "deploy"
HOME = "sandfleet-system"
FLEET = {
    name: {"enabled": True}
    for name in ("cluster-synchro", "connector-server", "search", "reflector", "sharder")
}


@functools.cache
def _program():
    return which("helm")


def helm(*arguments, values=None, kubeconfig="/dev/null"):
    command = [_program(), *map(str, arguments), "--namespace", HOME, "--kubeconfig", kubeconfig]
    command += ["--qps", "1000", "--burst-limit", "1000"]
    command += [] if values is None else ["--values", "-"]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, timeout=120)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def render(values, *options):
    """By kind and name."""
    text = helm(
        "template", "sandfleet", DEPLOY / "chart", "--kube-version", "1.34.0", *options, values=values
    )
    return {(obj["kind"], obj["metadata"]["name"]): obj for obj in yaml.safe_load_all(text) if obj}


def container_of(workload):
    return workload["spec"]["template"]["spec"]["containers"][0]


def environment(workload, secret):
    """As a kubelet would give it. `secret` takes a name and a key."""
    found = {}
    for entry in container_of(workload).get("env", ()):
        value, source = entry.get("value"), entry.get("valueFrom", {})
        if "secretKeyRef" in source:
            value = secret(source["secretKeyRef"]["name"], source["secretKeyRef"]["key"])
        elif source.get("fieldRef", {}).get("fieldPath") == "status.podIP":
            value = "192.0.2.7"
        elif "fieldRef" in source:
            value = (
                "0" if "pod-index" in source["fieldRef"]["fieldPath"] else f"{workload['metadata']['name']}-0"
            )
        for name, earlier in found.items():
            value = value.replace(f"$({name})", earlier)
        found[entry["name"]] = value
    return found
