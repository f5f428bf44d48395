"""The claimer's declaration: its caches, and its rights in Kubernetes and NATS."""

from sandfleet.bus.permissions import owning, reading
from sandfleet.claimer.audit import wiring as audit_wiring
from sandfleet.claimer.network.policies import wiring as policies_wiring
from sandfleet.claimer.operations.history import HISTORY_PUBLISHES
from sandfleet.claimer.reports import wiring as reports_wiring
from sandfleet.claimer.secrets import wiring as secrets_wiring
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.sharding import wiring as sharding_wiring
from sandfleet.claimer.state.unstored import RELEASES_CONFIG_MAP
from sandfleet.claimer.wiring import run
from sandfleet.kube.resource import CONFIG_MAPS, EVENTS, NODES, PODS, SECRETS, VOLUMES
from sandfleet.messages import subjects
from sandfleet.messages.activity import ACTIVITY_SUBJECT, WAITING_SUBJECT
from sandfleet.messages.demand import SUBJECT as DEMAND_SUBJECT
from sandfleet.resources.keys.agent_keys import SECRET_NAME
from sandfleet.resources.keys.secret_access import VOLUME_SECRETS_ROLE
from sandfleet.resources.names import (
    ANNOUNCEMENTS,
    CHECKPOINTS,
    SANDBOX_CLAIMS,
    SANDBOX_OWNERS,
    SANDBOX_SETS,
    SANDBOX_TEMPLATES,
    SANDBOXES,
    SECRET_SETS,
    TEMPLATE_BUILDS,
)
from sandfleet.runtime.rbac import Rule, keeping_role
from sandfleet.runtime.sandboxes import availability, build_news, endings
from sandfleet.runtime.sandboxes.snapshots import PUBLISHES as SNAPSHOT_PUBLISHES
from sandfleet.runtime.service import Service

SERVICE = Service(
    name="claimer",
    summary="Hands out sandboxes, also for SandboxClaims, and answers every later request about them.",
    settings=ClaimerSettings,
    run=run,
    sharded_by="namespace",
    serves_hosts=True,
    host_probe_seconds=1,
    event_source="claimer",
    reconciles=True,
    caches=(
        *(SANDBOXES, SANDBOX_SETS, SANDBOX_CLAIMS, SANDBOX_OWNERS, NODES),
        *(CHECKPOINTS, ANNOUNCEMENTS, TEMPLATE_BUILDS, SECRET_SETS, *policies_wiring.CACHES),
    ),
    rules=(
        Rule(SANDBOXES, ("get", "list", "create", "patch", "delete")),
        Rule(SANDBOX_SETS, ("get",)),
        Rule(SANDBOX_TEMPLATES, ("get",)),
        Rule(SANDBOX_CLAIMS, ("get", "delete")),
        Rule(SANDBOX_CLAIMS, ("patch",), "status"),
        Rule(EVENTS, ("create", "patch")),
        Rule(VOLUMES, ("get",)),
        Rule(SANDBOX_OWNERS, ("get",)),
        Rule(CHECKPOINTS, ("get", "list", "create", "patch", "delete")),
        Rule(ANNOUNCEMENTS, ("get", "create", "patch", "delete")),
        secrets_wiring.RULE,
        reports_wiring.RULE,
        *policies_wiring.RULES,
        Rule(TEMPLATE_BUILDS, ("get", "list")),
        Rule(PODS, ("get",)),  # For the digest of the image onto which a snapshot is to be restored.
    ),
    system_rights=(
        Rule(SECRETS, ("get",), names=(SECRET_NAME,)),
        secrets_wiring.SYSTEM_RULE,
        audit_wiring.SYSTEM_RULE,
        reports_wiring.SYSTEM_RULE,
        Rule(SECRETS, ("create",)),
        Rule(CONFIG_MAPS, ("get", "patch"), names=(RELEASES_CONFIG_MAP,)),
        Rule(CONFIG_MAPS, ("create",)),
        keeping_role(VOLUME_SECRETS_ROLE),
    ),
    secret_verbs=("get", "create"),  # Claims' envVars.
    secret_roles=(VOLUME_SECRETS_ROLE,),
    publishes=(
        "_R_.>",  # replies into another account
        *(
            f"{prefix}.>"
            for prefix in (subjects.RESULT, subjects.FORWARDED_CLAIMS, subjects.RECORDS, subjects.PEERS)
        ),
        subjects.ENDED,
        subjects.PORT_OPTIONS,
        subjects.GATEWAY_UPTIME,
        f"{subjects.E2B_REPLICAS}.*",
        availability.SUBJECT,
        DEMAND_SUBJECT,
        ACTIVITY_SUBJECT,
        WAITING_SUBJECT,
        *endings.PUBLISHES,
        *HISTORY_PUBLISHES,
        *audit_wiring.PUBLISHES,
        *SNAPSHOT_PUBLISHES,
        *sharding_wiring.PUBLISHES,
        *reports_wiring.PUBLISHES,
        # To count and trim the events of an owner that is over its share.
        *reading(subjects.EVENTS_STREAM, f"{subjects.EVENTS}.>"),
        f"$JS.API.STREAM.PURGE.{subjects.EVENTS_STREAM}",
        *owning(subjects.CLAIMS_STREAM),
        *owning(subjects.RESULTS_STREAM),
        *owning(subjects.RECORDS_STREAM),
        *owning(subjects.ENDINGS_STREAM),
    ),
    subscribes=(
        f"{subjects.API}.>",
        f"{subjects.ADMIN}.*",
        f"{subjects.PEERS}.>",
        *sharding_wiring.SUBSCRIBES,
        subjects.INIT,
        subjects.WAKE,
        WAITING_SUBJECT,
        build_news.SUBJECT,
        subjects.LINKS,
        *reports_wiring.SUBSCRIBES,
    ),
)
