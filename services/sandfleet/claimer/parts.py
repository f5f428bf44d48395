"""What every claim and every verb of one claimer shares."""

from sandfleet.claimer.agent_setup.initializer import AgentInitializer
from sandfleet.claimer.agent_setup.reinitializer import AgentReinitializer
from sandfleet.claimer.allocation.sources.new import ColdStarts
from sandfleet.claimer.model.recovery import recovered_record
from sandfleet.claimer.scheduling.wait_limits import WaitLimits
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.state.clusters import ClusterSelection
from sandfleet.claimer.state.nats_clock import NatsClock
from sandfleet.claimer.state.owners import Owners
from sandfleet.claimer.state.peers import Peers
from sandfleet.claimer.state.pools import Pools
from sandfleet.claimer.state.quota import Quota
from sandfleet.claimer.state.record_store import ClaimKey, Entry, Record, RecordStore
from sandfleet.claimer.state.sandbox_index import Holdings
from sandfleet.claimer.state.shares import Trimmer
from sandfleet.claimer.state.unstored import UnstoredReleases
from sandfleet.kube import HUB
from sandfleet.messages import subjects
from sandfleet.runtime.runtime import Runtime


class Parts:
    def __init__(self, runtime: Runtime[ClaimerSettings]) -> None:
        settings = runtime.settings
        self.runtime = runtime
        self.nats_clock = NatsClock(runtime.bus)
        self.peers = Peers(runtime.bus)
        self.records = RecordStore(runtime.bus, settings, has_caches=lambda: runtime.loaded(HUB))
        self.hosts = ClusterSelection(runtime)
        self.owners = Owners(runtime)
        self.holdings = Holdings(runtime, self.peers, self.hosts, self.owners, self.records)
        self.pools = Pools(runtime, self.holdings, self.hosts)
        self.cold = ColdStarts(runtime, self.holdings, self.pools)
        self.agents = AgentInitializer(runtime, self.holdings, self.pools)
        self.restoring = AgentReinitializer(runtime, self.holdings, self.agents)
        self.unstored_releases = UnstoredReleases(runtime, self.peers, self.nats_clock)
        self.results_trimmer = Trimmer(
            runtime.bus, subjects.RESULTS_STREAM, subjects.RESULT, settings.owner_share
        )
        self.events_trimmer = Trimmer(
            runtime.bus, subjects.EVENTS_STREAM, subjects.EVENTS, settings.owner_share
        )
        self.quota = Quota(self.records, self.holdings)
        self.room = WaitLimits(
            settings.max_waiting, settings.max_waiting_megabytes << 20, settings.owner_share
        )

    async def load_claim(self, key: ClaimKey) -> tuple[Entry[Record], Record | None]:
        """What NATS holds, and the record to go by, which is Kubernetes' if NATS has lost a lock."""
        entry = await self.records.load(key)
        return entry, recovered_record(self.holdings.by_claim[key], entry.record) or entry.record
