"""Why a Pod is not ready or has ended, from its status. Pure."""

from sandfleet.egress.pod import CONTAINER as FIREWALL
from sandfleet.kube import Json
from sandfleet.pod_keeper.firewall.refusals import failed_on_node
from sandfleet.resources import conditions
from sandfleet.resources.sandboxes.firewall import CANNOT_RUN, FIREWALL_UNAVAILABLE
from sandfleet.resources.sandboxes.sandbox import START_FAILED, UNSCHEDULABLE

# Every container passes through these, and writing them down would cost a write for each sandbox.
_ROUTINE_WAITS = ("ContainerCreating", "PodInitializing")
# A condition's message has room for this and for all that a Sandbox and its pool say before it.
MAX_OUTPUT_CHARS = 500
# A container that a change of image stops exits with one of these.
_ROUTINE_EXITS = (0, 137, 143)
FIREWALL_DOWN = "its firewall is restarting, and nothing leaves the sandbox until it is back"


def fault_of(status: Json, node: str | None = None) -> tuple[str, str]:
    """A reason and a message. Both are empty if all is routine."""
    # First, because the containers of an evicted Pod exit too.
    disruption = conditions.find(status, "DisruptionTarget")
    if disruption.get("status") == "True":
        return disruption.get("reason", "Disrupted"), status.get("message") or disruption.get("message", "")
    if status.get("reason"):
        return status["reason"], status.get("message") or status["reason"]
    scheduled = conditions.find(status, "PodScheduled")
    if scheduled.get("status") == "False":
        return UNSCHEDULABLE, scheduled.get("message") or scheduled.get("reason", "")
    containers = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    firewall = next((each for each in containers if each.get("name") == FIREWALL), None)
    if firewall and status.get("phase") == "Pending" and (fault := _firewall_fault(firewall, node)):
        return fault
    # Once the others have started, the end of the firewall is not theirs.
    is_down = firewall and status.get("phase") == "Running" and not firewall.get("started")
    restarted = FIREWALL_DOWN if is_down else ""
    for container in (each for each in containers if each is not firewall):
        name, state = container.get("name"), container.get("state", {})
        waiting, ended = state.get("waiting", {}), state.get("terminated", {})
        last = container.get("lastState", {}).get("terminated", {})
        if waiting.get("reason") == "CrashLoopBackOff" and last:
            return START_FAILED, f"container {name}: CrashLoopBackOff: it {_exit(last)}"
        if waiting.get("reason") and waiting["reason"] not in _ROUTINE_WAITS:
            detail = f"{waiting['reason']}: {waiting.get('message', '')}".removesuffix(": ")
            return START_FAILED, f"container {name}: {detail}"
        if ended.get("exitCode"):
            reason = "OOMKilled" if ended.get("reason") == "OOMKilled" else "Exited"
            return reason, f"container {name} {_exit(ended)}"
        if (
            "running" in state
            and not container.get("ready")
            and last.get("exitCode", 0) not in _ROUTINE_EXITS
        ):
            restarted = (
                restarted or f"container {name} is not ready, and was restarted after it {_exit(last)}"
            )
    return "", restarted


def _firewall_fault(container: Json, node: str | None) -> tuple[str, str] | None:
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated", {})
    # One that was killed, or runs again, may yet start.
    if ended.get("exitCode", 0) not in _ROUTINE_EXITS and "running" not in state:
        return FIREWALL_UNAVAILABLE, failed_on_node(node, _exit(ended))
    if waiting.get("reason") not in (None, "CrashLoopBackOff", *_ROUTINE_WAITS):
        detail = f"{waiting['reason']}: {waiting.get('message', '')}".removesuffix(": ")
        return FIREWALL_UNAVAILABLE, f"{CANNOT_RUN} on node {node}: {detail}"
    return None


def _exit(terminated: Json) -> str:
    how = f"exited with code {terminated.get('exitCode')} ({terminated.get('reason', 'Error')})"
    output = _last_output(terminated.get("message", ""))
    return f"{how}; its last output: {output}" if output else how


def _last_output(text: str) -> str:
    """On one line and without control characters, since a sandbox wrote it and terminals show it."""
    lines = ("".join(c if c.isprintable() else " " for c in line).strip() for line in text.splitlines())
    joined = " | ".join(filter(None, lines))
    return joined if len(joined) <= MAX_OUTPUT_CHARS else "..." + joined[3 - MAX_OUTPUT_CHARS :]
