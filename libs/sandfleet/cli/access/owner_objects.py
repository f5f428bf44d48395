"""The SandboxOwners through which the commands limit an owner and revoke its tokens."""

import asyncio
import contextlib
import hashlib
import secrets
import time

from sandfleet.kube import Json, Kube, NotFound, NotServed
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources import names
from sandfleet.resources.keys.revocation import EVERY_NAMESPACE, Revocations
from sandfleet.resources.keys.sealing import secret_set_name
from sandfleet.resources.names import SANDBOX_OWNERS, SANDBOXES, SECRET_SETS

# For a new tenant or key, where neither it nor the default policy has a limit.
FALLBACK_MAX_SANDBOXES = 100
REVOKE_SECONDS = 15
POLL_SECONDS = 0.1


async def read_all(hub: Kube) -> dict[str, Json]:
    """Returns the SandboxOwners by owner. Of several for one owner, the first by name counts."""
    objects = sorted(
        [obj async for obj in hub.items(SANDBOX_OWNERS)], key=lambda obj: obj["metadata"]["name"]
    )
    return {obj.get("spec", {}).get("owner") or obj["metadata"]["name"]: obj for obj in reversed(objects)}


async def read_spec(hub: Kube, owner: str) -> Json:
    return dict((await read_all(hub)).get(owner, {}).get("spec", {}))


async def set_fields(hub: Kube, owner: str, fields: Json) -> Json:
    """Makes the object if need be, and returns its spec."""
    if present := (await read_all(hub)).get(owner):
        written = await hub.patch(SANDBOX_OWNERS, "", present["metadata"]["name"], {"spec": fields})
        return dict(written.get("spec", {}))
    name = owner.lower().replace("_", "-")
    if name != owner:
        name, fields = f"{name}-{hashlib.sha256(owner.encode()).hexdigest()[:6]}", fields | {"owner": owner}
    kind = {"apiVersion": SANDBOX_OWNERS.api_version, "kind": "SandboxOwner"}
    await hub.create(SANDBOX_OWNERS, kind | {"metadata": {"name": name}, "spec": fields})
    return fields


async def delete_secrets(hub: Kube, owner: str) -> bool:
    """Or they would pass to whoever is given the name next. Its sealed placeholders lose their key too."""
    with contextlib.suppress(NotFound, NotServed):
        if found := await hub.get(SECRET_SETS, "", name := secret_set_name(owner)):
            await hub.delete(SECRET_SETS, "", name, uid=found["metadata"]["uid"])
            return True
    return False


def revoking(namespace: str = EVERY_NAMESPACE) -> Json:
    """The fields that give the owner's sandboxes in that namespace new tokens."""
    return {"revocations": {namespace: secrets.token_hex(4)}}


async def wait_until_revoked(hub: Kube, owner: str, spec: Json) -> None:
    """For its sandboxes in the hub. Those in members follow at the same moment, or once they answer."""
    revocations, deadline = Revocations.read(spec), time.monotonic() + REVOKE_SECONDS
    while pending := [
        meta["name"]
        async for obj in hub.items(SANDBOXES, labels=f"{names.OWNER_LABEL}={owner}")
        if "deletionTimestamp" not in (meta := obj["metadata"])
        and revocations.is_due(
            meta["namespace"], meta.get("annotations", {}).get(names.REVOCATION_ANNOTATION)
        )
    ]:
        if time.monotonic() > deadline:
            raise SandfleetError(
                Code.TIMEOUT,
                f"the revocation is stored, but {len(pending)} sandboxes, such as {pending[0]}, "
                "keep their tokens until a claimer runs",
            )
        await asyncio.sleep(POLL_SECONDS)
