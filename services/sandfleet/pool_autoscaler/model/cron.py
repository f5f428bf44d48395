"""When cron policies fire."""

import math
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from sandfleet.messages.labels import quoted
from sandfleet.pool_autoscaler.model.decision import Decision, Reason
from sandfleet.resources.schemas.autoscaler_models import CronPolicy

# How far back a policy that has never fired looks.
FIRST_FIRING_SECONDS = 60
# Longer than any change of the clocks.
LOOK_BACK_SECONDS = 3 * 3600


class Firing(NamedTuple):
    at: float
    policy: CronPolicy

    @property
    def decision(self) -> Decision:
        return Decision(self.policy.target_replicas, Reason.CRON, f"cron policy {self.policy.name} has fired")


class Timetable(NamedTuple):
    """An autoscaler's cron policies, from one firing until the next."""

    latest: list[Firing]
    """Of each policy, oldest first. Of two at one time, the one that is listed later is the newer."""
    next_at: float
    problems: list[str]

    @classmethod
    def of(cls, policies: Iterable[CronPolicy], default_zone: str, now: float) -> "Timetable":
        latest, next_at, problems = [], math.inf, []
        for policy in policies:
            name, zone_name = quoted(policy.name), policy.time_zone or default_zone
            try:
                before, after = _firings_around(policy.schedule, ZoneInfo(zone_name), now)
            except CronSimError as error:
                problems.append(f"cron policy {name} is skipped: {quoted(policy.schedule)}: {error}")
            except (KeyError, ValueError, OSError):
                problems.append(f"cron policy {name} is skipped: there is no time zone {quoted(zone_name)}")
            else:
                next_at = min(next_at, after)
                if before is not None:
                    latest.append(Firing(before, policy))
        return cls(sorted(latest, key=lambda firing: firing.at), next_at, problems)

    def due(self, applied: Mapping[str, float], now: float) -> list[Firing]:
        """Those that have not been dealt with. The last one wins."""
        first = now - FIRST_FIRING_SECONDS
        return [each for each in self.latest if each.at > applied.get(each.policy.name, first)]


def _firings_around(schedule: str, zone: ZoneInfo, now: float) -> tuple[float | None, float]:
    """Walks forward, because a start within an hour that is repeated would get the order wrong."""
    schedule, start = schedule.replace("?", "*"), datetime.fromtimestamp(now - LOOK_BACK_SECONDS, zone)
    firings = CronSim(schedule, start)
    before = next(CronSim(schedule, start.replace(microsecond=1), reverse=True), None)
    after = next(firings, None)
    while after and after.timestamp() <= now:
        before, after = after, next(firings, None)
    return before.timestamp() if before else None, after.timestamp() if after else math.inf
