"""Checks that no pool, in the hub or in a member, is refused its user namespaces."""

from sandfleet.bus import Bus
from sandfleet.cli.observe.doctor import pool_problems
from sandfleet.cli.observe.doctor.findings import Finding
from sandfleet.envd.user_namespace import UNAVAILABLE

CHECK = "user namespaces"


async def check(bus: Bus) -> list[Finding]:
    return await pool_problems.check(bus, CHECK, UNAVAILABLE)
