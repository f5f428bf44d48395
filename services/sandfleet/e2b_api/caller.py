"""Who makes a request, and the means to serve it."""

from dataclasses import dataclass

from sandfleet.client import AsyncClient
from sandfleet.client.agent_link import Http
from sandfleet.client.link import Link
from sandfleet.e2b_api.settings import E2bApiSettings


@dataclass
class Wait:
    """How long a call may wait. Some calls raise it for themselves."""

    seconds: float


@dataclass(frozen=True, kw_only=True)
class Caller:
    """The holder of one key, during one request."""

    settings: E2bApiSettings
    http: Http
    client: AsyncClient
    link: Link
    namespace: str
    key_hash: str
    wait: Wait
