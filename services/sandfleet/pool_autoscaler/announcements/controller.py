"""Reconciles the announcements of one pool: its floors first, and then their statuses."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from sandfleet.kube import HUB, Key
from sandfleet.messages.announcements import ENDED_STATES
from sandfleet.messages.announcements import AnnouncementState as State
from sandfleet.messages.base import moment
from sandfleet.messages.demand import DemandReport
from sandfleet.pool_autoscaler.announcements import progress
from sandfleet.pool_autoscaler.announcements.limits import Grant, Limits
from sandfleet.pool_autoscaler.announcements.places import Places
from sandfleet.pool_autoscaler.announcements.warming import Warming
from sandfleet.pool_autoscaler.sizes import SizedPool
from sandfleet.resources.names import ANNOUNCEMENTS
from sandfleet.resources.sandboxes.announcement import KEPT_SECONDS, Announcement
from sandfleet.resources.sandboxes.floors import FLOORS_ANNOTATION, Floors
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.resources.schemas.announcement_models import AnnouncementStatus
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.controller.reconciler import earliest
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.telemetry.event_stream import Events
from sandfleet.runtime.telemetry.kube_events import Recorder, Subject

# How often a pool is looked at while it is warmed or held.
TICK_SECONDS = 0.5
HUB_ONLY = " (the pool is in no member)"

_Statuses = list[tuple[Announcement, AnnouncementStatus]]


@dataclass(eq=False)
class Announcements:
    """Its keys are those of pools in the hub."""

    cache: Cache[Announcement]
    pools: Cache[SizedPool]
    places: Places
    limits: Limits
    events: Events
    recorder: Recorder
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self.due: Signal[[Key]] = Signal()
        self._by_pool = self.cache.index(lambda each: each.pool_key)
        self._by_ended = self.cache.index(lambda each: each.state in ENDED_STATES)
        self._warming: dict[Key, Warming] = {}
        self._used: dict[str, int] = {}
        """By UID. It is ahead of the status by a tick at most."""

    def keys(self) -> set[Key]:
        floored = {pool.key for pool in self.pools.values() if pool.floors and pool.key.cluster == HUB}
        return floored | {each.pool_key for each in self.cache.values()}

    def end_term(self) -> None:
        self._warming.clear()
        self._used.clear()

    def on_change(self, old: Announcement | None, new: Announcement | None) -> None:
        if old and not (new and new.uid == old.uid and new.state not in ENDED_STATES):
            self._used.pop(old.uid, None)
        if not (old and new and (old.uid, old.spec) == (new.uid, new.spec)):
            for each in filter(None, (old, new)):
                self.due.emit(each.pool_key)

    def use_up(self, report: DemandReport) -> Counter[Key]:
        """Claims use an announcement up once it has been ready or is due, the earliest first.

        Returns how many did, by the report's cluster, namespace and pool.
        """
        now, announced = self.now(), Counter[Key]()
        for demand in report.pools:
            key = Key(HUB, demand.namespace, demand.pool)
            if (warming := self._warming.get(key)) is None:
                continue
            for owner, count in demand.served.items():
                for each in self._of_pool(key):
                    is_open = (each.status.ready_at or now >= each.due_at) and not each.ending(now)
                    if is_open and (each.spec.any_owner or each.spec.owner in (None, owner)):
                        taken = min(count, max(each.spec.count - self._used_of(each), 0))
                        self._used[each.uid], count = self._used_of(each) + taken, count - taken
                        if taken:
                            warming.note_claims(taken, now)
                            announced[key._replace(cluster=demand.cluster)] += taken
        return announced

    async def reconcile(self, key: Key) -> float | None:
        now, pool = self.now(), self.pools.get(key)
        pool = None if pool and pool.deleting else pool
        statuses: _Statuses = []
        active: list[tuple[Announcement, Grant]] = []
        live = [each for each in self._by_ended[False] if not each.ending(now)]
        for each in self._to_judge(key):
            judged = self._judge(each, pool, live, now)
            if isinstance(judged, Grant):
                active.append((each, judged))
            else:
                statuses.append((each, judged))
        floors = None
        if pool and active:
            floors = self._warm(pool, active, statuses, now)
        else:
            self._warming.pop(key, None)
        if pool and floors != pool.floors:
            text = floors.encode().decode() if floors else None
            if not await self.pools.write(pool, {"metadata": {"annotations": {FLOORS_ANNOTATION: text}}}):
                return now
        for each, status in statuses:
            if status != each.status and not await self._report(each, status):
                return now
        for each in self._of_pool(key):
            if (forget_at := _forget_at(each)) and now >= forget_at:
                await self.cache.remove(each)
        return earliest(*self._next_looks(key, now))

    def _to_judge(self, key: Key) -> list[Announcement]:
        """Only one new one at a time, since the limits count it only once its acceptance is stored."""
        unended = [each for each in self._of_pool(key) if each.state not in ENDED_STATES]
        new = (each for each in unended if not each.status.accepted_at)
        oldest = min(new, key=lambda each: each.created_at, default=None)
        return [each for each in unended if each.status.accepted_at or each is oldest]

    def _judge(
        self, each: Announcement, pool: Pool | None, live: list[Announcement], now: float
    ) -> AnnouncementStatus | Grant:
        """How many to warm for it, or its status if it has none warmed now."""
        used = self._used_of(each)
        if ending := State.USED if used >= each.spec.count else each.ending(now):
            return progress.ended(each, used, ending, now)
        grant = self.limits.grant(each, each.spec.count - used, live)
        if grant.limit and not each.status.accepted_at:
            return progress.ended(each, used, State.REFUSED, now, grant.limit)
        if now < (begins_at := self.limits.begins_at(each)):
            return progress.scheduled(each, used, begins_at, now)
        # The pool may have become another owner's since the announcement was made.
        if not pool or (each.spec.owner and not pool.is_open_to(each.spec.owner)):
            return progress.without_pool(each, used, now)
        return grant

    def _warm(
        self, pool: Pool, active: list[tuple[Announcement, Grant]], statuses: _Statuses, now: float
    ) -> Floors:
        """Adds the statuses of the active ones."""
        need, places = sum(grant.count for _, grant in active), self.places.of(pool)
        decision = self._warming.setdefault(pool.key, Warming()).decide(need, places, pool.floors, now)
        note = HUB_ONLY if len(places) == 1 and self.places.has_members() else ""
        for each, grant in active:
            statuses.append((each, progress.warming(each, self._used_of(each), grant, decision, note, now)))
            decision = decision._replace(available=max(decision.available - grant.count, 0))
        until = moment(max(each.ends_at for each, _ in active))
        assert until
        return Floors(keep=decision.keep, fill=decision.fill, until=until)

    async def _report(self, each: Announcement, status: AnnouncementStatus) -> bool:
        if not await self.cache.write_status(each, status.plain()):
            return False
        if status.phase != each.status.phase:
            spec, subject = each.spec, Subject(ANNOUNCEMENTS, "Announcement", each.key, each.uid)
            self.recorder.record(
                subject, status.phase, status.message, warning=status.phase in ("Blocked", "Refused")
            )
            self.events.emit(
                f"announcement_{status.phase.lower()}",
                f"{spec.count} of {spec.template or spec.pool}: {status.message}",
                namespace=each.key.namespace,
                pool=spec.pool,
                owner=spec.owner,
                object=f"Announcement/{spec.id or each.key.name}",
            )
        return True

    def _next_looks(self, key: Key, now: float) -> Iterator[float | None]:
        for each in self._by_pool[key]:
            if each.state in ENDED_STATES:
                yield _forget_at(each)
            elif not each.status.accepted_at:
                yield now
            else:
                yield max(self.limits.begins_at(each), now + TICK_SECONDS)

    def _of_pool(self, key: Key) -> list[Announcement]:
        return sorted(self._by_pool[key], key=lambda each: (each.due_at, each.key))

    def _used_of(self, each: Announcement) -> int:
        return self._used.get(each.uid, each.status.used)


def _forget_at(each: Announcement) -> float | None:
    """None for one that kubectl has made: whatever applied it would make it again."""
    return each.status.ended_at.timestamp() + KEPT_SECONDS if each.spec.id and each.status.ended_at else None
