"""Checks that etcd and NATS take writes. A full one still answers reads and health checks."""

import contextlib
import secrets

from sandfleet.bus import Bus, BusError, Denied, NoResponders, Refused, StreamSpec
from sandfleet.bus.errors import STREAM_FULL
from sandfleet.bus.streams import create_if_missing, delete_stream
from sandfleet.cli.observe.doctor.findings import Finding, failed, ok, unchecked, warning
from sandfleet.kube import Json, Kube, NotFound, Unavailable
from sandfleet.kube.resource import LEASES
from sandfleet.messages import subjects
from sandfleet.messages.internal import ServiceStatus
from sandfleet.messages.requests import GetRequest

PROBE = "sandfleet-doctor"
# More than is left over in a file's last block.
PROBE_BYTES = 256 << 10
RECORDS_WARNING = 0.4
RECORDS_FULL = 0.9
MAKE_ROOM_IN_ETCD = (
    "Compact and defragment etcd, or raise its --quota-backend-bytes, and then run `etcdctl alarm disarm`."
)
MAKE_ROOM_IN_NATS = (
    "Free or enlarge NATS's disk, or raise JetStream's max_file_store. Then restart NATS: "
    "a stream that has met a full disk takes no writes until then."
)
MORE_RECORDS = (
    "Raise the claimer's --stream-megabytes, and NATS's storage if that is short, "
    "or wait: a record is kept for 24 h."
)


async def check_kubernetes(kube: Kube, namespace: str) -> list[Finding]:
    """Writes a Lease of its own, since a dry run does not reach etcd."""
    check, name = "kubernetes writes", f"{PROBE}-{secrets.token_hex(4)}"
    try:
        lease = await kube.create(LEASES, {"metadata": {"namespace": namespace, "name": name}})
    except NotFound:
        return [unchecked(check, f"needs the namespace {namespace}")]
    except Unavailable as error:
        advice = MAKE_ROOM_IN_ETCD if "space" in str(error) else "Read the API server's log, and etcd's."
        return [failed(check, f"the hub cannot store an object: {error}", advice)]
    await kube.delete(LEASES, namespace, name, uid=lease["metadata"]["uid"])
    return [ok(check, "the hub stored an object")]


async def check_nats(bus: Bus, replicas: list[ServiceStatus]) -> list[Finding]:
    check = "nats writes"
    if stuck := next((replica for replica in replicas if replica.failing_writes), None):
        found = f"NATS cannot store what {stuck.service} writes: {stuck.failing_writes[0]}"
        return [failed(check, found, MAKE_ROOM_IN_NATS)]
    try:
        await _write_to_new_stream(bus)
        await _write_to_claim_queue(bus)
    except Denied as error:
        advice = "Run it with the administrator's credentials for NATS."
        return [unchecked(check, f"you lack the right to check: {error}", advice)]
    except BusError as error:
        return [failed(check, f"NATS cannot store a message: {error}", MAKE_ROOM_IN_NATS)]
    return [ok(check, "NATS stored a message")]


async def _write_to_new_stream(bus: Bus) -> None:
    name = f"{PROBE}-{secrets.token_hex(4)}"
    subject = f"{subjects.INTERNAL}.doctor.{name}"
    try:
        await create_if_missing(bus, StreamSpec(name=name, subjects=(subject,), max_bytes=2 * PROBE_BYTES))
        await bus.publish_acked(subject, bytes(min(PROBE_BYTES, bus.max_body_bytes)))
    finally:
        with contextlib.suppress(BusError):
            await delete_stream(bus, name)


async def _write_to_claim_queue(bus: Bus) -> None:
    """Callers write to it directly, so no service would notice its failure. No sandbox has this id."""
    try:
        await bus.publish_acked(f"{subjects.RELEASE}.{PROBE}", GetRequest(sandbox=PROBE).encode())
    except NoResponders:
        pass
    except Refused as error:
        if error.code != STREAM_FULL:
            raise


def judge_records(streams: list[Json]) -> Finding:
    check = "claim records"
    stream = next((s for s in streams if s["config"]["name"] == subjects.RECORDS_STREAM), {})
    if "state" not in stream:
        return unchecked(check, f"needs {subjects.RECORDS_STREAM}")
    used = stream["state"]["bytes"] / stream["config"]["max_bytes"]
    found = f"{stream['state']['messages']} records take {used:.0%} of their room"
    if used >= RECORDS_FULL:
        return failed(check, f"{found}, so new claims are refused", MORE_RECORDS)
    if used >= RECORDS_WARNING:
        return warning(check, f"{found}, so an owner may reach its share and be refused", MORE_RECORDS)
    return ok(check, found)
