"""A pool's last good template. Its status keeps that, so it outlives any sandbox and any leader. Pure."""

from dataclasses import replace

import orjson

from sandfleet.kube import Json
from sandfleet.resources.sandboxes.templates import InvalidSpec, Template, template_of

MAX_BYTES = 256 << 10
# Reasons of a pool's Ready condition.
ROLLOUT_STUCK = "RolloutStuck"
INVALID_SPEC = "InvalidSpec"
TEMPLATE_NOT_FOUND = "TemplateNotFound"
INVALID_MEMBERS = "InvalidMembers"  # A stored name, in which members are warm sandboxes.


def last_good(status: Json) -> Template | None:
    try:
        kept = orjson.loads(status["currentTemplate"])
        template = replace(template_of(kept["spec"], None), reference=kept["reference"])
    except (KeyError, orjson.JSONDecodeError, InvalidSpec):
        return None
    return template if template.revision == status.get("currentRevision") else None


def keeping(status: Json, template: Template | None) -> Json:
    """The patch of `status` that makes this the last good template."""
    revision = template.revision if template else None
    if revision == status.get("currentRevision"):
        return {}
    # As text, because a merge patch would blend two templates and drop their nulls.
    text = orjson.dumps({"spec": template.fields, "reference": template.reference}) if template else b""
    return {
        "currentRevision": revision,
        "currentTemplate": text.decode() if 0 < len(text) <= MAX_BYTES else None,
    }
