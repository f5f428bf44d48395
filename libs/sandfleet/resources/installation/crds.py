"""CustomResourceDefinitions, generated from the models."""

from collections.abc import Sequence
from typing import Any

from sandfleet.kube import Json, Resource
from sandfleet.messages.base import Model
from sandfleet.resources import names
from sandfleet.resources.fleet import offloading
from sandfleet.resources.installation.autoscaler_rules import add_autoscaler_rules
from sandfleet.resources.installation.crd_rules import (
    add_build_rules,
    add_checkpoint_rules,
    add_claim_rules,
    add_template_rules,
)
from sandfleet.resources.installation.traffic_policy_rules import add_traffic_policy_rules
from sandfleet.resources.schemas import (
    announcement_models,
    autoscaler_models,
    checkpoint_models,
    cluster_models,
    offloading_models,
    sandbox_models,
    secret_models,
    shard_models,
    template_models,
    traffic_models,
)

_AGE = ("Age", "date", ".metadata.creationTimestamp")


def definitions() -> list[Json]:
    """Returns the CRD of each of our kinds."""
    return [
        *_sandbox_definitions(),
        _checkpoint_definition(),
        *_template_definitions(),
        _autoscaler_definition(),
        _announcement_definition(),
        _secret_set_definition(),
        _traffic_policy_definition(names.TRAFFIC_POLICIES, "TrafficPolicy", "tp", "Namespaced"),
        _traffic_policy_definition(names.GLOBAL_TRAFFIC_POLICIES, "GlobalTrafficPolicy", "gtp", "Cluster"),
        *_cluster_definitions(),
        _offloading_definition(),
        _sharding_definition(),
    ]


def _sandbox_definitions() -> list[Json]:
    sandbox = _definition(
        names.SANDBOXES,
        "Sandbox",
        "sbx",
        spec=_schema(sandbox_models.SandboxSpec),
        # The default lets a new Sandbox read as Pending without costing a write.
        status=_schema(sandbox_models.SandboxStatus) | {"default": {}},
        columns=[
            ("Status", "string", ".status.phase"),
            ("Ready", "string", _condition_path("Ready", "status")),
            ("Claimed", "string", _label_path(names.CLAIMED_LABEL)),
            ("Owner", "string", _label_path(names.OWNER_LABEL)),
            _AGE,
            ("shutdown_time", "string", ".spec.shutdownTime"),
            ("pause_time", "string", ".spec.pauseTime"),
            ("pause_mode", "string", ".status.pauseMode"),
            ("Message", "string", ".status.message"),
        ],
    )
    sandbox_set = _definition(
        names.SANDBOX_SETS,
        "SandboxSet",
        "sbs",
        spec=_schema(sandbox_models.SandboxSetSpec),
        status=_schema(sandbox_models.SandboxSetStatus),
        columns=[
            ("Desired", "integer", ".spec.replicas"),
            ("Replicas", "integer", ".status.replicas"),
            ("Available", "integer", ".status.availableReplicas"),
            ("UpdateRevision", "string", ".status.updateRevision"),
            ("Reason", "string", _condition_path("Ready", "reason")),
            _AGE,
        ],
    )
    sandbox_set["spec"]["versions"][0]["subresources"]["scale"] = {
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.selector",
    }
    template = _definition(
        names.SANDBOX_TEMPLATES, "SandboxTemplate", "sbt", spec=_schema(sandbox_models.SandboxTemplateSpec)
    )
    claim = _definition(
        names.SANDBOX_CLAIMS,
        "SandboxClaim",
        "sbc",
        spec=_schema(sandbox_models.SandboxClaimSpec),
        status=_schema(sandbox_models.SandboxClaimStatus),
        columns=[
            ("Phase", "string", ".status.phase"),
            ("Template", "string", ".spec.templateName"),
            ("Desired", "integer", ".spec.replicas"),
            ("Claimed", "integer", ".status.claimedReplicas"),
            ("Reason", "string", _condition_path("Completed", "reason")),
            _AGE,
        ],
    )
    for crd in (sandbox, sandbox_set, template):
        add_template_rules(crd)
    add_claim_rules(claim)
    owner = _definition(
        names.SANDBOX_OWNERS,
        "SandboxOwner",
        "sbo",
        spec=_schema(sandbox_models.SandboxOwnerSpec),
        columns=[
            ("Namespaces", "string", ".spec.namespaces"),
            ("MaxSandboxes", "integer", ".spec.maxSandboxes"),
            ("MaxLifetimeSeconds", "integer", ".spec.maxLifetimeSeconds"),
            _AGE,
        ],
        scope="Cluster",
    )
    return [sandbox, sandbox_set, template, claim, owner]


