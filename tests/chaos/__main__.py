"""`make chaos`: seeded faults under load, judged against G1-G10 and G13-G15."""

import argparse
import contextlib
import pickle
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import uvloop

from sandfleet.devstack.errors import StackError
from tests.bench.report import verdict
from tests.chaos.checker import violations
from tests.chaos.rig import Rig
from tests.chaos.trial import run_seed
from tests.support.options import up_to

TAKEOVER_TARGET_SECONDS = 15
MOST_SHOWN = 10
# While these hit the hub, a standby cannot read or write its Lease.
AGAINST_LEASES = ("restart-api", "answer-429", "lose-replies")
TRACEBACK = "Traceback (most recent call last)"


def takeovers(evidence):
    """Each one's seconds, and whether the hub was in trouble meanwhile."""
    on_hub = [fault for fault in evidence.faults if fault.target == "hub" and fault.kind in AGAINST_LEASES]
    for fault in evidence.faults:
        if (seconds := fault.takeover_seconds) is not None:
            yield seconds, any(other.overlaps(fault.began_at, fault.began_at + seconds) for other in on_hub)


async def run(directory, options):
    """Whether all was well."""
    found, kinds, claims, failed, handovers = [], Counter(), 0, Counter(), []
    print("Starting three clusters, three NATS servers and two replicas of each service", flush=True)
    async with Rig(directory, shards_claimers=options.shard_claimers) as rig:
        for front in rig.fronts.values():
            front.removes_guards = options.without_guard
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            began = time.monotonic()
            evidence = await run_seed(rig, seed, claims=options.claims, rounds=options.rounds)
            served = len({answer.claim for answer in evidence.answers if answer.sandbox})
            faults = ", ".join(map(_described, evidence.faults))
            changes = f"{sum(not update.error for update in evidence.updates)} changes of rules"
            if options.shard_claimers:
                limited = sum(bool(each.sandbox) for each in evidence.limited_claims)
                changes = f"{limited} under a quota, {evidence.moves} moves of shards, {changes}"
            print(
                f"Seed {seed}: {served} claims and {changes} in {time.monotonic() - began:.0f} s; {faults}",
                flush=True,
            )
            if broken := violations(evidence):
                print(*(f"  {text}" for text in broken[:MOST_SHOWN]), sep="\n", flush=True)
                (directory / f"seed-{seed}.pickle").write_bytes(pickle.dumps(evidence))
            found += broken
            claims += served
            kinds.update(fault.kind for fault in evidence.faults if fault.was_felt)
            failed.update(answer.error.partition(":")[0] for answer in evidence.answers if answer.error)
            handovers += takeovers(evidence)
        harm = sum((front.done for front in rig.fronts.values()), Counter())
        crashes = [name for name in rig.replicas if TRACEBACK in rig.stack.log_path(name).read_text()]
    print(f"\n{claims} claims served, {kinds.total()} faults, {len(found)} violations")
    print(f"Faults: {_listed(kinds)}\nAnswers spoilt: {_listed(harm)}\nClaims that failed: {_listed(failed)}")
    print(f"Logs with a traceback: {', '.join(crashes) or 'none'}")
    if clear := [seconds for seconds, was_hindered in handovers if not was_hindered]:
        met = verdict(max(clear) <= TAKEOVER_TARGET_SECONDS)
        target = f"target {TAKEOVER_TARGET_SECONDS} s: {met}"
        print(f"Slowest of {len(clear)} takeovers: {max(clear):.1f} s ({target})")
    if hindered := [seconds for seconds, was_hindered in handovers if was_hindered]:
        print(f"Slowest of {len(hindered)} more, with the hub's API server in trouble: {max(hindered):.1f} s")
    return not found and not crashes


def _described(fault):
    takeover = "" if fault.takeover_seconds is None else f" (takeover {fault.takeover_seconds:.1f} s)"
    return f"{fault.kind} {fault.target}{takeover}{'' if fault.was_felt else ' (not felt, not counted)'}"


def _listed(counts):
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--first-seed", type=up_to(10**9), default=1)
    parser.add_argument("--seeds", type=up_to(1000), default=20)
    parser.add_argument("--claims", type=up_to(10_000), default=1000, help="at least so many for each seed")
    parser.add_argument("--rounds", type=up_to(20, 0), default=4, help="of faults; four rounds bring ten")
    parser.add_argument("--without-guard", action="store_true", help="strip the version from claimers' locks")
    parser.add_argument("--shard-claimers", action="store_true", help="move their shards, and check a quota")
    options = parser.parse_args()
    directory, is_well = Path(tempfile.mkdtemp(prefix="sandfleet-chaos-")), False
    try:
        with contextlib.suppress(KeyboardInterrupt):
            is_well = uvloop.run(run(directory, options))
    except StackError as error:
        print(f"Error: {error}", file=sys.stderr)
    finally:
        if is_well:
            shutil.rmtree(directory)
        else:
            print(f"The logs and the evidence are in {directory}", file=sys.stderr)
    return not is_well


sys.exit(main())
