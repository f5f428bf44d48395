"""What one step of a rollout has decided."""

from dataclasses import dataclass, field
from typing import NamedTuple

from sandfleet.resources.sharding.ledger import Ledger
from sandfleet.sharder.snapshot import Pod, Wish


class Step(NamedTuple):
    """One thing done to a replica, which becomes an event."""

    type: str
    replica: str
    shard: str
    message: str


class Deletion(NamedTuple):
    """A pod to evict."""

    pod: Pod
    shard: str
    why: str


@dataclass
class Outcome:
    ledger: Ledger
    steps: list[Step] = field(default_factory=list)
    deletions: list[Deletion] = field(default_factory=list)
    blockers: dict[str, str] = field(default_factory=dict)
    """By entry or Pod UID: what it waits for, or why the others wait for it."""
    wishes: dict[str, Wish] = field(default_factory=dict)
