"""A claim's envVars, in a Secret that its Sandbox owns, for when the agent must be given them again."""

import base64
from functools import partial

import orjson

from sandfleet.claimer.model.agent_plan import SetupProblem
from sandfleet.kube import HUB, Conflict, Forbidden, Kube, Rejected
from sandfleet.kube.resource import SECRETS
from sandfleet.resources import names
from sandfleet.resources.keys.secret_access import NamespacedSecrets
from sandfleet.resources.sandboxes.sandbox import Sandbox, controlled_by, controller_uid

FIELD = "envVars.json"


def secret_name(sandbox: Sandbox) -> str:
    return f"sandfleet-env-{sandbox.id}"


async def keep(
    kube: Kube, access: NamespacedSecrets, sandbox: Sandbox, given: dict[str, str]
) -> dict[str, str]:
    """Stores those that are given, and returns those that are stored."""
    request = partial(store, kube, sandbox, given) if given else partial(load, kube, sandbox)
    if sandbox.key.cluster != HUB:
        return await request()
    try:
        return await access.call(sandbox.key.namespace, request)
    except Forbidden as error:
        raise SetupProblem(f"Kubernetes refused access to the Secret for its envVars: {error}") from error


async def store(kube: Kube, sandbox: Sandbox, variables: dict[str, str]) -> dict[str, str]:
    """Returns those that are stored, which are the first writer's."""
    secret = {
        "metadata": {
            "namespace": sandbox.key.namespace,
            "name": secret_name(sandbox),
            "labels": {names.SANDBOX_ID_LABEL: sandbox.id},
            # Or an offloaded namespace would have it copied to every member.
            "annotations": {"liqo.io/skip-reflection": "true"},
            "ownerReferences": controlled_by("Sandbox", sandbox.key.name, sandbox.uid),
        },
        "immutable": True,
        "data": {FIELD: base64.b64encode(orjson.dumps(variables)).decode()},
    }
    try:
        await kube.create(SECRETS, secret)
    except Conflict:
        return await load(kube, sandbox)
    except (Forbidden, Rejected) as error:
        raise SetupProblem(f"Kubernetes refused the Secret for its envVars: {error}") from error
    return variables


async def load(kube: Kube, sandbox: Sandbox) -> dict[str, str]:
    name = secret_name(sandbox)
    secret = await kube.get(SECRETS, sandbox.key.namespace, name)
    if secret is None or controller_uid(secret, "Sandbox") != sandbox.uid:
        raise SetupProblem(f"the Secret {name} with its envVars is gone, or is not its own")
    try:
        return dict(orjson.loads(base64.b64decode(secret["data"][FIELD])))
    except (KeyError, TypeError, ValueError):
        raise SetupProblem(f"the Secret {name} does not hold its envVars") from None
