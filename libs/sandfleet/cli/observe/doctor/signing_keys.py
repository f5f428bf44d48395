"""Checks that every replica that signs or verifies has the same keys."""

from sandfleet.cli.observe.doctor.findings import Finding, failed, ok, some, unchecked
from sandfleet.messages.internal import ServiceStatus

ADVICE = (
    "Give every claimer, gateway and snapshot keeper the same --signing-keys, and restart them. Until then, "
    "tokens and locks that one has signed are refused by another. During a rotation, wait until it has ended."
)


def judge(replicas: list[ServiceStatus]) -> Finding:
    """Their order may differ, as it does in a rotation: each key verifies, whichever signs."""
    holders: dict[str, list[str]] = {}
    for replica in replicas:
        if replica.signing_keys:
            keys = ", ".join(f"{id_} ({mark})" for id_, mark in sorted(replica.signing_keys.items()))
            holders.setdefault(keys, []).append(f"{replica.service} ({replica.instance})")
    if not holders:
        return unchecked("signing keys", "no service reports any")
    if len(holders) == 1:
        [(keys, names)] = holders.items()
        return ok("signing keys", f"{len(names)} replicas have {keys}")
    found = "; ".join(f"{keys} in {some(sorted(names))}" for keys, names in sorted(holders.items()))
    return failed("signing keys", f"they differ: {found}", ADVICE)
