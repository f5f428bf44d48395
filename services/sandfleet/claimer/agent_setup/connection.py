"""A connection to the agent of a sandbox, which may have lost its Pod."""

import contextlib
from collections.abc import AsyncIterator

from sandfleet.envd.caller import AgentConnection, AgentUnavailable, connect
from sandfleet.resources.sandboxes.sandbox import Sandbox


@contextlib.asynccontextmanager
async def agent_of(sandbox: Sandbox) -> AsyncIterator[AgentConnection]:
    if not (sandbox.ip and sandbox.pod_uid):
        raise AgentUnavailable("its Pod has no address")
    async with connect(sandbox.ip, sandbox.pod_uid) as agent:
        yield agent
