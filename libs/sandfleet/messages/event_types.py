"""Every type of event that Sandfleet publishes, with its severity."""

from enum import StrEnum
from typing import Literal

SeverityName = Literal["info", "warning", "error"]


class Severity(StrEnum):
    INFO = "info"
    """Work as usual."""
    WARNING = "warning"
    """Something failed or waits, and concerns one request or may pass by itself."""
    ERROR = "error"
    """Something was lost, or stays broken until somebody acts."""


_RANKS: dict[str, int] = {severity: rank for rank, severity in enumerate(Severity)}

# By service. docs/reference/events.md is checked against these.
_TYPES = {
    "claimer": {
        Severity.INFO: """
            claim_waiting claim_setting_up claimed lock_removed cluster_usable extended pause_requested
            resume_requested wake_requested sandbox_idle pause_called_off update_requested released
            batch_released tokens_revoked agent_restored network_updated sandbox_claim_completed
            sandbox_claim_expired""",
        Severity.WARNING: """
            sandbox_setup_failed claim_failed claim_rejected claim_moved cluster_avoided release_rejected
            sandbox_ended egress_denied header_dropped""",
        Severity.ERROR: """
            pause_failed resume_failed state_lost agent_restore_failed preparation_failed firewall_failed""",
    },
    "pool-scaler": {
        Severity.INFO: "scaled_up scaled_down members_replaced",
        Severity.WARNING: "members_failed",
        Severity.ERROR: "create_failed pool_blocked",
    },
    "pool-autoscaler": {
        Severity.INFO: """
            pool_resized announcement_scheduled announcement_warming announcement_ready announcement_used
            announcement_lapsed announcement_cancelled""",
        Severity.WARNING: "scaling_blocked announcement_blocked announcement_refused",
    },
    "pod-keeper": {
        Severity.INFO: """
            sandbox_ready sandbox_updating sandbox_paused sandbox_resumed warm_pod_taken volume_created
            sandbox_expired stock_moved network_enforced""",
        Severity.WARNING: """
            sandbox_not_ready pause_refused deadline_postponed sandbox_ended network_overdue
            network_unverified""",
        Severity.ERROR: "resume_failed state_lost network_unconfined",
    },
    "connector-server": {Severity.INFO: "link_opened link_closed"},
    "snapshot-keeper": {
        Severity.INFO: "snapshot_saved snapshot_restored snapshot_deleted",
        Severity.ERROR: "snapshot_failed snapshot_restore_failed",
    },
    "template-builder": {
        Severity.INFO: """
            template_build_started template_build_resumed template_built template_tagged template_deleted
            template_pool_removed""",
        Severity.WARNING: "template_build_failed",
    },
    "cluster-synchro": {
        Severity.INFO: """
            cluster_added cluster_ready cluster_reconnected cluster_removed resource_synced
            resource_removed""",
        Severity.WARNING: "sync_failed",
        Severity.ERROR: "cluster_not_ready cluster_refused cluster_failed",
    },
    "reflector": {
        Severity.INFO: """
            reflected reflection_deleted reflection_skipped pod_phase_changed pool_withdrawn
            offloading_changed unoffloaded virtual_node_ready virtual_node_removed""",
        Severity.WARNING: "reflection_refused mirror_kept virtual_node_not_ready",
    },
    "sharder": {
        Severity.INFO: "spec_dispatched spec_updated spec_loaded pod_deleted member_gone rollout_done",
        Severity.WARNING: "rollout_blocked",
        Severity.ERROR: "config_refused",
    },
}

EVENT_TYPES: dict[tuple[str, str], Severity] = {
    (service, kind): severity
    for service, by_severity in _TYPES.items()
    for severity, kinds in by_severity.items()
    for kind in kinds.split()
}
"""By service and type."""


class Act(StrEnum):
    """The types of audit events. Their severity is info."""

    CLAIMED = "claimed"
    RELEASED = "released"
    ENDED = "ended"
    PAUSED = "paused"
    RESUMED = "resumed"
    TIMES_CHANGED = "times_changed"
    IMAGE_CHANGED = "image_changed"
    NETWORK_CHANGED = "network_changed"
    SNAPSHOT_REQUESTED = "snapshot_requested"
    BUILD_REQUESTED = "build_requested"
    SECRET_CREATED = "secret_created"
    SECRET_UPDATED = "secret_updated"
    SECRET_DELETED = "secret_deleted"
    POLICY_CREATED = "policy_created"
    POLICY_CHANGED = "policy_changed"
    POLICY_DELETED = "policy_deleted"
    KEY_CREATED = "key_created"
    KEY_REVOKED = "key_revoked"


def severity_of(service: str, kind: str) -> Severity:
    """A type of somebody else's service is info."""
    return EVENT_TYPES.get((service, kind), Severity.INFO)


def is_at_least(severity: str, least: str) -> bool:
    """A severity of a later release is never left out."""
    return _RANKS.get(severity, len(_RANKS)) >= _RANKS[least]
