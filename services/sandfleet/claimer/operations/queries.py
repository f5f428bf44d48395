"""get, list, explain and pools, and the administrator's list."""

import heapq
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sandfleet.bus import Bus
from sandfleet.bus.streams import last_message
from sandfleet.claimer.model.explain import explain_record, explain_rejection
from sandfleet.claimer.model.policy import OwnerPolicy
from sandfleet.claimer.model.record import ClaimKey, Record
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.scheduling.stock import Stock
from sandfleet.claimer.state.owners import Owners
from sandfleet.claimer.state.pools import Pools
from sandfleet.claimer.state.presenter import SandboxPresenter
from sandfleet.claimer.state.sandbox_finder import SandboxFinder
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.kube import HUB, Key
from sandfleet.messages import subjects
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.labels import Selector
from sandfleet.messages.replies import ClaimResult, Explanation, GetReply, ListReply, PoolsReply, SandboxInfo
from sandfleet.messages.requests import (
    AdminGetRequest,
    AdminListRequest,
    ExplainRequest,
    GetRequest,
    ListRequest,
    PoolsRequest,
)
from sandfleet.resources.sandboxes.pool import Pool

# With the largest sandbox on top, a page still fits NATS's default limit of 1 MiB.
PAGE_BYTES = 512 << 10
POOLS_PER_PAGE = 500


@dataclass(frozen=True)
class Queries:
    """The verbs that change nothing."""

    index: SandboxIndex
    finder: SandboxFinder
    presenter: SandboxPresenter
    pools: Pools
    stocks: Mapping[str, Stock]
    owners: Owners
    bus: Bus

    async def get(self, owner: str, request: GetRequest) -> GetReply:
        if request.claim:
            record = await self._served_record(ClaimKey(owner, request.claim))
            return GetReply(sandbox=await self.presenter.describe_served(record))
        assert request.sandbox
        return await self._get_by_id(owner, request.sandbox)

    async def get_for_admin(self, _: str, request: AdminGetRequest) -> GetReply:
        return await self._get_by_id(None, request.sandbox)

    async def _get_by_id(self, owner: str | None, sandbox_id: str) -> GetReply:
        """None stands for an administrator, who gets no token."""
        found = await self.finder.find(owner, sandbox_id, also_unverified=owner is None)
        if found is None:
            raise self.finder.no_such_sandbox(owner, sandbox_id)
        if isinstance(found, SandboxInfo):
            return GetReply(sandbox=found)
        ended = await self.finder.ending(owner, found.id) if found.deleting else None
        return GetReply(sandbox=ended or self.presenter.describe(found, with_token=owner is not None))

    async def _served_record(self, key: ClaimKey) -> Record:
        record = (await self.finder.load_claim(key))[0].record
        if record and record.sandbox:
            return record
        if record and record.pending:
            raise SandfleetError(
                Code.WRONG_STATE, f"claim {key.id} is still waiting for a sandbox", retryable=True
            )
        if record and record.error:
            raise SandfleetError(Code.NOT_FOUND, f"claim {key.id} got no sandbox: {record.error.message}")
        raise SandfleetError(Code.NOT_FOUND, f"{key.owner} has no claim {key.id}")

    async def explain(self, owner: str, request: ExplainRequest) -> Explanation:
        key = ClaimKey(owner, request.claim)
        record = (await self.finder.load_claim(key))[0].record
        if record is None or record.digest is None:
            subject = f"{subjects.RESULT}.{owner}.{key.id}"
            if stored := await last_message(self.bus, subjects.RESULTS_STREAM, subject):
                return explain_rejection(key.id, ClaimResult.model_validate_json(stored.body))
            raise SandfleetError(Code.NOT_FOUND, f"{owner} has no claim {key.id} that a claimer has read")
        locked = self.index.cache.get(record.intent.key) if record.intent else None
        locked = locked if locked and record.intent and locked.locked_by(record.intent) else None
        pool = self.pools.visible(Key(HUB, record.namespace or "", record.pool or ""), owner)
        problem = self.pools.problem(pool.key) if pool else None
        explanation = explain_record(key.id, record, locked, problem)
        if record.sandbox:
            explanation.sandbox = await self.presenter.describe_served(record, with_token=False)
        elif locked:
            explanation.sandbox = self.presenter.describe(locked, with_token=False)
        return explanation

    async def list_sandboxes(self, owner: str, request: ListRequest) -> ListReply:
        return self._page(self.index.all_held(owner), request, with_token=True)

    async def list_for_admin(self, _: str, request: AdminListRequest) -> ListReply:
        """Also locks that no key of ours verifies, which their owners cannot see."""
        locked = (s for s in self.index.cache.values() if s.locked and request.owner in (None, s.owner))
        return self._page(locked, request, with_token=False)

    async def list_pools(self, owner: str, request: PoolsRequest) -> PoolsReply:
        """For the administrator, whose `owner` is `NOBODY`, every owner's."""
        pools, is_admin = self.pools, owner == subjects.NOBODY
        policy = OwnerPolicy() if is_admin else self.owners.policy(owner)
        if request.namespace:
            policy.check_namespace(owner, request.namespace)
        wanted = (p for p in pools.cache.values() if p.home and request.namespace in (None, p.home_namespace))
        later = (p for p in wanted if _position(p) > request.page_token and policy.allows(p.home_namespace))
        listed = (
            p
            for p in later
            if pools.is_listed(p, (is_admin and p.owner) or owner, self.stocks[p.key.cluster])
        )
        page = heapq.nsmallest(POOLS_PER_PAGE, listed, key=_position)
        next_page_token = _position(page[-1]) if len(page) == POOLS_PER_PAGE else None
        return PoolsReply(
            pools=[pools.describe(pool, self.stocks[pool.key.cluster]) for pool in page],
            next_page_token=next_page_token,
        )

    def _page(
        self, sandboxes: Iterable[CachedSandbox], request: ListRequest, *, with_token: bool
    ) -> ListReply:
        """In order of id, so that pages neither skip nor repeat while sandboxes come and go."""
        selector = Selector.parse(request.selector)
        if request.ids is not None:
            wanted = set(request.ids)
            sandboxes = (sandbox for sandbox in sandboxes if sandbox.id in wanted)
        later = (s for s in sandboxes if s.id > request.page_token and matches(s, selector, request.batch))
        found = heapq.nsmallest(request.limit + 1, later, key=lambda sandbox: sandbox.id)
        page, size = [], 0
        for sandbox in found[: request.limit]:
            page.append(self.presenter.describe(sandbox, with_token=with_token))
            size += len(page[-1].encode())
            if size > PAGE_BYTES:
                break
        return ListReply(sandboxes=page, next_page_token=page[-1].id if len(found) > len(page) else None)


def pool_position(cluster: str, namespace: str, name: str) -> str:
    """In the order of pages. It follows from what a reply shows, so that shards' pages can be merged."""
    return f"{cluster}/{namespace}/{name}"


def _position(pool: Pool) -> str:
    return pool_position(pool.key.cluster, pool.home_namespace, pool.key.name)


def matches(sandbox: CachedSandbox, selector: Selector, batch: str | None) -> bool:
    labels = sandbox.holder.labels if sandbox.holder else {}
    return not sandbox.deleting and batch in (None, sandbox.batch) and selector.matches(labels)
