"""The demand policy beside a fixed pool on a simulated clock, for several times that a start may take."""

from statistics import mean

from sandfleet.pool_autoscaler.model.demand import Demand
from sandfleet.resources.schemas.autoscaler_models import DemandPolicy
from tests.bench.autoscaling import MOST, WARM_SHARE
from tests.support import traces

# The policy was tuned on none of these.
SEEDS = range(500, 530)
START_SECONDS = (1, 2, 5, 10)


def compare(trace, start_seconds):
    """The warm share, and the idle time beside that of the smallest fixed pool that is as warm."""
    scaled = traces.serve_scaled(trace, Demand(DemandPolicy(), start_seconds + 0.1), start_seconds)
    size = traces.smallest_fixed(trace, max(scaled.warm_share, WARM_SHARE), start_seconds)
    fixed = traces.serve_fixed(trace, size, start_seconds)
    return scaled.warm_share, scaled.idle_seconds / fixed.idle_seconds


def main():
    each = [traces.mixed(seed) for seed in SEEDS]
    for start in START_SECONDS:
        outcomes = [compare(trace, start) for trace in each]
        shares, ratios = zip(*outcomes, strict=True)
        met = sum(share >= WARM_SHARE and ratio <= MOST for share, ratio in outcomes)
        long_share, long_ratio = compare(traces.joined(each), start)
        print(
            f"A start of {start:2} s: {mean(shares):.1%} warm at {mean(ratios):.2f}x, {met} of {len(each)} "
            f"meet the target. Back to back: {long_share:.1%} warm at {long_ratio:.2f}x"
        )


if __name__ == "__main__":
    main()
