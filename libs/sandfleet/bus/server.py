"""What a NATS server tells an ordinary user about itself, the account and its streams."""

from dataclasses import dataclass
from typing import Any

import orjson

from sandfleet.bus.connection import Bus
from sandfleet.bus.streams import stream_names


@dataclass(frozen=True)
class Greeting:
    """The server's INFO message."""

    version: str
    max_payload: int
    cluster: str | None
    addresses: int
    """That the cluster advertises to clients. It may be set to advertise none."""
    requires_tls: bool = False
    host: str = ""
    """The address at which it listens, unless it is set to advertise another."""


def greeting(bus: Bus) -> Greeting:
    info = bus.server_info
    addresses = len(info.get("connect_urls") or ())
    return Greeting(
        info.get("version", ""),
        info["max_payload"],
        info.get("cluster"),
        addresses,
        info.get("tls_required", False),
        info.get("host", ""),
    )


async def account_info(bus: Bus) -> dict[str, Any]:
    return dict(await bus.jetstream_request("$JS.API.INFO"))


async def stream_details(bus: Bus) -> list[dict[str, Any]]:
    """Each stream of the account, with its `config`, `state` and `cluster`, or with only its name."""
    names, offset = await stream_names(bus), 0
    # A cluster leaves a stream out of the list if no server answers for it.
    streams: dict[str, dict[str, Any]] = {name: {"config": {"name": name}} for name in names}
    while offset < len(names):
        page = await bus.jetstream_request("$JS.API.STREAM.LIST", orjson.dumps({"offset": offset}))
        streams |= {stream["config"]["name"]: stream for stream in page["streams"] or ()}
        offset += page["limit"] or len(names)
    return list(streams.values())
