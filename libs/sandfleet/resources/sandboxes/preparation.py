"""What the services need to know of a Sandbox's preparation, and the annotation with its outcome. Pure."""

import sys
from typing import NamedTuple, Self

from sandfleet.envd.preparation import changes_files
from sandfleet.kube import Json
from sandfleet.resources import names
from sandfleet.resources.sandboxes.pauses import Note

# The Ready reasons while a Pod that is ready is not prepared yet, and if it cannot be.
PREPARING = "Preparing"
PREPARATION_FAILED = "PreparationFailed"


class PreparationPlan(NamedTuple):
    snapshot: str | None
    changes_files: bool
    """Any other snapshot must then be restored before the preparation, and so into a new Pod."""

    @classmethod
    def read(cls, spec: Json) -> Self | None:
        if (preparation := spec.get("preparation")) is None:
            return None
        snapshot = preparation.get("snapshot")
        return cls(snapshot and sys.intern(snapshot), changes_files(preparation))


def spoils_restores(spec: Json) -> bool:
    """Whether no snapshot can be restored into a warm sandbox of this spec."""
    return changes_files(spec.get("preparation") or {})


class PreparationOutcome(Note):
    """It holds for one start of the agent's container."""

    key = names.PREPARED_ANNOTATION

    pod_uid: str
    restarts: int = 0
    is_usable: bool = True
    problem: str | None = None
