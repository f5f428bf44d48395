"""The Python client.

with Client(owner="alice") as client, client.claim("python") as sandbox:
    requests.get(sandbox.url_for(8000), headers=sandbox.headers)
"""

from sandfleet.client.aio import AsyncClient, AsyncSandbox
from sandfleet.client.batch import AsyncBatch, BatchResult
from sandfleet.client.claiming import SetupFailed
from sandfleet.client.sync import Batch, Client, Sandbox
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import (
    ClaimMetrics,
    Explanation,
    PoolInfo,
    ReleaseReply,
    SandboxInfo,
    State,
    Step,
)

__all__ = [
    "AsyncBatch",
    "AsyncClient",
    "AsyncSandbox",
    "Batch",
    "BatchResult",
    "ClaimMetrics",
    "Client",
    "Code",
    "Explanation",
    "PoolInfo",
    "ReleaseReply",
    "Sandbox",
    "SandboxInfo",
    "SandfleetError",
    "SetupFailed",
    "State",
    "Step",
]
