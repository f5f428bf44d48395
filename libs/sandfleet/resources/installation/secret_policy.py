"""The admission policy that keeps the services from the Secrets of the system namespace and kube-system.

Their rights in all namespaces would otherwise reach those by a RoleBinding, a Pod or another account's token.
"""

from collections.abc import Iterable

from sandfleet.kube import Json
from sandfleet.kube.resource import ROLES
from sandfleet.resources.installation.removal_policy import bound_policy
from sandfleet.resources.keys import agent_keys, generated, sealing
from sandfleet.resources.keys.api_keys import API_KEYS
from sandfleet.resources.keys.service_accounts import account_user

NAME = "sandfleet-secrets"
OWN_SECRETS = (*generated.NAMES, API_KEYS, agent_keys.SECRET_NAME, sealing.SECRET_NAME)


def policy_objects(services: Iterable[str], namespace: str, also_own: Iterable[str] = ()) -> list[Json]:
    """The policy and its binding. `also_own` are Secrets that an installation is given."""
    users, own = [account_user(service, namespace) for service in services], [*OWN_SECRETS, *also_own]
    lists_others_alone = (
        "!has(object.rules) || object.rules == null || object.rules.all(rule, "
        "rule.apiGroups == [''] && rule.resources == ['secrets'] && rule.verbs == ['get'] "
        "&& has(rule.resourceNames) && size(rule.resourceNames) > 0 "
        f"&& rule.resourceNames.all(name, !(name in {own}) && !name.startsWith('sh.helm.')))"
    )
    is_harmless = (
        "request.resource.resource == 'secrets' "
        f"? object.type == 'Opaque' && (object.metadata.name == '{agent_keys.SECRET_NAME}' "
        f"|| object.metadata.name == '{sealing.SECRET_NAME}' "
        f"&& request.userInfo.username == '{account_user('claimer', namespace)}') "
        ": request.resource.resource == 'pods' && request.operation == 'UPDATE' "
        "&& object.spec == oldObject.spec"
    )
    writes = {"apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"]}
    guarded = {"key": "kubernetes.io/metadata.name", "operator": "In", "values": [namespace, "kube-system"]}
    spec = {
        "matchConstraints": {
            "namespaceSelector": {"matchExpressions": [guarded]},
            "resourceRules": [
                writes | {"apiGroups": [""], "resources": ["pods", "secrets", "serviceaccounts/token"]},
                writes | {"apiGroups": [ROLES.group], "resources": ["roles", "rolebindings"]},
            ],
        },
        "matchConditions": [{"name": "by-a-service", "expression": f"request.userInfo.username in {users}"}],
        "validations": [
            {
                "expression": f"request.resource.resource != 'roles' || {lists_others_alone}",
                "message": "that Secret is one of Sandfleet's own: name another",
                "reason": "Forbidden",
            },
            {
                "expression": f"request.resource.resource == 'roles' || ({is_harmless})",
                "message": "this namespace holds the system's keys: use another",
                "reason": "Forbidden",
            },
        ],
    }
    return bound_policy(NAME, spec)
