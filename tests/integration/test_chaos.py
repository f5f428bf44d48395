"""A short run of `make chaos`."""

import pytest

from tests.chaos.checker import violations
from tests.chaos.rig import Rig
from tests.chaos.trial import run_seed

pytestmark = pytest.mark.system

# Its first round wipes NATS.
SEED = 5
# Without its guard a claimer goes wrong only when it races with the other.
TRIES = 5


@pytest.mark.timeout(1200)
async def test_a_round_of_faults_breaks_no_guarantee_and_a_claimer_without_its_guard_is_caught(tmp_path):
    async with Rig(tmp_path) as rig:
        evidence = await run_seed(rig, SEED, claims=60, rounds=1)
        assert "wipe-nats" in {fault.kind for fault in evidence.faults}
        assert violations(evidence) == []
        assert len({dial.reached for dial in evidence.dials}) > 1

        for front in rig.fronts.values():
            front.removes_guards = True
        for seed in range(TRIES):
            unguarded = await run_seed(rig, seed, claims=60, rounds=0, converge_seconds=0)
            if caught := [text for text in violations(unguarded) if text.startswith("G1:")]:
                break
        assert caught
