from collections.abc import Hashable

from sandfleet.reflector.copying.pair import ObjectPair
from sandfleet.reflector.state.notices import DISABLED
from sandfleet.runtime.telemetry.kube_events import Subject


class Reporter:
    """Emits the events of one job, and puts its warnings on the source."""

    def __init__(self, pair: ObjectPair) -> None:
        self._pair = pair
        self._notices = pair.state.notices
        self.has_problem = False
        """If the job ends without a problem, the key's last notice is withdrawn."""

    def emit(self, type_: str, message: str, reason: str | None = None) -> None:
        self._notices.emit(type_, self._pair.kind.source_kind, self._pair.key, message, reason)

    def warn(self, message: str, reason: str | None = None) -> None:
        if (pair := self._pair).source:
            self._notices.warn(self._subject(), pair.key, message, reason or pair.kind.failure_reason)

    def warn_once(self, message: str, reason: str | None = None) -> None:
        if (source := self._pair.source) and self.is_new_problem((source.uid, message)):
            self.warn(message, reason)

    def excluded(self, why: str, *, had_copy: bool) -> None:
        pair = self._pair
        if had_copy and not pair.kind.flows_back:
            message = f"{pair.member}: it {why}, so its copy was deleted"
            self._notices.recorder.record(self._subject(), DISABLED, message)
        if self.is_new_problem((pair.source and pair.source.uid, why)):
            self.emit("reflection_skipped", f"is not reflected: it {why}", DISABLED)

    def is_new_problem(self, problem: Hashable) -> bool:
        """Records the key's problem, and says whether it differs from the last."""
        self.has_problem = True
        return self._notices.is_new_problem(self._pair.kind.name, self._pair.key, problem)

    def _subject(self) -> Subject:
        pair = self._pair
        uid = pair.source.uid if pair.source else ""
        return Subject(pair.sources.resource, pair.kind.source_kind, pair.source_key, uid)
