"""Tells of a rollout on the event stream, and in Kubernetes Events on the ShardingConfigs."""

from collections.abc import Iterable

from prometheus_client import Counter

from sandfleet.kube import HUB, Json, Key
from sandfleet.resources import conditions
from sandfleet.resources.names import SHARDING_CONFIGS
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.telemetry.event_stream import Events
from sandfleet.runtime.telemetry.kube_events import Recorder, Subject
from sandfleet.sharder.configs import Config
from sandfleet.sharder.outcome import Step
from sandfleet.sharder.status import ROLLED_OUT

STEPS = Counter("sandfleet_sharder_steps", "Steps of rollouts, by the type of their event.", ["type"])

_REASONS = {"spec_dispatched": "DispatchProto", "spec_updated": "UpdateProto", "pod_deleted": "DeletePod"}


class RolloutEvents:
    def __init__(self, events: Events, recorder: Recorder, configs: Cache[Config]) -> None:
        self._events = events
        self._configs = configs
        self._recorder = recorder

    def done(self, namespace: str, steps: Iterable[Step]) -> None:
        for step in steps:
            STEPS.labels(step.type).inc()
            self._emit(step.type, namespace, f"Member/{step.replica}", step.message)
            self._record(namespace, step, "Successfully", step.message)

    def failed(self, namespace: str, steps: Iterable[Step], why: str) -> None:
        for step in steps:
            self._record(namespace, step, "FailedTo", why)

    def status_changed(self, config: Config, new: Json) -> None:
        if config.root_name:
            return  # Its root says the same.
        namespace, about, old = config.key.namespace, f"ShardingConfig/{config.name}", config.status
        for blocker in new.get("blockers", ()):
            if blocker not in old.get("blockers", ()):
                self._emit("rollout_blocked", namespace, about, blocker)
        was, ready = conditions.find(old, "Ready"), conditions.find(new, "Ready")
        if (old.get("observedGeneration"), was.get("reason")) == (config.generation, ready["reason"]):
            return
        if ready["reason"] == ROLLED_OUT:
            self._emit("rollout_done", namespace, about, ready["message"])
        elif not conditions.is_true(new, "Valid"):
            self._emit("config_refused", namespace, about, ready["message"], ready["reason"])
            self._recorder.record(_subject(config), ready["reason"], ready["message"], warning=True)

    def _record(self, namespace: str, step: Step, prefix: str, message: str) -> None:
        config = self._configs.get(Key(HUB, namespace, step.shard))
        if config and step.type in _REASONS:
            reason, is_warning = prefix + _REASONS[step.type], prefix == "FailedTo"
            self._recorder.record(_subject(config), reason, f"{step.replica}: {message}", warning=is_warning)

    def _emit(self, type_: str, namespace: str, about: str, message: str, reason: str | None = None) -> None:
        self._events.emit(type_, message, cluster=HUB, namespace=namespace, object=about, reason=reason)


def _subject(config: Config) -> Subject:
    return Subject(SHARDING_CONFIGS, "ShardingConfig", config.key, config.uid)
