"""Keeps the kernel's ruleset in step with a policy."""

import asyncio
import re
import time

from sandfleet.egress.pod import CONTROL_PORT, NAME_SERVER_PORT, PROXY_PORT
from sandfleet.egress.wire import Rule
from sandfleet.firewall.addresses import Addresses
from sandfleet.firewall.denials import DenialLog
from sandfleet.firewall.kernel import ruleset
from sandfleet.firewall.kernel.nflog import PacketLog
from sandfleet.firewall.kernel.nftables import Nftables
from sandfleet.firewall.policy import Policy


class PacketFilter:
    """Making one closes the network namespace."""

    def __init__(self, layout: ruleset.Layout, denials: DenialLog) -> None:
        self._layout = layout
        self._denials = denials
        self._chains: ruleset.Chains = {}
        self._marks: dict[str, int] = {}
        self._sources: dict[int, str] = {}
        self._nftables = Nftables()
        self._nftables.run(ruleset.closed_script(layout))
        self._log = PacketLog(ruleset.LOG_GROUP)
        self._unlogged = self._count_unlogged()
        self._logged_at, self._counted_at = 0.0, time.monotonic()
        asyncio.get_running_loop().add_reader(self._log.socket, self._read_log)

    def enforce(self, policy: Policy) -> None:
        chains = ruleset.chains_of(policy, self._layout, self._mark_of)
        for script in ruleset.change_scripts(self._chains, chains):
            self._nftables.run(script)
        self._chains = chains

    def collect_denials(self) -> None:
        """Brings the denial log up to this instant."""
        self._read_log()
        # Reading the counter is slow, and it grows only in the moment after a packet was logged.
        if self._logged_at + 1 > self._counted_at:
            self._counted_at = time.monotonic()
            before, self._unlogged = self._unlogged, self._count_unlogged()
            self._denials.record_dropped(self._unlogged - before)

    def _count_unlogged(self) -> int:
        counted = re.search(r"packets (\d+)", self._nftables.run(f"list counter {ruleset.UNLOGGED_COUNTER}"))
        return int(counted[1]) if counted else 0

    def _mark_of(self, source: str) -> int:
        """A source keeps its mark, so that a packet logged just before a push is not put down to another."""
        mark = self._marks.setdefault(source, ruleset.DENIED_MARK + len(self._marks))
        self._sources[mark] = source
        return mark

    def _read_log(self) -> None:
        for packet in self._log.read():
            self._logged_at = time.monotonic()
            if (source := self._sources.get(packet.mark)) is not None:
                self._denials.record(packet.protocol, source, address=packet.address, port=packet.port)


def check_kernel() -> None:
    """Raises unless the kernel would take every kind of rule. It changes nothing."""
    layout = ruleset.Layout(CONTROL_PORT, PROXY_PORT, NAME_SERVER_PORT, Addresses(), Addresses())
    chain = [Rule(action="deny", source="check")]
    policy = Policy({"boundary": {"blocked": [], "allowed": []}, "chains": [chain], "authoritySeed": ""})
    chains = ruleset.chains_of(policy, layout, lambda _: ruleset.DENIED_MARK)
    Nftables(dry_run=True).run("".join([ruleset.closed_script(layout), *ruleset.change_scripts({}, chains)]))
    PacketLog(ruleset.LOG_GROUP).socket.close()
