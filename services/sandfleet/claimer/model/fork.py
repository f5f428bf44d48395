"""The claims that a fork makes, and what they inherit."""

import hashlib

import orjson

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.messages.labels import without_reserved
from sandfleet.messages.requests import ClaimRequest
from sandfleet.messages.snapshots import ForkRequest
from sandfleet.resources.sandboxes.sandbox import ON_PAUSE


def fork_digest(request: ForkRequest) -> str:
    """Stands for the body of each child's claim, so that a repeat matches whatever became of the source."""
    meaning = request.model_dump(exclude_defaults=True, exclude={"wait_seconds"})
    return hashlib.sha256(b"fork" + orjson.dumps(meaning, option=orjson.OPT_SORT_KEYS)).hexdigest()[:24]


def child_request(request: ForkRequest, source: CachedSandbox, variables: dict[str, str]) -> ClaimRequest:
    """All that the source's own claim put on it, except for its lifetime. It still lacks the snapshot."""
    assert source.holder and source.agent_plan
    pauses, ports = source.holder.run_seconds is not None, source.ports
    return ClaimRequest.check(
        {
            "id": request.id,
            "batch": request.batch or request.id,
            "pool": source.pool,
            "namespace": source.home_namespace,
            "lifetimeSeconds": request.lifetime_seconds,
            "createOnNoStock": request.create_on_no_stock,
            "clusters": request.clusters,
            "pauseOnExpiry": pauses,
            "acceptDataLoss": pauses and source.accepts_loss_on == ON_PAUSE,
            "pauseMode": source.asked_mode and source.asked_mode.value,
            "pausedRetentionSeconds": source.retention_seconds,
            "autoResume": source.auto_resume,
            "pauseWhenIdleSeconds": source.idle_seconds,
            "labels": without_reserved(source.holder.labels),
            "annotations": source.holder.annotations,
            "envVars": variables,
            "dynamicVolumesMount": [mount.plain() for mount in source.agent_plan.mounts],
            "previews": source.previews,
            "exposeLocalhostPorts": ports.expose_localhost_ports,
            "maskRequestHost": ports.mask_request_host,
            "httpsPorts": ports.https_ports,
            "network": request.network,  # Without any, the snapshot has the source's.
        }
    )