def _checkpoint_definition() -> Json:
    crd = _definition(
        names.CHECKPOINTS,
        "Checkpoint",
        "cp",
        spec=_schema(checkpoint_models.CheckpointSpec),
        status=_schema(checkpoint_models.CheckpointStatus) | {"default": {}},
        columns=[
            ("Status", "string", ".status.phase"),
            ("Id", "string", ".status.checkpointId"),
            ("Owner", "string", ".status.owner"),
            ("Bytes", "integer", ".status.sizeBytes"),
            ("Expires", "string", ".status.expiresAt"),
            _AGE,
            ("Message", "string", ".status.message"),
        ],
    )
    add_checkpoint_rules(crd)
    return crd


def _autoscaler_definition() -> Json:
    crd = _definition(
        names.POOL_AUTOSCALERS,
        "PoolAutoscaler",
        "pa",
        spec=_schema(autoscaler_models.PoolAutoscalerSpec),
        status=_schema(autoscaler_models.PoolAutoscalerStatus),
        columns=[
            ("Reference", "string", ".spec.scaleTargetRef.name"),
            ("MinReplicas", "integer", ".spec.minReplicas"),
            ("MaxReplicas", "integer", ".spec.maxReplicas"),
            ("CurrentReplicas", "integer", ".status.currentReplicas"),
            ("DesiredReplicas", "integer", ".status.desiredReplicas"),
            ("Reason", "string", _condition_path("ScalingActive", "reason")),
            _AGE,
        ],
    )
    add_autoscaler_rules(crd)
    return crd


def _template_definitions() -> list[Json]:
    template = _definition(
        names.TEMPLATES,
        "Template",
        "tpl",
        spec=_schema(template_models.TemplateSpec),
        status=_schema(template_models.TemplateStatus),
        columns=[
            ("Owner", "string", ".spec.owner"),
            ("Template", "string", ".spec.name"),
            ("Builds", "integer", ".status.builds"),
            ("Newest", "string", ".status.phase"),
            ("Pool", "string", ".status.pool"),
            _AGE,
        ],
    )
    build = _definition(
        names.TEMPLATE_BUILDS,
        "TemplateBuild",
        "tplb",
        spec=_schema(template_models.TemplateBuildSpec),
        status=_schema(template_models.TemplateBuildStatus) | {"default": {}},
        columns=[
            ("Owner", "string", ".spec.owner"),
            ("Template", "string", ".spec.template"),
            ("Tags", "string", ".spec.tags"),
            ("Status", "string", ".status.phase"),
            ("Step", "string", ".status.step"),
            ("Pool", "string", ".status.pool"),
            _AGE,
            ("Message", "string", ".status.message"),
        ],
    )
    add_build_rules(template, build)
    return [template, build]


def _announcement_definition() -> Json:
    return _definition(
        names.ANNOUNCEMENTS,
        "Announcement",
        spec=_schema(announcement_models.AnnouncementSpec),
        status=_schema(announcement_models.AnnouncementStatus) | {"default": {}},
        columns=[
            ("Pool", "string", ".spec.pool"),
            ("Owner", "string", ".spec.owner"),
            ("Status", "string", ".status.phase"),
            ("Count", "integer", ".spec.count"),
            ("Ready", "integer", ".status.ready"),
            ("Used", "integer", ".status.used"),
            ("Due", "string", ".status.dueAt"),
            _AGE,
            ("Message", "string", ".status.message"),
        ],
    )


def _traffic_policy_definition(resource: Resource, kind: str, short_name: str, scope: str) -> Json:
    crd = _definition(
        resource,
        kind,
        short_name,
        spec=_schema(traffic_models.TrafficPolicySpec),
        status=_schema(traffic_models.TrafficPolicyStatus),
        columns=[
            ("Priority", "integer", ".spec.priority"),
            ("Programmed", "string", _condition_path("Programmed", "status")),
            ("Reason", "string", _condition_path("Programmed", "reason")),
            _AGE,
        ],
        scope=scope,
    )
    add_traffic_policy_rules(crd)
    return crd


def _secret_set_definition() -> Json:
    return _definition(
        names.SECRET_SETS,
        "SecretSet",
        spec=_schema(secret_models.SecretSetSpec),
        columns=[("Owner", "string", ".spec.owner"), _AGE],
        scope="Cluster",
    )


