"""Checks of NATS's version and limits against what the services need."""

import re
from collections.abc import Collection
from typing import Any

from sandfleet.bus import Bus, BusError, NoResponders, Refused
from sandfleet.bus.connection import OLDEST_SERVER, UPGRADE_SERVER
from sandfleet.bus.server import Greeting, greeting
from sandfleet.bus.streams import SHORT_OF_ROOM
from sandfleet.cli.observe.doctor.findings import (
    Finding,
    failed,
    ok,
    some,
    unchecked,
    version_numbers,
    warning,
)
from sandfleet.kube import Json
from sandfleet.messages import subjects
from sandfleet.messages.internal import ServiceStatus
from sandfleet.runtime.discovery import load_service

LEAST_PAYLOAD_BYTES = 1 << 20
WANTED_PAYLOAD_BYTES = 8 << 20
NEARLY_FULL = 0.9
SAFE_REPLICAS = 3
STREAM_PREFIX = "SANDFLEET_"
# Each with its owner, and the owner's setting for the size at which it is made.
BOUNDED_STREAMS = {
    subjects.EVENTS_STREAM: ("watcher", "event_megabytes"),
    subjects.CLAIMS_STREAM: ("claimer", "stream_megabytes"),
    subjects.RESULTS_STREAM: ("claimer", "stream_megabytes"),
    subjects.RECORDS_STREAM: ("claimer", "stream_megabytes"),
    subjects.ENDINGS_STREAM: ("claimer", "stream_megabytes"),
}
MORE_STORAGE = (
    "Raise JetStream's max_file_store and the account's max_file, and the disk under them, "
    "or lower the claimer's --max-queued and --stream-megabytes, and the watcher's --event-megabytes."
)

_NO_JETSTREAM_CODES = (10039, 10076)  # for the account, at all
# How NATS refuses a stream. A server's own limits show nowhere else, short of the system account.
_NO_STORAGE = re.compile("insufficient storage|resource limits exceeded|exceeds account limit")
_TOO_FEW_SERVERS = re.compile("replicas > 1 not supported|no suitable peers|insufficient resources")


async def check_server(bus: Bus) -> list[Finding]:
    server = greeting(bus)
    return [judge_version(server), _judge_payload(server)]


def judge_version(server: Greeting) -> Finding:
    check = "nats version"
    if version_numbers(server.version) < OLDEST_SERVER:
        return failed(check, server.version, UPGRADE_SERVER)
    return ok(check, server.version)


def _judge_payload(server: Greeting) -> Finding:
    check, size = "nats max_payload", _size(server.max_payload)
    advice = "Set `max_payload: 8MB` in each NATS server's configuration."
    if server.max_payload < LEAST_PAYLOAD_BYTES:
        return failed(check, f"{size} is too little for large claims and lists", advice)
    if server.max_payload < WANTED_PAYLOAD_BYTES:
        return warning(check, f"{size}, so larger objects are published only in part", advice)
    return ok(check, size)


def without_jetstream(error: BusError) -> Finding:
    if isinstance(error, NoResponders) or (isinstance(error, Refused) and error.code in _NO_JETSTREAM_CODES):
        advice = (
            "Start NATS with --jetstream and a --store_dir, and enable JetStream in the services' account. "
            "A tenant's account has none: give the administrator's credentials."
        )
        return failed("jetstream", "it is off, in the server or for this account", advice)
    advice = "Read NATS's log. In a cluster, more than half of the servers must run."
    return failed("jetstream", f"it does not answer: {error}", advice)


def judge_account(account: Json) -> Finding:
    limits = account.get("limits", {})
    if limits.get("max_bytes_required"):
        found = "the account allows only streams with a size limit, and objects and routes have none"
        return failed("jetstream", found, "Remove max_bytes_required from the account's limits.")
    if 0 < limits.get("max_streams", -1) <= account["streams"]:
        found = f"the account has all the {account['streams']} streams that it may"
        return failed("jetstream", found, "Raise its max_streams. Each service and cluster adds streams.")
    return ok("jetstream", f"on, with {account['streams']} streams")


