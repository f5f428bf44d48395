"""Records every pool's history, autoscaled or not, and answers claimers' questions about it."""

import asyncio
import heapq
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime

from nats.aio.msg import Msg
from pydantic import ValidationError

from sandfleet.bus import Bus
from sandfleet.kube import HUB, Key, clock
from sandfleet.messages import demand
from sandfleet.messages.activity import (
    ACTIVITY_SUBJECT,
    ActivityNeed,
    AutoscalerInfo,
    PoolActivity,
    PoolActivityReply,
    Resize,
)
from sandfleet.messages.verbs import may_reply_to
from sandfleet.pool_autoscaler.autoscalers import Autoscalers
from sandfleet.pool_autoscaler.model.decision import Decision
from sandfleet.pool_autoscaler.model.history import History
from sandfleet.pool_autoscaler.sizes import SizedPool
from sandfleet.pool_autoscaler.status import Verdicts
from sandfleet.resources import conditions
from sandfleet.runtime.caching.cache import Cache

POOLS_PER_PAGE = 50
RESIZES_KEPT = 20
MAX_MESSAGE_CHARS = 500
SWEEP_SECONDS = 300


class Activity:
    """A standby records too, so that it has the history when it takes over."""

    def __init__(self, bus: Bus, pools: Cache[SizedPool], autoscalers: Autoscalers) -> None:
        self._bus = bus
        self._pools = pools
        self._autoscalers = autoscalers
        self._copies = pools.index(lambda pool: pool.home)
        self._histories: dict[Key, History] = {}
        self._resizes: dict[Key, deque[Resize]] = {}

    def on_pool_change(self, old: SizedPool | None, new: SizedPool | None) -> None:
        if old and new and old.home != new.home:
            self.on_pool_change(old, None)
            old = None
        if (pool := new or old) is None or pool.home is None:
            return
        available, desired = (after - before for before, after in zip(_stock(old), _stock(new), strict=True))
        if pool.home not in self._histories:
            self._histories[pool.home] = History(clock.now(), available=available, desired=desired)
        elif available or desired:
            self._histories[pool.home].add_stock(clock.now(), available=available, desired=desired)
        if old and old.home and not self._copies.count(old.home):
            self._histories.pop(old.home, None)
            self._resizes.pop(old.home, None)

    def on_resized(self, pool: Key, before: int, after: int, decision: Decision) -> None:
        at, message = datetime.fromtimestamp(clock.now(), UTC), decision.why[:MAX_MESSAGE_CHARS]
        resize = Resize(at=at, before=before, after=after, reason=decision.reason, message=message)
        self._resizes.setdefault(pool, deque(maxlen=RESIZES_KEPT)).appendleft(resize)

    async def record(self, ready: Callable[[], object]) -> None:
        async def receive(message: Msg) -> None:
            try:
                report = demand.DemandReport.model_validate_json(message.data)
            except ValidationError:
                return
            for each in report.pools:
                if history := self._histories.get(Key(HUB, each.namespace, each.pool)):
                    who, cold = (report.claimer, each.cluster), each.claims - each.warm
                    history.add_claims(clock.now(), who, warm=each.warm, cold=cold, waiting=each.waiting)

        async with self._bus.subscription(demand.SUBJECT, receive):
            ready()
            while True:
                await asyncio.sleep(SWEEP_SECONDS)
                for history in self._histories.values():
                    history.forget_old(clock.now())

    async def serve(self, ready: Callable[[], object]) -> None:
        async def answer(message: Msg) -> None:
            try:
                need = ActivityNeed.model_validate_json(message.data)
            except ValidationError:
                return
            if message.reply and may_reply_to(message.reply):
                await self._bus.publish_best_effort(message.reply, self._page(need).encode())

        async with self._bus.subscription(ACTIVITY_SUBJECT, answer):
            ready()
            await asyncio.Future()

    def _page(self, need: ActivityNeed) -> PoolActivityReply:
        request, now = need.request, clock.now()

        def is_wanted(key: Key) -> bool:
            if request.namespace not in (None, key.namespace) or request.pool not in (None, key.name):
                return False
            pool = self._pools.get(key)
            if not pool or (need.owner is not None and not pool.is_open_to(need.owner)):
                return False
            is_left_out = pool.is_built and not request.pool
            return not (is_left_out and self._histories[key].is_idle(now - request.since_seconds))

        later = (key for key in self._histories if is_wanted(key) and _token(key) > request.page_token)
        page = heapq.nsmallest(POOLS_PER_PAGE, later, key=_token)
        pools = [
            PoolActivity(
                namespace=key.namespace,
                name=key.name,
                history=self._histories[key].view(now, request.since_seconds),
                autoscaler=self._describe_autoscaler(key),
            )
            for key in page
        ]
        token = _token(page[-1]) if len(page) == POOLS_PER_PAGE else None
        return PoolActivityReply(pools=pools, next_page_token=token)

    def _describe_autoscaler(self, pool: Key) -> AutoscalerInfo | None:
        if not (found := self._autoscalers.of(pool)):
            return None
        spec, status = found[0].spec, found[0].status
        policies = {
            "demand": spec.demand_policy,
            "capacity": spec.capacity_policy,
            "cron": spec.cron_policies,
        }
        verdicts = (conditions.find(status, type_) for type_ in Verdicts._fields)
        # The lower bound only keeps more stock than is needed.
        problems = (
            f"{each['reason']}: {each['message'][:MAX_MESSAGE_CHARS]}"
            for each in verdicts
            if each.get("message") and each["reason"] != "TooFewReplicas"
        )
        return AutoscalerInfo(
            name=found[0].key.name,
            min_replicas=spec.min_replicas,
            max_replicas=spec.max_replicas,
            policies=[name for name, policy in policies.items() if policy],
            problem=next(problems, None),
            ready_seconds=status.get("readySeconds"),
            resizes=list(self._resizes.get(pool, ())),
        )


def _stock(pool: SizedPool | None) -> tuple[int, int]:
    """How many are available, and how many should be."""
    if pool is None or pool.withdrawn:
        return 0, 0
    return pool.status.get("availableReplicas", 0), pool.replicas


def _token(key: Key) -> str:
    return f"{key.namespace}/{key.name}"