def _cluster_definitions() -> list[Json]:
    wide = ("Validated", "SynchroRunning", "ClusterHealthy")
    cluster = _definition(
        names.PEDIA_CLUSTERS,
        "PediaCluster",
        spec=_schema(cluster_models.PediaClusterSpec),
        status=_schema(cluster_models.PediaClusterStatus),
        columns=[
            ("Ready", "string", _condition_path("Ready", "status")),
            ("Version", "string", ".status.version"),
            ("APIServer", "string", ".status.apiserver"),
            *((type_, "string", _condition_path(type_, "reason")) for type_ in wide),
        ],
        scope="Cluster",
    )
    for column in cluster["spec"]["versions"][0]["additionalPrinterColumns"][-len(wide) :]:
        column["priority"] = 1
    spec = _schema(cluster_models.ClusterSyncResourcesSpec)
    return [cluster, _definition(names.SYNC_RESOURCES, "ClusterSyncResources", spec=spec, scope="Cluster")]


def _offloading_definition() -> Json:
    model = offloading_models.NamespaceOffloadingSpec
    crd = _definition(
        names.OFFLOADINGS,
        "NamespaceOffloading",
        "nsof",
        spec=_schema(model) | {"default": model().plain()},
        status=_schema(offloading_models.NamespaceOffloadingStatus),
        columns=[
            ("Phase", "string", ".status.offloadingPhase"),
            ("RemoteNamespace", "string", ".status.remoteNamespaceName"),
            ("Pods", "string", ".spec.podOffloadingStrategy"),
            _AGE,
        ],
    )
    [current] = crd["spec"]["versions"]
    current["schema"]["openAPIV3Schema"]["x-kubernetes-validations"] = [
        {
            "rule": f"self.metadata.name == '{offloading.NAME}'",
            "message": f"a NamespaceOffloading must be named {offloading.NAME}",
        }
    ]
    crd["spec"]["versions"].append(current | {"name": "v1alpha1", "storage": False})
    return crd


def _sharding_definition() -> Json:
    return _definition(
        names.SHARDING_CONFIGS,
        "ShardingConfig",
        "shard",
        spec=_schema(shard_models.ShardingConfigSpec),
        status=_schema(shard_models.ShardingConfigStatus),
        columns=[
            ("Ready", "string", _condition_path("Ready", "status")),
            ("Reason", "string", _condition_path("Ready", "reason")),
            ("Hash", "string", ".status.hash"),
            _AGE,
        ],
    )


def _condition_path(type_: str, field: str) -> str:
    return f'.status.conditions[?(@.type=="{type_}")].{field}'


def _label_path(label: str) -> str:
    return ".metadata.labels." + label.replace(".", r"\.")


def _definition(
    resource: Resource,
    kind: str,
    short_name: str | None = None,
    *,
    spec: Json,
    status: Json | None = None,
    columns: Sequence[tuple[str, str, str]] = (_AGE,),
    scope: str = "Namespaced",
) -> Json:
    parts = {"spec": spec, "status": status} if status else {"spec": spec}
    kind_names = {"kind": kind, "plural": resource.plural, "singular": kind.lower()}
    version = {
        "name": resource.version,
        "served": True,
        "storage": True,
        "subresources": {"status": {}} if status else {},
        "additionalPrinterColumns": [
            {"name": name, "type": type_, "jsonPath": path} for name, type_, path in columns
        ],
        "schema": {"openAPIV3Schema": {"type": "object", "required": ["spec"], "properties": parts}},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": str(resource), "labels": {names.MANAGED_BY_LABEL: names.MANAGER}},
        "spec": {
            "group": resource.group,
            "scope": scope,
            "names": kind_names | ({"shortNames": [short_name]} if short_name else {}),
            "versions": [version],
        },
    }


def _schema(model: type[Model]) -> Json:
    schema = model.model_json_schema()
    return _structural(schema, schema.pop("$defs", {}))


def _structural(schema: Json, shared: Json) -> Json:
    """Kubernetes takes no references and no unions, so inline the one and drop null from the other."""
    result: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword == "$ref":
            result |= _structural(shared[value.rpartition("/")[2]], shared)
        elif keyword == "anyOf":
            [not_null] = [choice for choice in value if choice.get("type") != "null"]
            result |= _structural(not_null, shared)
        elif keyword == "properties":
            result[keyword] = {name: _structural(field, shared) for name, field in value.items()}
        elif keyword in ("items", "additionalProperties") and isinstance(value, dict):
            result[keyword] = _structural(value, shared)
        elif keyword == "additionalProperties" and value is False:
            # A misspelt field would be pruned without a word. Kept, it is refused by its reader.
            result["x-kubernetes-preserve-unknown-fields"] = True
        elif keyword != "title" and value is not None:
            result[keyword] = value
    return result
