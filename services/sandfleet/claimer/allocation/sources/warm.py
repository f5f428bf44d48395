"""The source that takes a sandbox from a pool's stock."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass

from sandfleet.claimer.allocation.claim_run import ClaimRun
from sandfleet.claimer.model.claim_state import Candidate, EmptyPool
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.model.state_machine import LAST_CHANCE_SECONDS
from sandfleet.claimer.scheduling.multi_cluster import MultiClusterTicket
from sandfleet.claimer.scheduling.stock import Stock, Ticket
from sandfleet.claimer.state.clusters import ClusterSelection
from sandfleet.claimer.state.demand import DemandMeter
from sandfleet.claimer.state.pools import Pools
from sandfleet.messages.replies import Step
from sandfleet.resources.sandboxes.pool import Pool


@dataclass(frozen=True)
class WarmSource:
    """Queues for a warm sandbox or, with `speculate`, for one that is still starting."""

    pools: Pools
    stocks: Mapping[str, Stock]
    clusters: ClusterSelection
    demand: DemandMeter

    async def acquire(self, run: ClaimRun) -> None:
        assert run.seen.pool
        pools, pool = self.pools, run.seen.pool
        claim, options, deadline = run.claim, run.options, run.record.deadline
        is_late = run.now() >= deadline
        # A claim that waits for its turn to create a sandbox takes any warm one that comes sooner.
        awaits_turn = run.create_grant is not None and not run.create_grant.granted
        waits = not is_late and (awaits_turn or (options.wait and not options.create_on_no_stock))
        wanted = Ticket(
            claim.owner, pool.id, claim.submitted_at, waits, run.wake.set, options.speculate and not is_late
        )
        clusters = self.clusters.asked_for(claim.request)
        usable = {} if options.needs_new_pod else self._up_to_spare(pools.usable(pool.key, clusters))
        if not usable:
            pools.check_confined(pool.key, clusters)
        ticket = MultiClusterTicket(
            [(self.stocks[each.key.cluster], id_) for id_, each in usable.items()], wanted
        )
        run.reservation.enter_context(ticket)
        place = pool.key._replace(cluster=next(iter(usable.values()), pool).key.cluster)
        run.is_cold |= options.needs_new_pod  # No stock would serve it, so it is no demand.
        if not ticket.is_covered and not run.is_cold:
            run.is_cold = True
            self.demand.count(place, warm=False)
        if ticket.is_covered and not ticket.woken:
            await run.wait_for_turn()
        if not ticket.woken:
            step = Step.WAITING_TO_CREATE if awaits_turn else Step.WAITING_FOR_STOCK
            until = deadline + (LAST_CHANCE_SECONDS if is_late else 0)
            with nullcontext() if ticket.is_covered or awaits_turn else self.demand.waiting(place):
                await run.wait_for_stock(step, until, announce=not ticket.has_stock)
        if sandbox := ticket.candidate:
            assert isinstance(sandbox, CachedSandbox)  # The stock is filled from the claimer's cache.
            there = usable[sandbox.warm_pool_id or ""]
            if pools.is_current(pool) and pools.is_current(there) and not pools.why_avoided(there):
                run.seen.candidate = Candidate(
                    sandbox, "update" if sandbox.available(run.now()) else "speculate"
                )
                return
        elif ticket.woken and ticket.is_in_every_queue and pools.is_current(pool):
            run.reservation.close()
            can_create = pools.first_writable(pool.key, clusters) is not None
            run.seen.empty_pool = EmptyPool(is_late, can_create, pools.problem(pool.key, clusters))
            return
        run.read_again()

    def _up_to_spare(self, pools: Iterable[Pool]) -> dict[str, Pool]:
        """By id. Past the first that has a sandbox to spare, a ticket asks only whether there is another."""
        found, has_spare = {}, False
        for pool in pools:
            found[pool.id], stock = pool, self.stocks[pool.key.cluster]
            if has_spare:
                break
            has_spare = stock.available(pool.id) > stock.waiting(pool.id)
        return found

    async def clean_up(self, run: ClaimRun) -> None:
        """A warm sandbox that was not locked is still its pool's."""
