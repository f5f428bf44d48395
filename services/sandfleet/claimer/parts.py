"""What every claim and every verb of one claimer shares."""

from sandfleet.claimer.agents.restoring import Restoring
from sandfleet.claimer.agents.steps import AgentSteps
from sandfleet.claimer.cold import ColdStarts
from sandfleet.claimer.holdings import Holdings
from sandfleet.claimer.hosts import Hosts
from sandfleet.claimer.nats_clock import NatsClock
from sandfleet.claimer.owners import Owners
from sandfleet.claimer.peers import Peers
from sandfleet.claimer.pools import Pools
from sandfleet.claimer.quota import Quota
from sandfleet.claimer.records import ClaimKey, Entry, Record, Records
from sandfleet.claimer.recovery import recovered_record
from sandfleet.claimer.room import WaitingRoom
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.shares import Trimmer
from sandfleet.claimer.unstored import UnstoredReleases
from sandfleet.kube import HUB
from sandfleet.messages import subjects
from sandfleet.runtime.runtime import Runtime


class Parts:
    def __init__(self, runtime: Runtime[ClaimerSettings]) -> None:
        settings = runtime.settings
        self.runtime = runtime
        self.nats_clock = NatsClock(runtime.bus)
        self.peers = Peers(runtime.bus)
        self.records = Records(runtime.bus, settings, has_caches=lambda: runtime.loaded(HUB))
        self.hosts = Hosts(runtime)
        self.owners = Owners(runtime)
        self.holdings = Holdings(runtime, self.peers, self.hosts, self.owners, self.records)
        self.pools = Pools(runtime, self.holdings, self.hosts)
        self.cold = ColdStarts(runtime, self.holdings, self.pools)
        self.agents = AgentSteps(runtime, self.holdings, self.pools)
        self.restoring = Restoring(runtime, self.holdings, self.agents)
        self.unstored_releases = UnstoredReleases(runtime, self.peers, self.nats_clock)
        self.results_trimmer = Trimmer(
            runtime.bus, subjects.RESULTS_STREAM, subjects.RESULT, settings.owner_share
        )
        self.events_trimmer = Trimmer(
            runtime.bus, subjects.EVENTS_STREAM, subjects.EVENTS, settings.owner_share
        )
        self.quota = Quota(self.records, self.holdings)
        self.room = WaitingRoom(
            settings.max_waiting, settings.max_waiting_megabytes << 20, settings.owner_share
        )

    async def load_claim(self, key: ClaimKey) -> tuple[Entry[Record], Record | None]:
        """What NATS holds, and the record to go by, which is Kubernetes' if NATS has lost a lock."""
        entry = await self.records.load(key)
        return entry, recovered_record(self.holdings.by_claim[key], entry.record) or entry.record
