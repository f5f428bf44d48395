"""Reports what the reflector did, as events on NATS. Refusals also become Kubernetes Events."""

from collections.abc import Hashable

from sandfleet.kube import HUB, Key
from sandfleet.reflector.model.kind_spec import FAILED
from sandfleet.resources.fleet.members import ROUTED_ANNOTATION
from sandfleet.resources.fleet.offloading import KIND, Offloading
from sandfleet.resources.names import OFFLOADINGS
from sandfleet.runtime.telemetry.event_stream import Events
from sandfleet.runtime.telemetry.kube_events import Recorder, Subject

DISABLED = "ReflectionDisabled"
NOT_ROUTED = "NotRouted"
WHY_NOT_ROUTED = f"the member has a connector, and its PediaCluster is not annotated {ROUTED_ANNOTATION}=true"


class Notices:
    def __init__(self, events: Events, recorder: Recorder) -> None:
        self._events = events
        self.recorder = recorder
        self._standing: dict[tuple[str, Key], Hashable] = {}

    def emit(self, type_: str, kind: str, key: Key, message: str, reason: str | None = None) -> None:
        """`key` has the member, and the object's namespace and name in the hub."""
        self._events.emit(
            type_,
            message,
            cluster=key.cluster,
            namespace=key.namespace or None,
            object=f"{kind}/{key.name}",
            reason=reason,
        )

    def is_new_problem(self, topic: str, key: Key, what: Hashable) -> bool:
        """Records a problem, and says whether it differs from the last, so that each is reported once."""
        was, self._standing[topic, key] = self._standing.get((topic, key)), what
        return was != what

    def withdraw(self, topic: str, key: Key) -> None:
        self._standing.pop((topic, key), None)

    def withdraw_all(self, topic: str, member: str, namespace: str) -> None:
        place = (topic, member, namespace)
        self._standing = {at: what for at, what in self._standing.items() if (at[0], *at[1][:2]) != place}

    def warn(self, subject: Subject, key: Key, message: str, reason: str = FAILED) -> None:
        self.emit("reflection_refused", subject.kind, key, message, reason)
        if subject.key.cluster == HUB and subject.key.namespace:
            self.recorder.record(subject, reason, f"{key.cluster}: {message}", warning=True)

    def warn_offloading(self, found: Offloading, member: str, message: str, reason: str = FAILED) -> None:
        subject = Subject(OFFLOADINGS, KIND, found.key, found.uid)
        self.warn(subject, found.key._replace(cluster=member), message, reason)

    def clear(self) -> None:
        self._standing.clear()
