"""The admission policies that refuse a deletion which would do more than it says."""

from sandfleet.kube import Json, Resource
from sandfleet.kube.resource import ADMISSION_POLICIES
from sandfleet.resources.fleet.members import WORKLOAD_FINALIZERS
from sandfleet.resources.names import PEDIA_CLUSTERS, SANDBOX_OWNERS

ACCEPT_DEFAULT_ANNOTATION = "sandfleet.io/accept-default-policy"


def removal_policy_objects() -> list[Json]:
    """Each policy, followed by its binding."""
    return [*_member_policy(), *_owner_policy()]


def _member_policy() -> list[Json]:
    """The garbage collector would take its Secret and virtual Node at once, whatever finalizers hold it."""
    is_foreground = (
        "has(request.options.propagationPolicy) && request.options.propagationPolicy == 'Foreground'"
    )
    is_held = (
        "has(oldObject.metadata.finalizers) "
        f"&& oldObject.metadata.finalizers.exists(each, each in {list(WORKLOAD_FINALIZERS)})"
    )
    message = (
        "a deletion in the foreground would take this member's credentials before its workloads "
        "have ended: leave out --cascade=foreground"
    )
    return _policy("sandfleet-member-removal", PEDIA_CLUSTERS, f"!({is_foreground} && {is_held})", message)


def _owner_policy() -> list[Json]:
    is_accepted = f"oldObject.metadata.?annotations[?'{ACCEPT_DEFAULT_ANNOTATION}'].orValue('') == 'true'"
    message = (
        "without this object its owner would follow the default policy, which may have no limits. "
        "To shut a tenant out, run `sandfleet owners remove`. "
        f"To delete the object, annotate it {ACCEPT_DEFAULT_ANNOTATION}=true"
    )
    return _policy("sandfleet-owner-removal", SANDBOX_OWNERS, is_accepted, message)


def _policy(name: str, resource: Resource, is_allowed: str, message: str) -> list[Json]:
    deletions = {
        "apiGroups": [resource.group],
        "apiVersions": ["*"],
        "resources": [resource.plural],
        "operations": ["DELETE"],
    }
    refusal = {"expression": is_allowed, "message": message, "reason": "Forbidden"}
    return bound_policy(name, {"matchConstraints": {"resourceRules": [deletions]}, "validations": [refusal]})


def bound_policy(name: str, spec: Json) -> list[Json]:
    """Returns a ValidatingAdmissionPolicy with this spec, and the binding that enforces it."""
    common = {"apiVersion": ADMISSION_POLICIES.api_version, "metadata": {"name": name}}
    binding = {"policyName": name, "validationActions": ["Deny"]}
    return [
        common | {"kind": "ValidatingAdmissionPolicy", "spec": {"failurePolicy": "Fail", **spec}},
        common | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
    ]
