"""The gateway's copy of the route table. It keeps serving what it has while NATS is away."""

from collections import OrderedDict
from collections.abc import Callable
from typing import NoReturn

import structlog
from pydantic import ValidationError

from sandfleet.bus import Bus, Delivery, StreamReader
from sandfleet.kube import HUB
from sandfleet.messages import subjects
from sandfleet.messages.internal import ROUTES_COMPLETE, Route
from sandfleet.messages.labels import Selector
from sandfleet.messages.replies import State
from sandfleet.resources.fleet.offloading import source_by_name
from sandfleet.resources.sharding.slices import Slice
from sandfleet.runtime.signals import KeyedEvents, Signal
from sandfleet.runtime.tasks import wait_for_event

ROUTE_WAIT_SECONDS = 2
REMEMBERED_ENDINGS = 10_000
REMEMBERED_CLAIMS = 10_000
COMPLETENESS_CHECK_SECONDS = 0.1

log = structlog.get_logger()


class Routes:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._live: dict[str, Route] = {}
        self._ended: OrderedDict[str, Route] = OrderedDict()
        self._deleted: set[str] = set()
        """Those of the ended that are known to be gone for good."""
        self._expecting_options: OrderedDict[str, None] = OrderedDict()
        self._changes: KeyedEvents[str] = KeyedEvents()
        self.revoked: Signal[[str]] = Signal()
        """With a sandbox whose tokens have been replaced."""
        self.state_changed: Signal[[Route]] = Signal()

    def __len__(self) -> int:
        return len(self._live)

    def get(self, sandbox: str) -> Route | None:
        return self._live.get(sandbox) or self._ended.get(sandbox)

    def token_generation(self, sandbox: str) -> str:
        route = self.get(sandbox)
        return (route.token_generation or "") if route else ""

    def with_agent(self) -> list[str]:
        """The latest to change comes first, as the likeliest to be in use."""
        return [route.id for route in reversed(self._live.values()) if route.agent]

    def end(self, sandbox: str) -> None:
        """On a claimer's word, which overtakes the route keeper's and any route on its way."""
        self._set(Route(id=sandbox, state=State.ENDED))
        self._deleted.add(sandbox)

    def expect_port_options(self, sandbox: str) -> None:
        """On a claimer's word, which comes before the claim's result."""
        self._expecting_options[sandbox] = None
        if len(self._expecting_options) > REMEMBERED_CLAIMS:
            self._expecting_options.popitem(last=False)

    def lacks_port_options(self, route: Route) -> bool:
        """Whether the route is still that of the warm sandbox, though its claim has set options."""
        return route.owner is None and route.id in self._expecting_options

    async def wait_for_change(self, sandbox: str, seconds: float) -> None:
        with self._changes.watching(sandbox) as changed:
            await wait_for_event(changed, seconds)

    async def follow(self, loaded: Callable[[], object]) -> NoReturn:
        """A route that the stream lacks is dropped only once its route keeper calls the stream complete."""
        unconfirmed, complete = set(self._live), list[Route]()

        def receive(delivery: Delivery) -> None:
            try:
                route = Route.model_validate_json(delivery.body)
            except ValidationError:
                log.warning("skipped an unreadable route", subject=delivery.subject)
                return
            if delivery.subject.startswith(ROUTES_COMPLETE):
                complete.append(route)
            else:
                unconfirmed.discard(route.id)
                self._set(route)

        async with StreamReader(self._bus, subjects.ROUTES_STREAM, f"{subjects.ROUTES}.>", receive) as feed:
            await feed.catch_up()
            loaded()
            while unconfirmed:
                while complete:
                    self._drop_in(complete.pop(), unconfirmed)
                await feed.follow_for(COMPLETENESS_CHECK_SECONDS)
            await feed.follow()

    def _drop_in(self, marker: Route, unconfirmed: set[str]) -> None:
        cluster, part = marker.cluster or HUB, Slice(Selector.parse(marker.complete_for or ""))
        for sandbox in list(unconfirmed):
            route = self._live.get(sandbox)
            if route is None or (route.cluster == cluster and part.holds(source_by_name(route.namespace))):
                unconfirmed.remove(sandbox)
                self._live.pop(sandbox, None)

    def _set(self, route: Route) -> None:
        if route.id in self._deleted:
            return
        before = self._live.pop(route.id, None) or self._ended.pop(route.id, None)
        if route.state == State.ENDED:
            route.previews = before.previews if before else None  # So that its viewers hear why.
            route.token_generation = before.token_generation if before else None
            self._ended[route.id] = route
            if len(self._ended) > REMEMBERED_ENDINGS:
                self._deleted.discard(self._ended.popitem(last=False)[0])
        elif route.name:
            self._live[route.id] = route
            if before and before.token_generation != route.token_generation:
                self.revoked.emit(route.id)
        if before and before.state != route.state:
            self.state_changed.emit(route)
        self._changes.notify(route.id)
