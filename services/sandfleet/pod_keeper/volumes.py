"""A Sandbox's PersistentVolumeClaims. It owns them, so they outlive each Pod and go with it."""

from sandfleet.kube import Conflict, Json, Kube
from sandfleet.kube.resource import VOLUME_CLAIMS
from sandfleet.messages.labels import without_reserved
from sandfleet.pod_keeper.errors import Blocked, VolumeLost
from sandfleet.resources import names
from sandfleet.resources.sandboxes.sandbox import ON_RESUME, Sandbox, controlled_by, controller_uid
from sandfleet.resources.sandboxes.templates import Template


def claim_name(sandbox: Sandbox, volume: Json) -> str:
    return f"{volume['metadata']['name']}-{sandbox.key.name}"


def pod_volumes(sandbox: Sandbox, template: Template) -> list[Json]:
    """As in a StatefulSet, a claim template replaces the pod template's volume of the same name."""
    ours = {volume["metadata"]["name"]: claim_name(sandbox, volume) for volume in template.volumes}
    others = [
        volume for volume in template.pod["spec"].get("volumes") or () if str(volume.get("name")) not in ours
    ]
    return others + [
        {"name": name, "persistentVolumeClaim": {"claimName": pvc}} for name, pvc in ours.items()
    ]


async def ensure_claims(kube: Kube, sandbox: Sandbox, template: Template, *, may_create: bool) -> list[str]:
    """Returns the names of those that it had to create."""
    created = []
    for volume in template.volumes:
        name = claim_name(sandbox, volume)
        # Read first: a full storage quota refuses even the create of a name that exists.
        present = await kube.get(VOLUME_CLAIMS, sandbox.key.namespace, name)
        if not may_create and (present is None or "deletionTimestamp" in present["metadata"]):
            raise VolumeLost(
                f"its PersistentVolumeClaim {name} was deleted; to go on with an empty one, resume it with "
                "acceptDataLoss (--accept-data-loss, or the annotation "
                f"{names.ACCEPT_LOSS_ANNOTATION}={ON_RESUME})"
            )
        if present is None:
            try:
                await kube.create(VOLUME_CLAIMS, _claim_for(sandbox, volume), strict=True)
            except Conflict as error:
                raise Blocked("VolumeNameTaken", str(error)) from error
            created.append(name)
        elif controller_uid(present, "Sandbox") != sandbox.uid:
            raise Blocked(
                "VolumeNameTaken", f"a PersistentVolumeClaim {name} exists that is not this Sandbox's"
            )
        elif "deletionTimestamp" in present["metadata"]:
            raise Blocked("VolumeNameTaken", f"the PersistentVolumeClaim {name} is being deleted")
        elif present.get("status", {}).get("phase") == "Lost":
            raise VolumeLost(f"the PersistentVolume behind {name} is gone; restore it, or delete {name} too")
    return created


def _claim_for(sandbox: Sandbox, volume: Json) -> Json:
    meta = volume["metadata"]
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {
            "namespace": sandbox.key.namespace,
            "name": claim_name(sandbox, volume),
            "labels": without_reserved(meta.get("labels") or {}) | {names.SANDBOX_ID_LABEL: sandbox.id},
            "annotations": without_reserved(meta.get("annotations") or {}),
            "ownerReferences": controlled_by("Sandbox", sandbox.key.name, sandbox.uid),
        },
        "spec": {"accessModes": ["ReadWriteOnce"]} | volume["spec"],
    }
