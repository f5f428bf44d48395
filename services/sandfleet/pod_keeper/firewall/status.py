"""A Sandbox's `status.firewall`, from which a claimer learns where to send its rules."""

from sandfleet.kube import Json
from sandfleet.kube.resource import FINAL_PHASES
from sandfleet.pod_keeper.firewall.boundary import Boundaries
from sandfleet.pod_keeper.pods import Pod
from sandfleet.pod_keeper.status import KeptSandbox, Observation


async def firewall_status(
    sandbox: KeptSandbox, seen: Observation, pod: Pod | None, boundaries: Boundaries
) -> Json | None:
    """It never names a Pod without the sidecar, where the user's code could take the rules and secrets."""
    is_let_go = seen.phase in FINAL_PHASES or (seen.phase == "Paused" and seen.pod is None)
    pod = seen.pod or pod
    if pod is None or is_let_go or pod.deleting or pod.sandbox_uid != sandbox.uid:
        return None
    if not (sandbox.firewall and pod.has_firewall and pod.ip):
        return None
    return {"boundary": await boundaries.of(sandbox.key.cluster), "podIP": pod.ip, "podUID": pod.uid}
