"""From the name of a PersistentVolume to what its driver needs to publish it."""

import base64

from sandfleet.claimer.model.agent_plan import SetupProblem
from sandfleet.claimer.model.policy import matches_any
from sandfleet.envd.messages import Mount
from sandfleet.kube import Forbidden, Json, Kube
from sandfleet.kube.resource import SECRETS, VOLUMES
from sandfleet.messages.requests import VolumeMount
from sandfleet.resources.keys.secret_access import VOLUME_SECRETS_ROLE, NamedSecrets
from sandfleet.resources.names import MOUNTABLE_IN_ANNOTATION


class VolumeClosed(SetupProblem):
    """A namespace can edit its own pools and Sandboxes, so only the volume's word keeps it out."""


async def mount_for(kube: Kube, system_namespace: str, wanted: VolumeMount, namespace: str) -> Mount:
    """`namespace` is the one that the claim names."""
    name = wanted.pv_name
    volume = await kube.get(VOLUMES, "", name)
    if volume is None:
        raise SetupProblem(f"there is no PersistentVolume {name}")
    patterns = volume["metadata"].get("annotations", {}).get(MOUNTABLE_IN_ANNOTATION, "").split(",")
    if not matches_any(namespace, map(str.strip, patterns)):
        raise VolumeClosed(
            f"PersistentVolume {name} does not list the namespace {namespace} in its annotation "
            f"{MOUNTABLE_IN_ANNOTATION}"
        )
    spec = volume["spec"]
    if not (csi := spec.get("csi")) or spec.get("volumeMode") == "Block":
        raise SetupProblem(f"PersistentVolume {name} is not a CSI file system")
    mode = spec["accessModes"][0]
    return Mount(
        driver=csi["driver"],
        volumeId=csi["volumeHandle"],
        path=wanted.mount_path,
        readOnly=wanted.read_only or csi.get("readOnly", False) or mode == "ReadOnlyMany",
        accessMode=mode,
        fsType=csi.get("fsType", ""),
        mountFlags=spec.get("mountOptions", []),
        volumeContext=csi.get("volumeAttributes", {}),
        secrets=await _publish_secret(kube, system_namespace, name, csi.get("nodePublishSecretRef")),
    )


async def _publish_secret(
    kube: Kube, system_namespace: str, volume: str, reference: Json | None
) -> dict[str, str]:
    """Its data goes into a sandbox, so an administrator must have put it where only they can."""
    if not reference:
        return {}
    about = f"the nodePublishSecretRef of PersistentVolume {volume}"
    if reference["namespace"] != system_namespace:
        raise SetupProblem(f"{about} must be in the namespace {system_namespace}")
    try:
        secret = await NamedSecrets(kube, VOLUME_SECRETS_ROLE, system_namespace).call(
            [reference["name"]], lambda: kube.get(SECRETS, system_namespace, reference["name"])
        )
    except Forbidden as error:
        raise SetupProblem(f"{about}: {error}") from error
    if secret is None:
        raise SetupProblem(f"{about}, {reference['name']}, does not exist")
    try:
        return {key: base64.b64decode(value).decode() for key, value in secret.get("data", {}).items()}
    except UnicodeError:
        raise SetupProblem(f"{about} holds a value that is not UTF-8, which CSI cannot carry") from None
