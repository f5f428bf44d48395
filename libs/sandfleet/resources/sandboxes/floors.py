"""How many sandboxes a pool keeps warm in each cluster for announced demand, whatever its own size."""

from pydantic import AwareDatetime, NonNegativeInt, ValidationError

from sandfleet.kube import Json
from sandfleet.messages.base import Model

# On a pool, and so on its copies in members: its `Floors`, in JSON.
FLOORS_ANNOTATION = "sandfleet.io/announced"


class Floors(Model):
    keep: dict[str, NonNegativeInt]
    """By cluster. Up to this many are not deleted as surplus."""
    fill: list[str]
    """The clusters in which missing ones are also created. Elsewhere, a burst is not refilled."""
    until: AwareDatetime
    """So that they lapse even if nothing takes them away."""

    @classmethod
    def of(cls, annotations: Json) -> "Floors | None":
        if FLOORS_ANNOTATION not in annotations:
            return None
        try:
            return cls.model_validate_json(annotations[FLOORS_ANNOTATION])
        except ValidationError:
            return None
