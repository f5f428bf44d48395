"""The writes that take a sandbox and hand it out."""

import math

from sandfleet.claimer.model.agent_plan import AgentPlan
from sandfleet.claimer.model.record import Intent
from sandfleet.claimer.model.request import ResolvedOptions, SubmittedClaim
from sandfleet.kube import Json
from sandfleet.messages.base import format_precise_time, format_time
from sandfleet.messages.requests import MAX_LIFETIME_SECONDS
from sandfleet.resources import names
from sandfleet.resources.sandboxes.pauses import DEFAULT_MODE
from sandfleet.resources.sandboxes.ports import port_annotations
from sandfleet.resources.sandboxes.preparation import PreparationOutcome
from sandfleet.resources.sandboxes.templates import images_of, with_image

# If its claim is never finished, a sandbox shuts itself down this long after the claim's deadline.
SAFETY_SHUTDOWN_SECONDS = 30


def lock_patch(
    claim: SubmittedClaim,
    options: ResolvedOptions,
    intent: Intent,
    deadline: float,
    now: float,
    stored_rules: str | None = None,
    *,
    agent_answers: bool = False,
) -> Json:
    """Losing its owner makes the pool refill, and puts the sandbox beyond any scale-down.

    With `agent_answers`, it hands the sandbox over although the intent allows for a setup.
    """
    owner, request = claim.owner, claim.request
    ours = {names.CLAIMED_LABEL: "true", names.OWNER_LABEL: owner, names.CLAIM_LABEL: request.id}
    if request.batch:
        ours[names.BATCH_LABEL] = request.batch
    lock = {names.LOCK_ANNOTATION: intent.lock, names.OWNER_ANNOTATION: owner}
    if revocation := options.policy.revocations.latest_in(request.namespace):
        lock[names.REVOCATION_ANNOTATION] = revocation
    if request.previews:
        lock[names.PREVIEWS_ANNOTATION] = request.previews
    if request.snapshot:
        lock[names.SNAPSHOT_ANNOTATION] = request.snapshot
    if claim.built_from:
        lock[names.BUILT_FROM_ANNOTATION] = claim.built_from
    if claim.forked_from:
        lock[names.FORKED_FROM_ANNOTATION] = claim.forked_from
    if options.auto_resume:
        lock[names.AUTO_RESUME_ANNOTATION] = "true"
    if options.idle_seconds:
        lock[names.IDLE_SECONDS_ANNOTATION] = str(options.idle_seconds)
    if options.retention_seconds:
        lock[names.RETENTION_ANNOTATION] = str(options.retention_seconds)
    if options.pause_mode or options.needs_volumes:
        lock[names.PAUSE_MODE_ANNOTATION] = options.pause_mode or DEFAULT_MODE
    if stored_rules:
        lock[names.NETWORK_ANNOTATION] = stored_rules
    lock |= port_annotations(request)
    if request.env_vars or request.dynamic_volumes_mount or request.skip_init_runtime:
        lock[names.AGENT_SETUP_ANNOTATION] = AgentPlan.of(request).annotation()
    if intent.ready_by is None or agent_answers:
        times, spec = _lifetime(options, now, runs_agent=agent_answers)
    else:
        times = {
            names.CLAIMED_AT_ANNOTATION: format_time(now),
            names.READY_BY_ANNOTATION: format_time(math.ceil(intent.ready_by)),
        }
        spec = {"shutdownTime": safety_shutdown_time(deadline)}
    return {
        "metadata": {
            "ownerReferences": None,
            # Ends the tracking of field managers, which is much of what a write costs the API server.
            "managedFields": [{}],
            "labels": request.labels | ours,
            "annotations": request.annotations | lock | times,
        },
        "spec": spec,
    }


def hand_over_patch(
    options: ResolvedOptions,
    now: float,
    *,
    failed: bool,
    runs_agent: bool = False,
    prepared: PreparationOutcome | None = None,
) -> Json:
    """Ends the setup. The lifetime counts from here."""
    times, spec = _lifetime(options, now, runs_agent=runs_agent)
    if prepared:
        times |= prepared.annotation()
    labels = {names.RESERVED_LABEL: "true"} if failed else {}
    return {
        "metadata": {"labels": labels, "annotations": times | {names.READY_BY_ANNOTATION: None}},
        "spec": spec,
    }


def add_image(patch: Json, whole: Json, image: str) -> Json:
    """A merge patch replaces a list, so this needs the Sandbox as the API server has it."""
    template, meta = whole["spec"].get("template"), patch.get("metadata", {})
    if not (images := images_of(template)) or images[0] == image:
        return patch
    first = whole["metadata"].get("annotations", {}).get(names.FIRST_IMAGE_ANNOTATION, images[0])
    containers = with_image(template, image)["spec"]["containers"]
    return {
        "metadata": meta
        | {"annotations": meta.get("annotations", {}) | {names.FIRST_IMAGE_ANNOTATION: first}},
        "spec": patch.get("spec", {}) | {"template": {"spec": {"containers": containers}}},
    }


def safety_shutdown_time(deadline: float) -> str:
    return format_time(math.ceil(deadline + SAFETY_SHUTDOWN_SECONDS))


def _lifetime(options: ResolvedOptions, now: float, *, runs_agent: bool) -> tuple[Json, Json]:
    """Annotations and spec fields."""
    # The E2B API lists them in this order, and many start within a second.
    annotations = {names.CLAIMED_AT_ANNOTATION: (format_precise_time if runs_agent else format_time)(now)}
    end = options.shutdown_at or math.ceil(now + options.lifetime_seconds)
    limit = options.policy.max_lifetime_seconds
    latest: float = math.floor(now) + limit if limit else max(end, math.floor(now) + MAX_LIFETIME_SECONDS)
    if not options.pause_on_expiry:
        return annotations, {"shutdownTime": format_time(min(end, latest))}
    annotations[names.RUN_SECONDS_ANNOTATION] = str(math.ceil(options.lifetime_seconds))
    if options.retention_seconds:
        latest = min(latest if limit else math.inf, end + options.retention_seconds)
    return annotations, {"pauseTime": format_time(min(end, latest)), "shutdownTime": format_time(latest)}
