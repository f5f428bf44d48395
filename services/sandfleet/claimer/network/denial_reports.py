"""A firewall's denials as their owner reads them, and which of them become events. Pure."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from sandfleet.egress import wire
from sandfleet.egress.caller import printable
from sandfleet.messages.base import moment
from sandfleet.messages.network_verbs import DenialInfo, DenialsReply

WINDOW_SECONDS = 60
EVENTS_PER_WINDOW = 20
MAX_DENIALS = 512
MAX_TEXT_CHARS = 320
_TEXTS = ("protocol", "host", "address", "source")


class Report(NamedTuple):
    """The fields of an event."""

    message: str
    reason: str | None = None
    destination: str | None = None


def read_denials(answer: wire.Denials, now: float) -> DenialsReply:
    """The sandbox has chosen some of the text. What cannot be read counts as dropped."""
    denials = []
    for denial in answer["denials"][:MAX_DENIALS]:
        with suppress(ValueError, LookupError, TypeError, OverflowError, OSError):
            fields: dict[str, object] = {**denial}
            fields |= {name: printable(str(fields[name]), MAX_TEXT_CHARS) for name in fields.keys() & _TEXTS}
            denials.append(DenialInfo.model_validate(fields | {"lastAt": moment(now - denial["ageSeconds"])}))
    denials.sort(key=lambda denial: denial.last_at, reverse=True)
    return DenialsReply(denials=denials, dropped=answer["dropped"] + len(answer["denials"]) - len(denials))


@dataclass
class ReportLimit:
    """In each window, one event for each of the first destinations, and then one that says there are more."""

    _ends_at: float = 0
    _reported: set[tuple[str, str, str]] = field(default_factory=set)
    _is_closed: bool = False

    def admit(self, reply: DenialsReply, now: float) -> list[Report]:
        if now >= self._ends_at:
            self._ends_at, self._reported, self._is_closed = now + WINDOW_SECONDS, set(), False
        reports, left_out = [], reply.dropped
        for denial in reversed(reply.denials):
            if (key := (denial.protocol, denial.destination, denial.source)) in self._reported:
                continue
            if len(self._reported) < EVENTS_PER_WINDOW and not self._is_closed:
                self._reported.add(key)
                reports.append(_report(denial))
            else:
                left_out += denial.count
        if left_out and not self._is_closed:
            self._is_closed = True
            reports.append(Report(f"{left_out} more were denied, over the limit on these events"))
        return reports

    def closed_for(self, now: float) -> float:
        """The seconds until it admits an event again."""
        return max(self._ends_at - now, 0) if self._is_closed else 0


def _report(denial: DenialInfo) -> Report:
    what = "a lookup of" if denial.protocol == "dns" else f"{denial.protocol} to"
    times = f", {denial.count} times" if denial.count > 1 else ""
    return Report(
        f"{denial.source} denied {what} {denial.destination}{times}", denial.source, denial.destination
    )
