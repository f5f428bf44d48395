"""Notes the calls on a batch's sandbox that a claimer has failed, until a repeat succeeds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from sandfleet.claimer.model.record import ClaimKey
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.reports.facts import Incident, Kind, shortened
from sandfleet.claimer.reports.journal import Journal
from sandfleet.claimer.reports.scope import batch_of
from sandfleet.claimer.reports.verdicts import CALL_FAILED, CALL_SERVED
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.messages.errors import Code, ErrorInfo, SandfleetError
from sandfleet.messages.requests import MAX_REQUEST_BYTES, GetRequest, read_object
from sandfleet.messages.verbs import VERBS

CALLS = {verb for verb, (model, _) in VERBS.items() if issubclass(model, GetRequest)} - {"release"}
# These are polled, so their success is stored only after a failure that this replica knows of.
READS = ("get", "denials")
MAX_FAILED_READS = 10_000


@dataclass(eq=False)
class CallRecorder:
    """Each verb's last outcome stands, whichever replica gave it."""

    journal: Journal
    index: SandboxIndex
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self._failed_reads: dict[str, None] = {}

    def watch(self, verb: str, owner: str, body: bytes) -> Callable[[ErrorInfo | None], None] | None:
        """None unless it is a call on a sandbox of one of the owner's batches."""
        if verb not in CALLS:
            return None
        try:
            fields = read_object(body, MAX_REQUEST_BYTES)
        except SandfleetError:
            return None
        sandbox: CachedSandbox | None = None
        if isinstance(sandbox_id := fields.get("sandbox"), str):
            sandbox = self.index.by_id.first(sandbox_id)
        elif isinstance(claim := fields.get("claim"), str):
            sandbox = next((s for s in self.index.by_claim[ClaimKey(owner, claim)] if s.handed_out), None)
        if sandbox and sandbox.batch and sandbox.owner == owner:
            return partial(self._on_answer, verb, sandbox)
        return None

    def _on_answer(self, verb: str, sandbox: CachedSandbox, error: ErrorInfo | None) -> None:
        part = f"{Kind.INCIDENT}-{sandbox.id}-call-{verb}"
        if error and error.code not in (Code.UNAVAILABLE, Code.OVERLOADED, Code.TIMEOUT):
            return
        if verb in READS and error:
            self._failed_reads[part] = None
            if len(self._failed_reads) > MAX_FAILED_READS:
                del self._failed_reads[next(iter(self._failed_reads))]
        elif verb in READS:
            if part not in self._failed_reads:
                return
            del self._failed_reads[part]
        incident = Incident(
            sandbox=sandbox.id,
            what=CALL_FAILED if error else CALL_SERVED,
            at=self.now(),
            message=shortened(f"its last {verb} failed with {error.code}: {error.message}")
            if error
            else None,
        )
        if (batch := batch_of(sandbox)) and sandbox.claim:
            self.journal.note(batch, sandbox.claim, part, incident, sandbox.home_namespace, replace=True)
