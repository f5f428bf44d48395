"""The admission policy that keeps a member reachable until its workloads have ended.

A deletion in the foreground has the garbage collector take a PediaCluster's Secret and virtual Node at once,
whatever finalizers hold it.
"""

from sandfleet.kube import Json
from sandfleet.kube.resource import ADMISSION_POLICIES
from sandfleet.resources.members import WORKLOAD_FINALIZERS
from sandfleet.resources.names import PEDIA_CLUSTERS

NAME = "sandfleet-member-removal"


def removal_policy_objects() -> list[Json]:
    """The policy and its binding."""
    deletions = {
        "apiGroups": [PEDIA_CLUSTERS.group],
        "apiVersions": ["*"],
        "resources": [PEDIA_CLUSTERS.plural],
        "operations": ["DELETE"],
    }
    is_foreground = (
        "has(request.options.propagationPolicy) && request.options.propagationPolicy == 'Foreground'"
    )
    is_held = (
        "has(oldObject.metadata.finalizers) "
        f"&& oldObject.metadata.finalizers.exists(each, each in {list(WORKLOAD_FINALIZERS)})"
    )
    refusal = {
        "expression": f"!({is_foreground} && {is_held})",
        "message": "a deletion in the foreground would take this member's credentials before its workloads "
        "have ended: leave out --cascade=foreground",
        "reason": "Forbidden",
    }
    spec = {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [deletions]},
        "validations": [refusal],
    }
    common = {"apiVersion": ADMISSION_POLICIES.api_version, "metadata": {"name": NAME}}
    binding = {"policyName": NAME, "validationActions": ["Deny"]}
    return [
        common | {"kind": "ValidatingAdmissionPolicy", "spec": spec},
        common | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
    ]
