"""Whether a Pod needs something that its copy in a member would lack. The scheduler cannot tell."""

from sandfleet.kube import Json, Kube
from sandfleet.kube.resource import VOLUME_CLAIMS
from sandfleet.messages.labels import is_subdomain
from sandfleet.resources.fleet.offloading import HUB_ONLY_FIELDS


async def needs_hub(spec: Json, namespace: str, hub: Kube, virtual_class: str) -> bool:
    if any(spec.get(field) for field in HUB_ONLY_FIELDS):
        return True
    for volume in spec.get("volumes") or ():
        if "hostPath" in volume:
            return True
        claim = volume.get("ephemeral", {}).get("volumeClaimTemplate")
        if name := volume.get("persistentVolumeClaim", {}).get("claimName"):
            # One that is still to come may be of either kind.
            claim = await hub.get(VOLUME_CLAIMS, namespace, name) if is_subdomain(name) else None
        if claim and claim["spec"].get("storageClassName") != virtual_class:
            return True
    return False
