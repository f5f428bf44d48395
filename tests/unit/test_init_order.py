"""A sandbox that its lock has handed over runs no command before its network rules are in force (G14)."""

import asyncio
import contextlib
from dataclasses import replace
from types import SimpleNamespace

import pytest

from sandfleet.claimer.agent_setup import initializer
from sandfleet.claimer.agent_setup.initializer import AgentInitializer
from sandfleet.claimer.agent_setup.reinitializer import AgentReinitializer
from sandfleet.claimer.allocation.claim_run import ClaimRun
from sandfleet.claimer.allocation.setup import Setup
from sandfleet.egress.caller import FirewallError
from sandfleet.envd.identity import Identity
from sandfleet.envd.preparation import Stage
from sandfleet.messages.errors import Code, SandfleetError
from tests.support.claimers import KEYS, nothing
from tests.support.objects import NOW
from tests.unit.test_claim_steps import BY_LOCK, submitted

CONFINED = replace(BY_LOCK, firewall=SimpleNamespace())
WARM_AGENT = Identity("pod", "boot", initialised=False, snapshots=True)


def agents(calls, identity=WARM_AGENT):
    """No `identity` stands for an agent that never answers."""

    async def init(*_):
        calls.append("init")

    @contextlib.asynccontextmanager
    async def connect(_):
        if not identity:
            await asyncio.Future()
        yield SimpleNamespace(identity=identity, init=init)

    keys, dialer = SimpleNamespace(signer=nothing), SimpleNamespace(agent=connect)
    return AgentInitializer(None, "", KEYS, None, keys, None, dialer)


def pushing(calls, *errors):
    left = list(errors)

    async def push(*_, **__):
        await asyncio.sleep(0)
        if left:
            calls.append("failed push")
            raise left.pop()
        calls.append("push")

    return push


@pytest.mark.parametrize(
    ("errors", "expected"), [((), ["push", "init"]), ((SandfleetError(Code.TIMEOUT, ""),), ["failed push"])]
)
async def test_g14_a_claim_sends_its_init_only_after_its_push(errors, expected):
    calls, run = [], ClaimRun(submitted(), None, None, None, lambda: NOW)
    setup = Setup(None, None, agents(calls), None, SimpleNamespace(enforce=pushing(calls, *errors)))

    await setup.initialise(run, CONFINED, NOW)

    assert (calls, run.seen.is_set_up) == (expected, not errors)


async def test_g14_so_does_a_claimer_that_a_gateway_asks_for_it():
    calls, index = [], SimpleNamespace(by_id=SimpleNamespace(first=lambda _: CONFINED))
    events, push = SimpleNamespace(emit=lambda *_, **__: None), pushing(calls, FirewallError("silent"))
    again = AgentReinitializer(None, events, asyncio.create_task, index, agents(calls), push, lambda: NOW)

    await again.ensure(CONFINED, 60)

    assert calls == ["failed push", "push", "init"]


@pytest.mark.parametrize(
    ("identity", "is_fit"),
    [
        (WARM_AGENT, True),
        (replace(WARM_AGENT, stage=Stage.PREPARED), True),
        (replace(WARM_AGENT, stage=Stage.LACKS_FILES), False),
        (replace(WARM_AGENT, initialised=True), False),
        (replace(WARM_AGENT, snapshots=False), False),
        (None, False),
    ],
)
async def test_only_an_agent_that_answers_and_awaits_its_init_spares_the_hand_over(
    monkeypatch, identity, is_fit
):
    monkeypatch.setattr(initializer, "PROBE_SECONDS", 0)
    async with contextlib.AsyncExitStack() as stack:
        assert bool(await agents([], identity).probe(CONFINED, stack)) == is_fit
