"""The writes that take a sandbox and hand it out. Pure."""

import math

from sandfleet.claimer.agents.plan import AgentPlan
from sandfleet.claimer.records import Intent
from sandfleet.claimer.terms import Order, Terms
from sandfleet.kube import Json
from sandfleet.messages.base import format_precise_time, format_time
from sandfleet.messages.requests import MAX_LIFETIME_SECONDS
from sandfleet.resources import names
from sandfleet.resources.sandboxes.templates import images_of, with_image

# If its claim is never finished, a sandbox shuts itself down this long after the claim's deadline.
LINGER_SECONDS = 30


def lock_patch(order: Order, terms: Terms, intent: Intent, deadline: float, now: float) -> Json:
    """Losing its owner makes the pool refill, and puts the sandbox beyond any scale-down."""
    owner, request = order.owner, order.request
    ours = {names.CLAIMED_LABEL: "true", names.OWNER_LABEL: owner, names.CLAIM_LABEL: request.id}
    if request.batch:
        ours[names.BATCH_LABEL] = request.batch
    lock = {names.LOCK_ANNOTATION: intent.lock, names.OWNER_ANNOTATION: owner}
    if revocation := terms.policy.revocations.latest_in(request.namespace):
        lock[names.REVOCATION_ANNOTATION] = revocation
    if request.previews:
        lock[names.PREVIEWS_ANNOTATION] = request.previews
    if request.env_vars or request.dynamic_volumes_mount or request.skip_init_runtime:
        lock[names.AGENT_SETUP_ANNOTATION] = AgentPlan.of(request).annotation()
    if intent.ready_by is None:
        times, spec = _lifetime(terms, now)
    else:
        times = {
            names.CLAIMED_AT_ANNOTATION: format_time(now),
            names.READY_BY_ANNOTATION: format_time(math.ceil(intent.ready_by)),
        }
        spec = {"shutdownTime": lingering_until(deadline)}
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


def hand_over_patch(terms: Terms, now: float, *, failed: bool, runs_agent: bool = False) -> Json:
    """Ends the setup. The lifetime counts from here."""
    times, spec = _lifetime(terms, now)
    if runs_agent:  # The E2B API lists them in this order, and many start within a second.
        times[names.CLAIMED_AT_ANNOTATION] = format_precise_time(now)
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


def lingering_until(deadline: float) -> str:
    return format_time(math.ceil(deadline + LINGER_SECONDS))


def _lifetime(terms: Terms, now: float) -> tuple[Json, Json]:
    """Annotations and spec fields."""
    annotations = {names.CLAIMED_AT_ANNOTATION: format_time(now)}
    end, limit = (
        terms.shutdown_at or math.ceil(now + terms.lifetime_seconds),
        terms.policy.max_lifetime_seconds,
    )
    latest = math.floor(now) + limit if limit else max(end, math.floor(now) + MAX_LIFETIME_SECONDS)
    if not terms.pause_on_expiry:
        return annotations, {"shutdownTime": format_time(min(end, latest))}
    annotations[names.RUN_SECONDS_ANNOTATION] = str(math.ceil(terms.lifetime_seconds))
    return annotations, {"pauseTime": format_time(min(end, latest)), "shutdownTime": format_time(latest)}
