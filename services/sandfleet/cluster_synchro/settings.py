from pydantic import Field, SecretStr, field_validator

from sandfleet.resources.schemas.cluster_models import parse_resource_list
from sandfleet.runtime.settings import ClusterShardSettings


class SynchroSettings(ClusterShardSettings):
    database_url: SecretStr
    """The inventory's database: sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME."""
    hub_resources: str = ""
    """The hub's own resources to sync, such as pods,deployments.apps,*.batch. By default none."""
    allow_sync_all_resources: bool = False
    """Whether a PediaCluster may sync every resource, by naming the API group *."""
    probe_seconds: float = Field(default=5, ge=0.1, le=30)
    """How often each cluster's health, resources and Secrets are looked at."""

    @field_validator("hub_resources")
    @classmethod
    def _lists_resources(cls, text: str) -> str:
        parse_resource_list(text)
        return text
