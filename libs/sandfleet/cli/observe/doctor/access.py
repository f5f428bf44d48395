"""Checks for access that is wider than a new installation gives."""

from sandfleet.bus.server import Greeting
from sandfleet.cli.access import owner_objects, sealing_keys
from sandfleet.cli.observe.doctor.findings import Finding, failed, ok, unchecked, warning
from sandfleet.kube import Kube, NotServed
from sandfleet.messages.errors import SandfleetError
from sandfleet.resources.keys.api_keys import read_keys
from sandfleet.resources.keys.generated import NATS_TENANTS, read_secret
from sandfleet.resources.names import SANDBOX_OWNERS, SECRET_SETS
from sandfleet.runtime.nats_accounts import TENANT_PREFIX

LOOPBACK = ("127.0.0.1", "::1", "localhost")
SET_LIMITS = (
    "They follow the claimer's default policy, which is open unless you have set it. For a tenant, run "
    "`sandfleet owners add NAME --namespaces ... --max-sandboxes N`. For a key, give its owner a "
    "SandboxOwner with maxSandboxes."
)
REQUIRE_TLS = (
    "Give every client the server's certificate, and then set the chart's nats.tls.allowPlainText=false. "
    "Give your own server a `tls` block, without allow_non_tls."
)


async def check_owners(kube: Kube, namespace: str) -> list[Finding]:
    try:
        objects = await owner_objects.read_all(kube)
    except NotServed:
        return [unchecked("owners", f"needs the CRD {SANDBOX_OWNERS}")]

    def lacks(owner: str, *fields: str) -> str:
        spec = objects.get(owner, {}).get("spec", {})
        present = {*spec, "maxSandboxes"} if "fallbackMaxSandboxes" in spec else spec
        return "" if spec.get("revoked") else " and no ".join(each for each in fields if each not in present)

    users = sorted(await read_secret(kube, namespace, NATS_TENANTS))
    tenants = [user.removeprefix(TENANT_PREFIX) for user in users if user.startswith(TENANT_PREFIX)]
    keys = (await read_keys(kube, namespace)).values()
    gaps = {f"the tenant {name}": lacks(name, "namespaces", "maxSandboxes") for name in tenants}
    gaps |= {
        f"the key {key.name} acts as {key.owner}, which": lacks(key.owner, "maxSandboxes") for key in keys
    }
    found = [
        warning("owners", f"{who} has no {gap} of its own", SET_LIMITS) for who, gap in gaps.items() if gap
    ]
    return found or [ok("owners", f"{len(tenants)} tenants and {len(keys)} keys, each with limits")]


async def check_sealing_keys(kube: Kube, namespace: str) -> list[Finding]:
    try:
        await sealing_keys.check_none_is_lost(kube, namespace)
    except NotServed:
        return [unchecked("sealing keys", f"needs the CRD {SECRET_SETS}")]
    except SandfleetError as error:
        return [failed("sealing keys", error.message, "Until then, no header that needs them is set.")]
    return [ok("sealing keys", "they open every owner's secrets")]


def judge_tls(server: Greeting) -> Finding:
    if server.requires_tls:
        return ok("nats tls", "it is required")
    if server.host in LOOPBACK:
        return ok("nats tls", "the server listens on loopback only")
    return warning(
        "nats tls", "the server admits plain text, which exposes passwords and tokens", REQUIRE_TLS
    )
