"""Checks that no pool, in the hub or in a member, is refused its firewall."""

from sandfleet.bus import Bus
from sandfleet.cli.observe.doctor import pool_problems
from sandfleet.cli.observe.doctor.findings import Finding
from sandfleet.resources.sandboxes.firewall import CANNOT_RUN

CHECK = "firewall"


async def check(bus: Bus) -> list[Finding]:
    return await pool_problems.check(bus, CHECK, CANNOT_RUN)
