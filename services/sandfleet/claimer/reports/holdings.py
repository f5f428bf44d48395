"""The sandboxes of a batch that exist now, also those that another shard caches."""

import asyncio
import contextlib
import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NoReturn

from nats.aio.msg import Msg

from sandfleet.bus import Bus, BusError
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.reports.facts import BatchKey, Sighting
from sandfleet.claimer.reports.scope import batch_of
from sandfleet.claimer.state.clusters import ClusterSelection
from sandfleet.claimer.state.presenter import SandboxPresenter
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.messages import subjects
from sandfleet.messages.base import Model
from sandfleet.runtime.tasks import for_each

SUBJECT = f"{subjects.INTERNAL}.holdings"
PAGE = 500
ANSWER_SECONDS = 2
# A shard that is away costs the whole wait for each of its namespaces.
ASKED_AT_ONCE = 64


class _Question(Model):
    owner: str
    batch: str
    namespace: str
    after: str = ""


class _Answer(Model):
    sandboxes: list[Sighting]
    unknown_clusters: list[str]


@dataclass
class Held:
    sandboxes: list[Sighting] = field(default_factory=list)
    unknown_clusters: set[str] = field(default_factory=set)
    """Those that may have more."""
    answered: set[str] = field(default_factory=set)
    """The namespaces for which another shard has spoken."""


@dataclass(frozen=True)
class Holdings:
    bus: Bus
    index: SandboxIndex
    presenter: SandboxPresenter
    clusters: ClusterSelection
    owns: Callable[[str], bool]
    has_caches: Callable[[], bool]

    async def of(self, batch: BatchKey, namespaces: Iterable[str]) -> Held:
        held = Held(unknown_clusters=set(self.clusters.unknown()))
        for count, sandbox in enumerate(self._cached(batch), 1):
            held.sandboxes.append(self._sight(sandbox))
            if count % PAGE == 0:
                await asyncio.sleep(0)

        async def ask(namespace: str) -> None:
            with contextlib.suppress(BusError):
                await self._ask(_Question(owner=batch.owner, batch=batch.name, namespace=namespace), held)
                held.answered.add(namespace)

        await for_each([each for each in namespaces if not self.owns(each)], ask, at_once=ASKED_AT_ONCE)
        return held

    def shows_all(self, held: Held, cluster: str, namespace: str) -> bool:
        """Whether a sandbox there that `held` lacks is gone."""
        is_heard = self.owns(namespace) or namespace in held.answered
        return is_heard and cluster not in held.unknown_clusters and not self.clusters.is_unreachable(cluster)

    async def serve(self) -> NoReturn:
        async def answer(message: Msg) -> None:
            asked = _Question.model_validate_json(message.data)
            if self.owns(asked.namespace) and self.has_caches():
                cached = self._cached(BatchKey(asked.owner, asked.batch))
                later = (
                    each
                    for each in cached
                    if each.home_namespace == asked.namespace and each.id > asked.after
                )
                page = heapq.nsmallest(PAGE, later, key=lambda sandbox: sandbox.id)
                found = _Answer(
                    sandboxes=list(map(self._sight, page)), unknown_clusters=self.clusters.unknown()
                )
                await self.bus.publish_best_effort(message.reply, found.encode())

        async with self.bus.subscription(SUBJECT, answer):
            while True:
                await asyncio.Future()

    async def _ask(self, question: _Question, held: Held) -> None:
        while True:
            body = await self.bus.request(SUBJECT, question.encode(), timeout=ANSWER_SECONDS)
            answer = _Answer.model_validate_json(body)
            held.sandboxes += answer.sandboxes
            held.unknown_clusters.update(answer.unknown_clusters)
            if len(answer.sandboxes) < PAGE:
                return
            question.after = answer.sandboxes[-1].sandbox

    def _cached(self, batch: BatchKey) -> list[CachedSandbox]:
        held = self.index.all_held(batch.owner)
        return [each for each in held if each.batch == batch.name and batch_of(each) and not each.deleting]

    def _sight(self, sandbox: CachedSandbox) -> Sighting:
        return Sighting.of(self.presenter.describe(sandbox, with_token=False))
