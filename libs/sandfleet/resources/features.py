"""What a template's `agent` field offers to a claim. Pure."""

from sandfleet.kube import Json
from sandfleet.messages.replies import Feature


def features_of(agent: Json | None) -> tuple[str, ...]:
    if agent is None:
        return ()
    return (Feature.AGENT, Feature.DISK_ONLY_PAUSE) if agent.get("diskOnlyPause") else (Feature.AGENT,)
