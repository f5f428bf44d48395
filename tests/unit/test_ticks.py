import pytest

from sandfleet.bus import ticks


@pytest.mark.parametrize(("now", "due"), [(100, 102), (100.3, 102), (101.8, 102), (101.999, 104)])
def test_timers_meet_at_multiples_of_their_period_and_one_that_is_early_waits_a_whole_one(
    monkeypatch, now, due
):
    monkeypatch.setattr(ticks.time, "monotonic", lambda: now)
    assert now + ticks.until_tick(2) == pytest.approx(due)
