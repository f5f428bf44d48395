"""Which sandboxes can pause when they are idle."""

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.kube import Json
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import Feature, PauseMode, State
from sandfleet.messages.requests import ClaimRequest


def check_idle_pause(request: ClaimRequest, pool_defaults: Json, features: tuple[str, ...]) -> None:
    """For a claim that is to pause when idle. Only the agent can tell that no command runs."""
    if Feature.AGENT not in features:
        problem = f"pool {request.pool} does not run the agent (spec.agent), which tells when it is idle"
    elif request.skip_init_runtime:
        problem = "skipInitRuntime rules it out, since the agent tells when a sandbox is idle"
    elif (request.pause_mode or pool_defaults.get("pauseMode")) == PauseMode.VOLUMES:
        problem = "it needs the pauseMode memory or files"
    else:
        return
    if "pause_when_idle_seconds" not in request.model_fields_set:
        problem += "; it comes from the pool's claimDefaults, and 0 turns it off"
    raise SandfleetError(Code.INVALID, f"pauseWhenIdleSeconds: {problem}")


def may_pause_when_idle(sandbox: CachedSandbox, now: float) -> bool:
    is_running = sandbox.state(now) is State.RUNNING and sandbox.pause is None
    return bool(sandbox.idle_seconds and sandbox.agent_plan) and is_running and sandbox.saves_on_pause
