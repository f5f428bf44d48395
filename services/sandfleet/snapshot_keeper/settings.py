from pydantic import Field

from sandfleet.envd.snapshots import MAX_SECONDS
from sandfleet.resources.schemas.checkpoint_models import TTL_PATTERN
from sandfleet.runtime.settings import ConnectorServer, KubeSettings, SigningKeys


class SnapshotKeeperSettings(KubeSettings):
    signing_keys: SigningKeys
    connector_server: ConnectorServer = None
    snapshot_store: str = Field(
        default="/var/lib/sandfleet/snapshots", pattern=r"^(/|(s3|gs|az)://[^/@]+(/|$))"
    )
    """An absolute path to a folder, or s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX."""
    default_retention: str = Field(default="30d", pattern=TTL_PATTERN)
    """How long a snapshot is kept unless it says otherwise, such as 12h, 30d or never."""
    default_max_snapshots: int = Field(default=100, ge=0)
    """How many snapshots an owner may have, unless its SandboxOwner sets maxSnapshots."""
    default_max_snapshot_bytes: int = Field(default=20 * 2**30, ge=0)
    """The total size of an owner's snapshots, unless its SandboxOwner sets maxSnapshotBytes."""
    default_max_template_bytes: int = Field(default=50 * 2**30, ge=0)
    """The size of an owner's built and cached steps, unless its SandboxOwner sets templates.maxBytes."""
    largest_snapshot_bytes: int = Field(default=10 * 2**30, ge=1)
    """The size in the store at which a save is given up."""
    save_seconds: float = Field(default=MAX_SECONDS, gt=0, le=MAX_SECONDS)
    """How long a save may take."""
    stall_seconds: float = Field(default=300, gt=0)
    """How long a sandbox may take over each 4 MiB of its snapshot."""
    saves_at_once: int = Field(default=8, ge=1, le=256)
    """How many saves run at once. One owner gets at most three quarters of them."""
    restores_at_once: int = Field(default=16, ge=1, le=256)
    """How many restores run at once. One owner gets at most three quarters of them."""
    largest_upload_bytes: int = Field(default=2**30, ge=0)
    """The size of one upload for a template build."""
    max_upload_bytes: int = Field(default=10 * 2**30, ge=0)
    """The total size of an owner's uploads. The least recently used make room."""
    max_uploads: int = Field(default=10_000, ge=0)
    """How many uploads an owner may have. The least recently used make room."""
    upload_retention_seconds: float = Field(default=7 * 86400, gt=0)
    """How long an upload is kept after its last use."""
