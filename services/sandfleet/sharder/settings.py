from pydantic import Field

from sandfleet.runtime.settings import KubeSettings
from sandfleet.sharder.snapshot import SILENT_AFTER_SECONDS


class SharderSettings(KubeSettings):
    silent_pod_seconds: float = Field(default=60, ge=SILENT_AFTER_SECONDS)
    """How long a pod whose proxy does not answer may hold up a rollout before it is deleted."""
