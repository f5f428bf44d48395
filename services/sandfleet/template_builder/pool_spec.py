"""The SandboxSet of a template, and its Pod. Builds run in the same. Pure."""

import hashlib

import orjson

from sandfleet.envd.pod import IDLE_COMMAND
from sandfleet.envd.user_namespace import BY_RUNTIME, CONFINED_BY_VARIABLE
from sandfleet.kube import Json
from sandfleet.resources import names
from sandfleet.resources.schemas.sandbox_models import AGENT_RUNTIME
from sandfleet.resources.schemas.template_models import Environment
from sandfleet.resources.templates.objects import BuildSummary
from sandfleet.template_builder.policy import Policy, full_name

POOL_PREFIX = "tpl-"
# No Secret has this name. A Pod that names none is given those of its namespace's default ServiceAccount.
NO_PULL_SECRET = "sandfleet-no-credentials"
# For a pull, a restore and the ten minutes of a ready command.
READY_SECONDS = 1200
_POD_FIELDS = {"image", "pull_secrets", "provided"}


def pool_name(build: BuildSummary, environment: Environment) -> str:
    """A hash of all that sandboxes can differ in, so that equal builds of an owner share a pool."""
    identity = [build.owner, build.cpu_count, build.memory_mb, environment.plain()]
    return POOL_PREFIX + hashlib.sha256(orjson.dumps(identity, option=orjson.OPT_SORT_KEYS)).hexdigest()[:24]


def new_pool(build: BuildSummary, environment: Environment, policy: Policy) -> Json:
    return {
        "apiVersion": names.SANDBOX_SETS.api_version,
        "kind": "SandboxSet",
        "metadata": {
            "namespace": build.key.namespace,
            "name": pool_name(build, environment),
            "labels": {names.MANAGED_BY_LABEL: names.MANAGER, names.BUILT_LABEL: "true"},
        },
        "spec": {
            "replicas": 0,
            "owner": build.owner,
            "agent": {},
            "runtimes": [{"name": AGENT_RUNTIME}],
            "claimDefaults": {"createOnNoStock": True, "waitReadyTimeoutSeconds": READY_SECONDS},
            "preparation": environment.model_dump(mode="json", exclude_none=True, exclude=_POD_FIELDS),
            "template": {"spec": pod_spec(environment, build.cpu_count, build.memory_mb, policy)},
        },
    }


def pod_spec(environment: Environment, cpu_count: int, memory_mb: int, policy: Policy) -> Json:
    """Of all that an owner chooses, only the image, its credentials and the two sizes reach the Pod."""
    secrets = list(dict.fromkeys([*(environment.pull_secrets or ()), *policy.agent_pull_secrets]))
    if not (secrets or environment.provided):
        secrets = [NO_PULL_SECRET]
    container = {
        "name": "main",
        # With its registry, since some runtimes try a short name in several.
        "image": environment.image if environment.provided else full_name(environment.image),
        # Each start asks the registry, so the node's cache lends nobody an image that another has pulled.
        "imagePullPolicy": "IfNotPresent" if environment.provided else "Always",
        "command": list(IDLE_COMMAND),
        "securityContext": {"capabilities": {"drop": ["NET_RAW"]}},
        "resources": {
            "limits": {"cpu": str(cpu_count), "memory": f"{memory_mb}Mi"},
            "requests": {
                "cpu": f"{25 * cpu_count}m",
                "memory": f"{max(128, memory_mb // 8)}Mi",
                "ephemeral-storage": "1Gi",
            },
        },
    }
    spec = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"runAsUser": 0, "runAsGroup": 0, "seccompProfile": {"type": "RuntimeDefault"}},
        **({"imagePullSecrets": [{"name": name} for name in secrets]} if secrets else {}),
        "containers": [container],
    }
    return under_policy(spec, policy)


def under_policy(spec: Json, policy: Policy) -> Json:
    """Returns the Pod with the fields that follow the policy, which may change after the build.

    Only an empty runtime class takes away the one that it has.
    """
    runtime_class = policy.runtime_class_name
    if runtime_class is None:
        runtime_class = spec.get("runtimeClassName")
    is_isolating = runtime_class in policy.isolating_runtime_classes
    container, *others = spec["containers"]
    resources = container.get("resources", {})
    limits = resources.get("limits", {}) | {"ephemeral-storage": f"{policy.disk_mb}Mi"}
    env = [{"name": CONFINED_BY_VARIABLE, "value": BY_RUNTIME}] if is_isolating else None
    container = _with(container, env=env, resources=resources | {"limits": limits})
    return _with(
        spec,
        runtimeClassName=runtime_class or None,
        hostUsers=None if is_isolating else False,
        containers=[container, *others],
    )


def _with(obj: Json, **fields: object) -> Json:
    """A field that is None is taken out."""
    return {name: value for name, value in (obj | fields).items() if value is not None}
