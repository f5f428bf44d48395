"""When the claimers and e2b-api have served, and which runs their outages put in doubt. Pure."""

from pydantic import Field

from sandfleet.messages.base import Model, format_time

CLAIMER, E2B_API = "claimer", "e2b-api"
# The clients repeat a call for this long, so a shorter outage of the claimers or NATS fails none.
OUTAGE_SECONDS = 5
# No routine restart takes this long.
LONG_SECONDS = 60
# A harness whose call has failed releases its sandbox this soon after it can.
RELEASE_SECONDS = 15
MAX_OUTAGES = 32


class Outage(Model):
    service: str
    since: float
    until: float


class ServiceTimes(Model):
    """For one namespace. Nothing is noted while it has no sandbox of a batch."""

    served_at: dict[str, float] = Field(default_factory=dict)
    outages: list[Outage] = Field(default_factory=list)

    def note(self, now: float, *, has_e2b_api: bool) -> None:
        """A claimer serves now."""
        served = (CLAIMER, E2B_API) if has_e2b_api else (CLAIMER,)
        ended = [each for each in self._open(now) if each.service in served]
        self.outages = [*self.outages, *ended][-MAX_OUTAGES:]
        self.served_at |= dict.fromkeys(served, now)

    def doubt(
        self, claimed_at: float, now: float, *, is_e2b: bool, unheard_since: float | None = None
    ) -> str | None:
        """For a run that ends now. If it has expired, `unheard_since` is when its lifetime was last set."""
        for outage in *self.outages, *self._open(now):
            # What came before the claim may only be a time without batches. A claim's time is rounded down.
            seconds = outage.until - max(outage.since, claimed_at + 1)
            is_felt = seconds >= OUTAGE_SECONDS if outage.service == CLAIMER else is_e2b and seconds > 0
            is_first_check = outage.since <= claimed_at + 1 and seconds < OUTAGE_SECONDS
            # Its release may have failed too.
            is_left = unheard_since is not None and unheard_since < outage.until
            is_cause = seconds >= LONG_SECONDS or now - outage.until <= RELEASE_SECONDS or is_left
            if is_felt and is_cause and not is_first_check:
                return (
                    f"no {outage.service} could be reached for {seconds:.0f} s before "
                    f"{format_time(outage.until)}, so a call may have failed"
                )
        return None

    def _open(self, now: float) -> list[Outage]:
        """E2B's SDKs do not repeat a call, so one check that has missed e2b-api counts."""
        checked_at = self.served_at.get(CLAIMER, now)
        return [
            Outage(service=service, since=at, until=now)
            for service, at in self.served_at.items()
            if (now - at >= OUTAGE_SECONDS if service == CLAIMER else at < checked_at)
        ]
