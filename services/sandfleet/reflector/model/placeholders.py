"""The PersistentVolume that stands in the hub for a volume that lives in a member."""

from sandfleet.kube import Json
from sandfleet.kube.resource import VOLUMES
from sandfleet.reflector.fields import new_object
from sandfleet.resources.fleet import offloading
from sandfleet.resources.fleet.origin import Origin, marked

PROVISIONER = "liqo.io/storage"
# On a claim's copy: its placeholder's name and UID. A placeholder that has outlived its claim shows that the
# claim was deleted, since one that comes from a backup has another UID.
ANNOTATION = "sandfleet.io/placeholder"
PREFIX = "pvc-"


def name_for(claim: Json) -> str:
    """A restored claim may name the one that it had before."""
    return str(claim["spec"].get("volumeName") or PREFIX + claim["metadata"]["uid"])


def identity_of(placeholder: Json) -> str:
    return f"{placeholder['metadata']['name']}/{placeholder['metadata']['uid']}"


def recorded_on(copy: Json) -> str:
    return str(copy["metadata"].get("annotations", {}).get(ANNOTATION, ""))


def new_for(claim: Json, origin: Origin, hub_id: str) -> Json:
    """It lets the hub bind the claim, and holds the claim's pods to the member that has the data."""
    spec, meta = claim["spec"], claim["metadata"]
    in_member = {"key": offloading.CLUSTER_LABEL, "operator": "In", "values": [origin.member]}
    fields = marked(origin, hub_id, {}, {"pv.kubernetes.io/provisioned-by": PROVISIONER}, None) | {
        "spec": {
            "claimRef": {field: meta[field] for field in ("namespace", "name", "uid")},
            "capacity": {"storage": spec["resources"]["requests"]["storage"]},
            **{field: spec[field] for field in ("storageClassName", "accessModes", "volumeMode")},
            "persistentVolumeReclaimPolicy": "Delete",
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [in_member]}]}},
            # A volume needs a source, though no kubelet ever mounts this one.
            "hostPath": {"path": "/nonexistent/sandfleet", "type": "Directory"},
        }
    }
    return new_object(VOLUMES, "PersistentVolume", "", name_for(claim), fields)
