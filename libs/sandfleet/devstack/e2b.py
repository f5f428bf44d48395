"""What lets an E2B script run against a stack: a key, the SDK's variables, and its two default templates."""

from collections.abc import Sequence
from importlib.resources import files
from importlib.util import find_spec

import yaml

from sandfleet.devstack import bootstrap
from sandfleet.devstack.cluster import Cluster
from sandfleet.devstack.programs import Progress
from sandfleet.devstack.services import e2b_api_address, gateway_address, preview_domain
from sandfleet.devstack.state import State
from sandfleet.egress.pod import NO_FIREWALL_ANNOTATION
from sandfleet.kube import Json, Kube
from sandfleet.resources.keys.api_keys import ApiKey, new_key, store_key
from sandfleet.resources.names import SANDBOX_SETS, SYSTEM_NAMESPACE

INTERPRETER_POOL = "code-interpreter-v1"
# As the `sandfleet` command's default owner, so that it sees the same sandboxes.
GRANT = ApiKey(name="local", owner="default", namespace="default")


def pool_manifest(name: str) -> Json:
    return dict(yaml.safe_load(files("sandfleet.devstack").joinpath(f"{name}-pool.yaml").read_text()))


def with_firewall(pool: Json, no_firewall: str) -> Json:
    """Or with the reason why it cannot have one, which a refusal of rules then gives."""
    if no_firewall:
        return pool | {"metadata": pool["metadata"] | {"annotations": {NO_FIREWALL_ANNOTATION: no_firewall}}}
    return pool | {"spec": pool["spec"] | {"firewall": {}}}


def install(
    hub: Cluster, state: State, earlier_key: str | None, pools: Sequence[str], progress: Progress
) -> dict[str, str]:
    """Returns the variables. The pools fill meanwhile, and a claim need not wait for that."""
    key = earlier_key or new_key()
    if INTERPRETER_POOL in pools and not (find_spec("ipykernel") and find_spec("jupyter_client")):
        progress(f"Leaving out the pool {INTERPRETER_POOL}, which needs the extra sandfleet[interpreter]")
        pools = [name for name in pools if name != INTERPRETER_POOL]

    async def step(kube: Kube) -> None:
        if not earlier_key:  # One that was revoked stays so.
            await store_key(kube, SYSTEM_NAMESPACE, key, GRANT)
        for name in pools:
            if not await kube.get(SANDBOX_SETS, GRANT.namespace, name):
                await kube.apply(SANDBOX_SETS, with_firewall(pool_manifest(name), hub.no_firewall))

    bootstrap.in_hub(hub, step, "installing the API key and the pools")
    return {
        "E2B_API_URL": f"http://{e2b_api_address(state)}",
        "E2B_SANDBOX_URL": f"http://{gateway_address(state)}",
        "E2B_DOMAIN": preview_domain(state),
        "E2B_API_KEY": key,
    }
