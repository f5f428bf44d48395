"""From E2B's create to a claim."""

import asyncio
import hashlib
import json
import secrets

from sandfleet.client import AsyncClient, AsyncSandbox, Code, SandfleetError, State
from sandfleet.client.options import ClaimOptions
from sandfleet.e2b_api.bodies import DEFAULT_TIMEOUT_SECONDS, NewSandbox
from sandfleet.e2b_api.errors import ApiError
from sandfleet.e2b_api.kruise_metadata import with_kruise_options
from sandfleet.e2b_api.pausing import claim_options_of_pauses
from sandfleet.e2b_api.views import METADATA_ANNOTATION
from sandfleet.messages.replies import Feature
from sandfleet.messages.subjects import (
    E2B_CLAIM_PREFIX,
    E2B_REPLICA_CLAIM_PREFIX,
    IDENTIFIER_RULE,
    is_identifier,
)

# Escaped once more, it must still fit a claim's 256 KiB.
MAX_METADATA_BYTES = 100 << 10
# A cancelled claim's id stays spent, so each create that was dropped uses up one id of its key.
MAX_DROPS_PER_KEY = 32
# So that a repeat with other sizes is another claim, and is not handed the first one's sandbox to refuse.
SIZE_ANNOTATION = "e2b/size"
BATCH_KEY = "sandfleet.io/batch"
REPLICA = secrets.token_hex(6)


def keyless_claim_id() -> str:
    """It names this process, so that a claimer can drop the claim once nobody is left to deliver it."""
    return f"{E2B_REPLICA_CLAIM_PREFIX}{REPLICA}-{secrets.token_hex(8)}"


def claim_options(new: NewSandbox, namespace: str, wait_seconds: float) -> ClaimOptions:
    annotations = {METADATA_ANNOTATION: _as_text(new.metadata)} if new.metadata else {}
    if new.cpu_count or new.memory_mb:
        annotations[SIZE_ANNOTATION] = f"{new.cpu_count or ''}/{new.memory_mb or ''}"
    pauses = claim_options_of_pauses(new)
    options = pauses | ClaimOptions(
        namespace=namespace,
        timeout_seconds=wait_seconds,
        batch=_batch_in(new.metadata),
        lifetime_seconds=new.timeout or DEFAULT_TIMEOUT_SECONDS,
        reserve_failed_sandbox=False,  # The SDKs have no way to be handed one.
        annotations=annotations | (pauses["annotations"] or {}),
        env_vars=new.env_vars,
        dynamic_volumes_mount=[{"pvName": each.name, "mountPath": each.path} for each in new.volume_mounts],
        required_features=[Feature.AGENT.value],
        previews="public" if new.network.allow_public_traffic else "private",
        expose_localhost_ports=None if new.network.expose_localhost_ports else False,
        mask_request_host=new.network.mask_request_host or None,
        https_ports=new.network.https_ports or None,
        network=new.network_rules,
    )
    return with_kruise_options(options, new.metadata)


async def claim_once(client: AsyncClient, pool: str | None, options: ClaimOptions, key: str) -> AsyncSandbox:
    """However often `key` comes, it gets one sandbox."""
    stem = hashlib.sha256(f"{options['namespace']}/{key}".encode(errors="surrogatepass")).hexdigest()[:32]
    for drops in range(MAX_DROPS_PER_KEY):
        claim_id = f"{E2B_CLAIM_PREFIX}{stem}-{drops}"
        was_served = await _was_served(client, claim_id)
        claiming = client.claim(pool, **(options | {"id": claim_id}))
        try:
            # Dropping a repeat must not release what an earlier caller holds.
            sandbox = await (asyncio.shield(asyncio.create_task(claiming)) if was_served else claiming)
        except SandfleetError as error:
            if error.code == Code.CONFLICT:
                raise ApiError(409, "this Idempotency-Key was used before with another body") from error
            if error.code != Code.CANCELLED:
                raise
            continue
        if sandbox.state == State.ENDED:
            raise ApiError(409, f"this Idempotency-Key made {sandbox.id}, which has ended ({sandbox.reason})")
        return sandbox
    raise ApiError(409, f"{MAX_DROPS_PER_KEY} creates with this Idempotency-Key were dropped; use another")


async def _was_served(client: AsyncClient, claim_id: str) -> bool:
    try:
        return (await client.explain(claim_id)).status == "claimed"
    except SandfleetError as error:
        if error.code != Code.NOT_FOUND:
            raise
        return False


def _batch_in(metadata: dict[str, str]) -> str | None:
    if (batch := metadata.get(BATCH_KEY)) is not None and not is_identifier(batch):
        raise ApiError(400, f"metadata: {BATCH_KEY} must be {IDENTIFIER_RULE}")
    return batch


def _as_text(metadata: dict[str, str]) -> str:
    text = json.dumps(metadata, separators=(",", ":"), sort_keys=True, ensure_ascii=False)
    encoded = text.encode(errors="backslashreplace")  # For a lone surrogate, that is JSON's own escape.
    if len(encoded) > MAX_METADATA_BYTES:
        raise ApiError(400, f"metadata: {len(encoded)} bytes of JSON is over the limit of 100 KiB")
    return encoded.decode()
