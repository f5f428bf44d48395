"""Whether a template has the agent, and what it offers to a claim. Pure."""

from functools import cache

from sandfleet.kube import Json
from sandfleet.messages.replies import Feature
from sandfleet.resources.schemas.sandbox_models import AGENT_RUNTIME


def injects_agent(spec: Json) -> bool:
    return any(runtime.get("name") == AGENT_RUNTIME for runtime in spec.get("runtimes") or ())


def agent_of(spec: Json) -> Json | None:
    """Its `agent` field, which injection implies."""
    agent: Json | None = spec.get("agent")
    return {} if agent is None and injects_agent(spec) else agent


def features_of(spec: Json) -> tuple[str, ...]:
    return _features(agent_of(spec) is not None, spec.get("firewall") is not None)


@cache
def _features(has_agent: bool, has_firewall: bool) -> tuple[str, ...]:
    return (Feature.AGENT,) * has_agent + (Feature.FIREWALL,) * has_firewall
