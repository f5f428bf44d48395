"""What a claim asks of its sandbox's agent."""

from typing import Self

from pydantic import Field, ValidationError

from sandfleet.messages.base import Model
from sandfleet.messages.replies import Feature
from sandfleet.messages.requests import ClaimRequest, VolumeMount


class SetupProblem(Exception):
    """Trying again on this sandbox cannot help."""


class AgentPlan(Model):
    """Kept on the Sandbox, so that any claimer can do it again. It holds no value of a variable."""

    skip: bool = False
    has_variables: bool = False
    mounts: list[VolumeMount] = Field(default_factory=list)

    @classmethod
    def of(cls, request: ClaimRequest) -> Self:
        return cls(
            skip=request.skip_init_runtime,
            has_variables=bool(request.env_vars),
            mounts=request.dynamic_volumes_mount,
        )

    @classmethod
    def read(cls, annotation: str | None) -> Self:
        try:
            return cls.model_validate_json(annotation or "{}")
        except ValidationError:  # Somebody has edited it, and half a setup is worse than none.
            return cls(skip=True)

    def annotation(self) -> str:
        return self.model_dump_json(exclude_defaults=True)


def needs_only_init(request: ClaimRequest) -> bool:
    """Whether an agent that runs has nothing slow to do for the claim, and nothing else that may fail."""
    return not (request.skip_init_runtime or request.dynamic_volumes_mount or request.snapshot)


def needed_features(request: ClaimRequest) -> dict[str, str]:
    """Each with the field that needs it."""
    needed: dict[str, str] = {
        Feature.FIREWALL if name == Feature.FIREWALL.value else Feature.AGENT: "requiredFeatures"
        for name in request.required_features
    }
    if request.network and request.network.needs_firewall:
        needed[Feature.FIREWALL] = (
            "network (the claim's, or else its snapshot's)" if request.snapshot else "network"
        )
    if request.expose_localhost_ports:
        needed[Feature.AGENT] = "exposeLocalhostPorts"
    if request.dynamic_volumes_mount:
        needed[Feature.AGENT] = "dynamicVolumesMount"
    if request.env_vars:
        needed[Feature.AGENT] = "envVars"
    if request.snapshot:
        needed[Feature.AGENT] = "snapshot"
    return needed


def lacking(request: ClaimRequest, features: tuple[str, ...]) -> str | None:
    """What the claim needs and a pool with these features lacks, in words."""
    for feature, field in needed_features(request).items():
        if feature not in features:
            return f"{field}: pool {request.pool} does not run the {feature} (spec.{feature})"
    return None
