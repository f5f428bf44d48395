import asyncio
import contextlib
import time
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandfleet.claimer.scheduling.rate_limit import FairRateLimiter
from sandfleet.claimer.scheduling.stock import Stock, Ticket
from sandfleet.claimer.scheduling.wait_limits import WaitLimits
from sandfleet.messages.errors import SandfleetError
from tests.support.objects import sandbox


class Waiter(ExitStack):
    def __init__(self, stock, owner="a", pool="pool", patient=True, submitted_at=0, speculates=False):
        super().__init__()
        self.ticket = Ticket(owner, f"hub/default/{pool}", submitted_at, patient, lambda: None, speculates)
        stock.join(self.ticket)
        self.callback(stock.leave, self.ticket)

    @property
    def got(self):
        return self.ticket.candidate and self.ticket.candidate.key.name


def stock_of(turns=8):
    return Stock(turns, lambda _: "new", time.time)


def test_owners_take_turns_and_a_claim_that_lost_a_race_keeps_its_place():
    stock = stock_of()
    waiters = [Waiter(stock, owner, submitted_at=at) for owner, at in zip("aabb", (1, 2, 4, 3), strict=True)]
    for name in "1234":
        stock.on_change(None, sandbox(name))
    assert [waiter.got for waiter in waiters] == ["1", "3", "4", "2"]


def test_the_current_revision_goes_first_and_only_ready_unlocked_members_go_at_all():
    stock = stock_of()
    for member in (
        sandbox("old", revision="old"),
        sandbox("new"),
        sandbox("starting", ready=False),
        sandbox("locked", annotations={"agents.kruise.io/lock": "x"}),
        sandbox("loose", ownerReferences=[]),
        sandbox("intruder", namespace="elsewhere"),
        sandbox("other-pool", pool="other"),
    ):
        stock.on_change(None, member)
    waiters = [Waiter(stock) for _ in range(3)]
    assert [waiter.got for waiter in waiters] == ["new", "old", None]


def test_a_pool_is_not_empty_until_its_reserved_sandbox_is_really_taken():
    stock, member = stock_of(), sandbox("only")
    stock.on_change(None, member)
    first, second, third = Waiter(stock), Waiter(stock, patient=False), Waiter(stock, patient=False)
    first.close()
    assert (second.got, third.ticket.woken) == ("only", False)
    stock.on_change(member, None)
    second.close()
    assert (third.got, third.ticket.woken) == (None, True)


@given(
    st.lists(
        st.tuples(st.sampled_from(["stock", "wait", "take", "leave", "lose"]), st.integers(0, 99)),
        max_size=60,
    )
)
def test_no_sandbox_is_held_twice_and_nobody_waits_beside_free_stock_and_a_free_turn(steps):
    stock, members, waiters = stock_of(turns=2), {}, []
    for number, (step, choice) in enumerate(steps):
        pool = "pq"[choice % 2]
        if step == "stock":
            members[str(number)] = sandbox(str(number), pool=pool)
            stock.on_change(None, members[str(number)])
        elif step == "wait":
            waiters.append(Waiter(stock, "abc"[choice % 3], pool))
        elif step == "lose" and members:
            stock.on_change(members.pop(sorted(members)[choice % len(members)]), None)
        elif waiters:
            waiter = waiters.pop(choice % len(waiters))
            if step == "take" and waiter.got in members:
                stock.on_change(members.pop(waiter.got), None)
            waiter.close()
        held = [waiter.got for waiter in waiters if waiter.got]
        assert len(set(held)) == len(held) <= 2
        free_in = {member.warm_pool_id for name, member in members.items() if name not in held}
        assert len(held) == 2 or not free_in & {waiter.ticket.pool_id for waiter in waiters if not waiter.got}
        assert sum(stock.available(f"hub/default/{pool}") for pool in "pq") == len(members.keys() - set(held))


def test_the_waiting_room_is_bounded_by_size_too():
    room = WaitLimits(max_claims=100, max_bytes=1000, owner_share=0.5)
    with room.slot("a", 500), room.slot("b", 1):
        with pytest.raises(SandfleetError, match="overloaded: 1 claims of a"), room.slot("a", 1):
            pass
        assert room.claims == 2
    with room.slot("a", 1):
        assert room.claims == 1


@pytest.mark.parametrize("limits", [(100, 1 << 40), (10_000, 100 << 18)])
def test_g10_owners_that_flood_together_leave_room_to_wait_for_another(limits):
    room = WaitLimits(*limits, owner_share=0.5)
    with contextlib.ExitStack() as seats:
        for flooder in "abc" * 100:
            with contextlib.suppress(SandfleetError):
                seats.enter_context(room.slot(flooder, 1 << 18))
        seats.enter_context(room.slot("modest", 1 << 18))


def test_a_turn_that_comes_free_after_a_pool_was_deleted_harms_nobody():
    stock = stock_of(turns=1)
    for pool in "pq":
        stock.on_change(None, sandbox(pool, pool=pool))
    first, second = Waiter(stock, pool="p"), Waiter(stock, pool="q")
    stock.wake_all("hub/default/q")
    first.close()
    assert (second.ticket.woken, second.got) == (True, None)


@given(st.permutations(range(6)))
def test_an_owners_claims_are_served_by_time_of_submission_in_whatever_order_they_join(times):
    stock = stock_of()
    waiters = [Waiter(stock, submitted_at=at) for at in times]
    for number in range(6):
        stock.on_change(None, sandbox(str(number)))
    assert [int(waiter.got) for waiter in waiters] == times


def test_a_speculator_takes_the_oldest_untroubled_starting_member_but_only_in_its_turn():
    stock = stock_of()
    troubled = sandbox("troubled", ready=False, age=9)
    troubled.message = "ErrImagePull"
    for member in (sandbox("young", ready=False), sandbox("old", ready=False, age=5), troubled):
        stock.on_change(None, member)
    plain = Waiter(stock, submitted_at=1)
    speculators = [Waiter(stock, submitted_at=2 + n, speculates=True) for n in range(3)]
    assert [waiter.got for waiter in (plain, *speculators)] == [None] * 4

    plain.close()

    assert [waiter.got for waiter in speculators] == ["old", "young", None]


def test_a_speculator_prefers_a_warm_sandbox_and_an_unused_starting_one_stays_starting():
    stock = stock_of()
    for member in (sandbox("starting", ready=False), sandbox("warm")):
        stock.on_change(None, member)
    first, second = Waiter(stock, speculates=True), Waiter(stock, speculates=True, patient=False)
    assert (first.got, second.got) == ("warm", "starting")

    second.close()

    assert Waiter(stock).got is None


async def test_the_pacer_grants_a_seconds_worth_at_once_and_then_owners_in_turn(monkeypatch):
    loop, granted, pacer = asyncio.get_running_loop(), [], FairRateLimiter(2)
    clock = loop.time()
    monkeypatch.setattr(loop, "time", lambda: clock)
    with ExitStack() as permits:
        for name in ("a1", "a2", "a3", "a4", "a5", "b1"):
            permits.enter_context(pacer.queueing(name[0], lambda name=name: granted.append(name)))
        assert granted == ["a1", "a2"]

        clock += 60
        while len(granted) == 2:
            await asyncio.sleep(0)

        assert granted == ["a1", "a2", "a3", "b1"]
