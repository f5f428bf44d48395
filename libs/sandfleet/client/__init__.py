"""The Python client.

with Client(owner="alice") as client, client.claim("python") as sandbox:
    requests.get(sandbox.url_for(8000), headers=sandbox.headers)
"""

from sandfleet.client.aio import AsyncClient, AsyncSandbox
from sandfleet.client.sync import Client, Sandbox
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import ClaimMetrics, PoolInfo, ReleaseReply, SandboxInfo, State

__all__ = [
    "AsyncClient",
    "AsyncSandbox",
    "ClaimMetrics",
    "Client",
    "Code",
    "PoolInfo",
    "ReleaseReply",
    "Sandbox",
    "SandboxInfo",
    "SandfleetError",
    "State",
]
