"""The bodies of /init, /mount, /metrics and /peak. Readers ignore unknown fields, so releases can mix.

They are plain dictionaries because pydantic would cost every sandbox memory and time to start.
"""

from typing import NotRequired, TypedDict

MAX_SIGNED_BODY_BYTES = 2 * 2**20
MOUNT_SECONDS = 30  # How long the agent waits for a driver, which may still be starting.


class Init(TypedDict):
    sandboxId: str
    accessToken: str
    trafficToken: NotRequired[str]  # Without one, /contexts needs the access token, which no SDK sends it.
    envVars: NotRequired[dict[str, str]]  # Names hold no `=` or NUL, and values no NUL.


class Mount(TypedDict):
    """What `NodePublishVolume` needs, from a PersistentVolume and its publish Secret.

    The driver publishes in the volume that it shares with the agent, and `path` becomes a link to that.
    """

    driver: str
    volumeId: str  # `spec.csi.volumeHandle`
    path: str  # Absolute, or from the default user's home. It must be absent or an empty folder.
    readOnly: NotRequired[bool]
    accessMode: NotRequired[str]  # As Kubernetes names it. Default: ReadWriteOnce.
    fsType: NotRequired[str]
    mountFlags: NotRequired[list[str]]  # `spec.mountOptions`
    volumeContext: NotRequired[dict[str, str]]  # `spec.csi.volumeAttributes`
    secrets: NotRequired[dict[str, str]]


class PeakUse(TypedDict):
    """The answer to `GET /peak`: the most that the sandbox has been seen to use since init."""

    memoryBytes: int
    cpus: float
    cpuSeconds: float


class Metric(TypedDict):
    """Exactly an element of the answer to E2B's `GET /sandboxes/{id}/metrics`. Sizes are in bytes."""

    timestamp: str
    timestampUnix: int
    cpuCount: int
    cpuUsedPct: float
    memUsed: int
    memTotal: int
    memCache: int
    diskUsed: int
    diskTotal: int
