"""The Python client.

with Client(owner="alice") as client, client.claim("base") as sandbox:
    print(sandbox.run("uname -a").stdout)
"""

from sandfleet.bus import NatsSecurity
from sandfleet.client.aio import AsyncClient
from sandfleet.client.batch import AsyncBatch, BatchResult
from sandfleet.client.claiming import SetupFailed
from sandfleet.client.code import CodeContext, CodeError, CodeResult, Execution
from sandfleet.client.commands import CommandInfo
from sandfleet.client.files import FileEvent, FileInfo
from sandfleet.client.forwarding import PortForward
from sandfleet.client.monitoring import LogEntry, Usage
from sandfleet.client.process import AsyncProcess, CommandResult, Output, OutputLost
from sandfleet.client.reports import Report
from sandfleet.client.sandbox import AsyncSandbox
from sandfleet.client.snapshots import Fork
from sandfleet.client.sync import Batch, Client, Process, Sandbox
from sandfleet.client.templates.building import BuildFailed
from sandfleet.client.templates.steps import Copy, Env, Run, User, Workdir
from sandfleet.client.watching import SandboxChanges
from sandfleet.messages.activity import PoolActivity, WaitingClaims
from sandfleet.messages.actors import Actor
from sandfleet.messages.announcements import AnnouncementInfo, AnnouncementState, ClusterShare
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.event_types import Severity
from sandfleet.messages.fleet import FleetStatus
from sandfleet.messages.network import NetworkRules
from sandfleet.messages.network_verbs import DenialInfo, DenialsReply
from sandfleet.messages.replies import (
    ClaimMetrics,
    Explanation,
    Kept,
    Loss,
    Lost,
    PauseMode,
    PoolInfo,
    ReleaseReply,
    SandboxInfo,
    State,
    Step,
)
from sandfleet.messages.reports import BatchInfo, Gap, Peak, ReportRow, ReportSummary, Verdict
from sandfleet.messages.requests import MAX_RETENTION_SECONDS as FOREVER
from sandfleet.messages.secrets import SecretInfo
from sandfleet.messages.snapshots import SnapshotInfo
from sandfleet.messages.streams import Event
from sandfleet.messages.templates import BuildInfo, TagInfo, TemplateInfo
from sandfleet.messages.templates import LogEntry as BuildLogEntry

__all__ = [
    "FOREVER",
    "Actor",
    "AnnouncementInfo",
    "AnnouncementState",
    "AsyncBatch",
    "AsyncClient",
    "AsyncProcess",
    "AsyncSandbox",
    "Batch",
    "BatchInfo",
    "BatchResult",
    "BuildFailed",
    "BuildInfo",
    "BuildLogEntry",
    "ClaimMetrics",
    "Client",
    "ClusterShare",
    "Code",
    "CodeContext",
    "CodeError",
    "CodeResult",
    "CommandInfo",
    "CommandResult",
    "Copy",
    "DenialInfo",
    "DenialsReply",
    "Env",
    "Event",
    "Execution",
    "Explanation",
    "FileEvent",
    "FileInfo",
    "FleetStatus",
    "Fork",
    "Gap",
    "Kept",
    "LogEntry",
    "Loss",
    "Lost",
    "NatsSecurity",
    "NetworkRules",
    "Output",
    "OutputLost",
    "PauseMode",
    "Peak",
    "PoolActivity",
    "PoolInfo",
    "PortForward",
    "Process",
    "ReleaseReply",
    "Report",
    "ReportRow",
    "ReportSummary",
    "Run",
    "Sandbox",
    "SandboxChanges",
    "SandboxInfo",
    "SandfleetError",
    "SecretInfo",
    "SetupFailed",
    "Severity",
    "SnapshotInfo",
    "State",
    "Step",
    "TagInfo",
    "TemplateInfo",
    "Usage",
    "User",
    "Verdict",
    "WaitingClaims",
    "Workdir",
]