def judge_storage(
    account: Json, streams: list[Json], replicas: list[ServiceStatus], deployed: Collection[str]
) -> Finding:
    check = "nats storage"
    if refusal := _refusal(replicas, _NO_STORAGE):
        return failed(check, refusal, MORE_STORAGE)
    if small := [s["config"]["name"] for s in streams if s["config"].get("description") == SHORT_OF_ROOM]:
        found = f"NATS has no room for {some(small)} to grow, so one owner's flood can crowd out the others"
        return warning(check, found, MORE_STORAGE)
    if account.get("tiers"):
        return unchecked(check, "the account has a limit for each number of replicas, which is not compared")
    needed = sum(map(_needed_bytes, streams)) + _bytes_to_come(streams, deployed)
    found = f"the streams need {_size(needed)} and hold {_size(account['storage'])}"
    if (limit := account["limits"]["max_storage"]) < 0:
        return ok(check, f"{found}; the account has no limit, and the server does not show its own")
    found += f"; the account may store {_size(limit)}"
    if needed > limit:
        return failed(check, found, MORE_STORAGE)
    return warning(check, found, MORE_STORAGE) if needed > NEARLY_FULL * limit else ok(check, found)


def _needed_bytes(stream: Json) -> int:
    """A stream with a limit reserves all of it. Others' streams count, since they share the account."""
    config = stream["config"]
    if config.get("storage") != "file":
        return 0
    return int(max(config["max_bytes"], stream["state"]["bytes"]) * config["num_replicas"])


def _bytes_to_come(streams: list[Json], deployed: Collection[str]) -> int:
    """Of the streams that do not exist yet, at their default size. Before any deployment, that is all."""
    present = {stream["config"]["name"] for stream in streams}
    return sum(
        load_service(owner).settings.model_fields[setting].default << 20
        for name, (owner, setting) in BOUNDED_STREAMS.items()
        if name not in present and (owner in deployed or not deployed)
    )


def judge_replicas(server: Greeting, streams: list[Json], replicas: list[ServiceStatus]) -> Finding:
    check = "nats replicas"
    if refusal := _refusal(replicas, _TOO_FEW_SERVERS):
        return failed(check, refusal, "Add NATS servers, or lower --stream-replicas to as many as run.")
    if not server.cluster:
        return ok(check, "one server, so each stream has one copy")
    ours = {s["config"]["name"]: s for s in streams if s["config"]["name"].startswith(STREAM_PREFIX)}
    places: dict[str, Any] = {name: stream.get("cluster") or {} for name, stream in sorted(ours.items())}
    restart = "Start the NATS servers that are down."
    if leaderless := [name for name, place in places.items() if not place.get("leader")]:
        return failed(check, f"no server leads {some(leaderless)}", restart)
    peers = [peer for place in places.values() for peer in place.get("replicas") or ()]
    if behind := sorted({peer["name"] for peer in peers if peer.get("offline") or not peer.get("current")}):
        return warning(check, f"the copies on {some(behind)} are offline or behind", restart)
    holders = {place["leader"] for place in places.values()} | {peer["name"] for peer in peers}
    cluster = f"{max(len(holders), server.addresses, 1)} servers seen in the cluster {server.cluster}"
    if few := [name for name in places if ours[name]["config"]["num_replicas"] < SAFE_REPLICAS]:
        advice = (
            f"Run {SAFE_REPLICAS} or more servers, and every service with --stream-replicas {SAFE_REPLICAS}."
        )
        return warning(check, f"{cluster}, but the loss of one can stop {some(few)}", advice)
    return ok(check, f"{cluster}, and {len(ours)} streams with {SAFE_REPLICAS} or more copies")


def _refusal(replicas: list[ServiceStatus], words: re.Pattern[str]) -> str | None:
    waits = ((replica.service, what) for replica in replicas for what in replica.waiting_for)
    return next((f"{service} waits for {what}" for service, what in waits if words.search(what)), None)


def _size(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20)):
        if count >= size:
            return f"{round(count / size, 2):g} {unit}"
    return f"{count / 1024:.0f} KiB"
