"""A sandbox as E2B describes one. Pure."""

import json
import math
from datetime import UTC, datetime

from sandfleet.client import SandboxInfo, State
from sandfleet.e2b_api import pausing
from sandfleet.envd.pod import ENVD_VERSION
from sandfleet.kube import Json
from sandfleet.messages.replies import Feature, Size
from sandfleet.messages.subjects import BUILD_CLAIM_PREFIX

# One JSON text, since E2B's keys need not be Kubernetes'.
METADATA_ANNOTATION = "e2b/metadata"
# E2B's word for a snapshot without memory. Metadata is the one free field that the SDKs show of a sandbox.
KEPT = pausing.FILESYSTEM
KEPT_KEY = "sandfleet.io/kept"
CLIENT_ID = "sandfleet"
_EPOCH = datetime.fromtimestamp(0, UTC)
_NEVER = datetime(9999, 1, 1, tzinfo=UTC)


def is_visible(sandbox: SandboxInfo, namespace: str) -> bool:
    """It has a token from its hand-over to its end."""
    return bool(sandbox.token) and is_in_reach(sandbox, namespace)


def is_in_reach(sandbox: SandboxInfo, namespace: str) -> bool:
    """Of a key for that namespace, even if it has ended. A build's own sandbox is not."""
    if sandbox.claim.startswith(BUILD_CLAIM_PREFIX):
        return False
    return sandbox.namespace == namespace and Feature.AGENT in (sandbox.features or ())


def template_of(sandbox: SandboxInfo) -> str:
    return sandbox.template or sandbox.pool


def state_of(sandbox: SandboxInfo) -> str:
    return "paused" if sandbox.state == State.PAUSED else "running"


def started_at(sandbox: SandboxInfo) -> datetime:
    return sandbox.claimed_at or _EPOCH


def metadata_of(sandbox: SandboxInfo) -> dict[str, str]:
    try:
        metadata = json.loads(sandbox.annotations.get(METADATA_ANNOTATION, "{}"))
    except (ValueError, RecursionError):  # Its owner may have set the annotation by other means.
        metadata = {}
    ours = ({KEPT_KEY: KEPT} if sandbox.kept else {}) | pausing.loss_metadata(sandbox)
    return (metadata if isinstance(metadata, dict) else {}) | ours


def connection(sandbox: SandboxInfo, domain: str) -> Json:
    traffic = {"trafficAccessToken": sandbox.preview_token} if sandbox.preview_token else {}
    return _names(sandbox) | {"envdAccessToken": sandbox.token, "domain": domain} | traffic


def listed(sandbox: SandboxInfo) -> Json:
    size, deleted_at = sandbox.size or Size(), sandbox.expires_at or _NEVER
    return _names(sandbox) | {
        "startedAt": started_at(sandbox).isoformat(),
        "endAt": min(sandbox.pauses_at or deleted_at, deleted_at).isoformat(),
        "cpuCount": math.ceil(size.cpus),
        "memoryMB": size.memory_bytes >> 20,
        "diskSizeMB": size.disk_bytes >> 20,
        "state": state_of(sandbox),
        **pausing.retention_view(sandbox),
        "metadata": metadata_of(sandbox),
    }


def detail(sandbox: SandboxInfo, domain: str) -> Json:
    return listed(sandbox) | {
        "envdAccessToken": sandbox.token,
        "domain": domain,
        "allowInternetAccess": sandbox.network and sandbox.network.allow_internet_access,
        "network": _network(sandbox),
        **pausing.lifecycle_view(sandbox),
    }


def _network(sandbox: SandboxInfo) -> Json:
    network = {
        "allowPublicTraffic": sandbox.previews == "public",
        "exposeLocalhostPorts": sandbox.expose_localhost_ports is not False,
        "maskRequestHost": sandbox.mask_request_host,
        "httpsPorts": sandbox.https_ports,
    }
    if sandbox.network:
        network |= sandbox.network.plain() | {"allowInternetAccess": None}  # E2B has that one outside.
    return {name: value for name, value in network.items() if value is not None}


def _names(sandbox: SandboxInfo) -> Json:
    return {
        "sandboxID": sandbox.id,
        "templateID": template_of(sandbox),
        "alias": template_of(sandbox),
        "clientID": CLIENT_ID,
        "envdVersion": ENVD_VERSION,
    }
