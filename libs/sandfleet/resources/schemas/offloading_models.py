"""The fields of NamespaceOffloading, which are Liqo's."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from sandfleet.messages.base import Model
from sandfleet.resources.schemas.sandbox_models import Condition

_Text = Annotated[str, Field(max_length=317)]


class Requirement(Model):
    model_config = ConfigDict(
        json_schema_extra={
            "x-kubernetes-validations": [
                {
                    "rule": "self.operator in ['Exists', 'DoesNotExist']"
                    " ? !has(self.values) || size(self.values) == 0"
                    " : has(self.values) && size(self.values) > 0",
                    "message": "Exists and DoesNotExist take no values, and the other operators need some",
                },
                {
                    "rule": "!(self.operator in ['Gt', 'Lt']) || has(self.values) && size(self.values) == 1"
                    " && self.values[0].matches('^-?[0-9]{1,18}$')",
                    "message": "Gt and Lt take one whole number",
                },
            ]
        }
    )

    key: _Text
    """The label or field to test."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    """How to compare it with `values`."""
    values: list[_Text] | None = Field(default=None, max_length=1000)
    """The values. Exists and DoesNotExist take none."""


class SelectorTerm(Model):
    match_expressions: list[Requirement] | None = Field(default=None, max_length=32)
    """Tests of the PediaCluster's labels and its virtual Node's fixed labels, which omit the architecture."""
    match_fields: list[Requirement] | None = Field(default=None, max_length=32)
    """Tests of metadata.name, which is the name of the member's virtual Node."""


class ClusterSelector(Model):
    node_selector_terms: list[SelectorTerm] | None = Field(default=None, max_length=100)
    """Alternatives, of which a member must match one. By default every member matches."""


class NamespaceOffloadingSpec(Model):
    model_config = ConfigDict(
        json_schema_extra={
            "x-kubernetes-validations": [
                {
                    "rule": "self.namespaceMappingStrategy == oldSelf.namespaceMappingStrategy"
                    " && (has(self.remoteNamespaceName) ? self.remoteNamespaceName : '')"
                    " == (has(oldSelf.remoteNamespaceName) ? oldSelf.remoteNamespaceName : '')",
                    "message": "the remote namespace's name cannot be changed: unoffload first",
                },
                {
                    "rule": "self.namespaceMappingStrategy != 'SelectedName'"
                    " || has(self.remoteNamespaceName) && self.remoteNamespaceName != ''",
                    "message": "SelectedName needs remoteNamespaceName",
                },
                {
                    "rule": "self.namespaceMappingStrategy != 'SelectedName'"
                    " || !has(self.remoteNamespaceName)"
                    " || !self.remoteNamespaceName.matches('^kube-|-hub-[0-9a-f]{6}$')",
                    "message": "remoteNamespaceName is reserved: kube-* for Kubernetes,"
                    " and *-hub-<6 digits> for the namespace whose default name it is",
                },
            ]
        }
    )

    namespace_mapping_strategy: Literal["DefaultName", "EnforceSameName", "SelectedName"] = "DefaultName"
    """How the namespace is named in members. It cannot be changed."""
    remote_namespace_name: (
        Annotated[str, Field(max_length=63, pattern=r"^([a-z0-9]([a-z0-9-]*[a-z0-9])?)?$")] | None
    ) = None
    """The namespace's name in members, for SelectedName."""
    pod_offloading_strategy: Literal["LocalAndRemote", "Remote", "Local"] = "LocalAndRemote"
    """Where new Pods may run: in members (Remote), in the hub (Local), or in both."""
    cluster_selector: ClusterSelector | None = None
    """The members to offload to. By default all that are open to the namespace."""


class NamespaceOffloadingStatus(Model):
    offloading_phase: str | None = None
    """The first that fits: Terminating, Refused, NoClusterSelected, Ready, AllFailed, SomeFailed or
    InProgress."""
    remote_namespace_name: str | None = None
    """The namespace's name in members."""
    remote_namespaces_conditions: dict[str, list[Condition]] | None = None
    """For each member: OffloadingRequired, and Ready while it has or should have the namespace."""
    conditions: list[Condition] | None = None
    """The latest observations of its state."""
    observed_generation: int | None = None
    """The `metadata.generation` that this status describes."""
