"""Measures how long new sandboxes take to get ready."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from sandfleet.kube import Json, Key, clock
from sandfleet.messages.base import parse_time
from sandfleet.resources import conditions
from sandfleet.resources.names import POOL_LABEL
from sandfleet.resources.sandboxes.network_holds import NETWORK_HOLDS
from sandfleet.resources.sandboxes.sandbox import POD_CREATE_FAILED, UNSCHEDULABLE

# Kubernetes records whole seconds, so a start is timed from when it is seen. That must be this soon.
NEW_SECONDS = 3


@dataclass(slots=True)
class Start:
    """What this service keeps of a Sandbox."""

    key: Key
    uid: str
    version: int
    pool: str
    created_at: float
    is_ready: bool
    waits_for_capacity: bool

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta, ready = obj["metadata"], conditions.find(obj.get("status", {}), "Ready")
        return cls(
            key=Key.of(cluster, obj),
            uid=meta["uid"],
            version=int(meta["resourceVersion"]),
            pool=meta.get("labels", {}).get(POOL_LABEL, ""),
            created_at=parse_time(meta["creationTimestamp"]) or 0,
            is_ready=ready.get("status") == "True",
            waits_for_capacity=ready.get("reason") in (UNSCHEDULABLE, POD_CREATE_FAILED, *NETWORK_HOLDS),
        )


class ReadyTimes:
    """A wait for quota or a node is left out, since a larger pool would only lengthen it."""

    def __init__(self, measured: Callable[[Key, float], None]) -> None:
        """`measured` gets the key of the pool in the sandbox's cluster, and the seconds."""
        self._measured = measured
        self._began_at: dict[str, float] = {}

    def on_change(self, old: Start | None, new: Start | None) -> None:
        now = clock.now()
        if old and not (new and new.uid == old.uid):
            self._began_at.pop(old.uid, None)
        if not new:
            return
        if not old and new.pool and now < new.created_at + NEW_SECONDS:
            self._began_at[new.uid] = min(now, new.created_at + clock.PRECISION_SECONDS)
        if new.waits_for_capacity:
            self._began_at.pop(new.uid, None)
        elif new.is_ready and (began_at := self._began_at.pop(new.uid, None)):
            self._measured(new.key._replace(name=new.pool), max(now - began_at, 0))
