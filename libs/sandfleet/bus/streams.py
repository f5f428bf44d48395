"""Creating, inspecting and pruning streams."""

import asyncio
import base64
import contextlib
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import orjson

from sandfleet.bus.connection import Bus
from sandfleet.bus.errors import NoResponders, Refused

NANOSECONDS = 10**9
# NATS frees a deleted stream's name before it removes the folder, and tells only the deleter when it is done.
# A stream that is made in between loses its files.
DELETION_SECONDS = 3
# What a stream that grows must leave unreserved, so that all others can still be made at their first size.
SPARE_BYTES = 1280 << 20
SHORT_OF_ROOM = "smaller than its service asks for, since NATS has no more room"
_NAME_IN_USE = 10058
_ALREADY_REMOVED = (10043, 10057)


@dataclass(frozen=True, kw_only=True)
class StreamSpec:
    """The configuration that a stream should have."""

    name: str
    subjects: tuple[str, ...]
    replicas: int = 1
    latest_only: bool = False
    work_queue: bool = False
    max_age_seconds: int = 0
    max_bytes: int = -1
    first_bytes: int | None = None
    """If set, it is made at this size, and grows to `max_bytes` only where NATS has room to spare."""
    refuses_when_full: bool = False
    """Otherwise it drops its oldest messages."""
    max_per_subject: int = -1
    """Past this, that subject's new messages are refused. It needs `refuses_when_full`."""
    max_message_bytes: int = -1
    description: str = ""

    def config(self) -> bytes:
        return orjson.dumps(
            {
                "name": self.name,
                "description": self.description,
                "subjects": self.subjects,
                "storage": "file",
                "num_replicas": self.replicas,
                "retention": "workqueue" if self.work_queue else "limits",
                "discard": "new" if self.refuses_when_full else "old",
                "max_msgs_per_subject": 1 if self.latest_only else self.max_per_subject,
                "max_age": self.max_age_seconds * NANOSECONDS,
                "max_bytes": self.max_bytes,
                # Named, so that a limit set by hand, which would lose messages, is taken back.
                "max_msgs": -1,
                "max_msg_size": self.max_message_bytes,
            }
            | ({"discard_new_per_subject": True} if self.max_per_subject > 0 else {})
        )

    def describes(self, info: "StreamInfo") -> bool:
        return bool(orjson.loads(self.config()).items() <= ({"description": ""} | info.config).items())


@dataclass(frozen=True)
class StreamInfo:
    """A stream's configuration and state, as NATS reports them."""

    created: str
    """Tells a stream from an earlier one of the same name, whose sequences mean nothing in it."""
    subjects: list[str]
    messages: int
    last_sequence: int
    config: dict[str, Any] = field(default_factory=dict)
    leader: str | None = None
    """The server that leads it in a cluster, where others may be behind. Empty while there is none."""
    bytes: int = 0

    @property
    def mean_bytes(self) -> float:
        return self.bytes / max(self.messages, 1)


@dataclass(frozen=True)
class Stored:
    """A message that was read from a stream by its subject."""

    sequence: int
    body: bytes
    time: float


async def stream_info(bus: Bus, name: str) -> StreamInfo:
    info = _info(await bus.jetstream_request(f"$JS.API.STREAM.INFO.{name}"))
    bus.streams_seen.add(name)
    return info


async def ensure_stream(bus: Bus, spec: StreamSpec) -> StreamInfo:
    """Create the stream, or bring its configuration up to date."""
    info = await create_if_missing(bus, spec)
    if spec.refuses_when_full and not spec.describes(info):
        spec = await _with_room_for_what_is_held(bus, spec, info)
    if spec.first_bytes and 0 < (present := info.config["max_bytes"]) < spec.max_bytes:
        try:
            # NATS shows its own limit only by refusing a reservation.
            await _update(bus, replace(spec, max_bytes=spec.max_bytes + SPARE_BYTES))
        except Refused:
            spec = replace(spec, max_bytes=present, description=SHORT_OF_ROOM)
    if spec.describes(info):
        return info
    await _update(bus, spec)
    return await stream_info(bus, spec.name)


async def keep_limits(bus: Bus, spec: StreamSpec, info: StreamInfo) -> StreamInfo:
    """To be called now and then: the stream may have drained, NATS may have more room, or a replica that
    a rollout was about to end may have set its own limits. Copies cost too much to move to and fro."""
    spec = replace(spec, replicas=info.config["num_replicas"])
    return info if spec.describes(info) else await ensure_stream(bus, spec)


async def _update(bus: Bus, spec: StreamSpec) -> None:
    await bus.jetstream_request(f"$JS.API.STREAM.UPDATE.{spec.name}", spec.config())


async def _with_room_for_what_is_held(bus: Bus, spec: StreamSpec, info: StreamInfo) -> StreamSpec:
    """NATS deletes whatever is over a new limit. So a limit comes down only as far as twice what is held,
    which allows for messages that arrive meanwhile, and further with each later call."""

    def limit(wanted: int, present: int, held: int) -> int:
        safe = min(2 * held, present) if present > 0 else 2 * held
        return wanted if wanted < 0 else max(wanted, safe)

    longest = 0
    if spec.max_per_subject > 0:
        answer = await bus.jetstream_request(f"$JS.API.STREAM.INFO.{spec.name}", b'{"subjects_filter": ">"}')
        longest = max(answer["state"].get("subjects", {}).values(), default=0)
    return replace(
        spec,
        max_bytes=limit(spec.max_bytes, info.config["max_bytes"], info.bytes),
        max_per_subject=limit(spec.max_per_subject, info.config["max_msgs_per_subject"], longest),
    )


async def create_if_missing(bus: Bus, spec: StreamSpec) -> StreamInfo:
    """Leaves a stream that exists as it is, also when another process has just made it."""
    with contextlib.suppress(NoResponders):
        return await stream_info(bus, spec.name)
    if spec.name in bus.streams_seen:
        await asyncio.sleep(DELETION_SECONDS)
    try:
        first = replace(spec, max_bytes=spec.first_bytes or spec.max_bytes)
        await bus.jetstream_request(f"$JS.API.STREAM.CREATE.{spec.name}", first.config())
    except Refused as error:
        if error.code != _NAME_IN_USE:
            raise
    return await stream_info(bus, spec.name)


async def delete_stream(bus: Bus, name: str) -> None:
    with contextlib.suppress(NoResponders):
        await bus.jetstream_request(f"$JS.API.STREAM.DELETE.{name}")
        bus.streams_seen.discard(name)


async def stream_names(bus: Bus) -> list[str]:
    names: list[str] = []
    while True:
        page = await bus.jetstream_request("$JS.API.STREAM.NAMES", orjson.dumps({"offset": len(names)}))
        names += page["streams"] or []
        if not page["streams"] or len(names) >= page["total"]:
            return names


async def stream_infos(bus: Bus) -> dict[str, StreamInfo]:
    """By name. In a cluster, it lacks the streams whose leaders do not answer."""
    infos: dict[str, StreamInfo] = {}
    while True:
        page = await bus.jetstream_request("$JS.API.STREAM.LIST", orjson.dumps({"offset": len(infos)}))
        known = len(infos)
        infos |= {each["config"]["name"]: _info(each) for each in page["streams"] or ()}
        if len(infos) == known or len(infos) >= page["total"]:
            return infos


async def last_message(bus: Bus, stream: str, subject: str) -> Stored | None:
    return await _get(bus, stream, {"last_by_subj": subject})


async def next_message(bus: Bus, stream: str, subject_filter: str, after: int) -> Stored | None:
    return await _get(bus, stream, {"next_by_subj": subject_filter, "seq": after + 1})


async def remove_message(bus: Bus, stream: str, subject: str, sequence: int) -> None:
    """If it is still the subject's last: in a stream that was made anew, the sequence is another's."""
    last = await last_message(bus, stream, subject)
    if last and last.sequence == sequence:
        try:
            request = orjson.dumps({"seq": sequence, "no_erase": True})
            await bus.jetstream_request(f"$JS.API.STREAM.MSG.DELETE.{stream}", request)
        except Refused as error:
            if error.code not in _ALREADY_REMOVED:
                raise


async def purge(bus: Bus, stream: str, subject: str, up_to: int) -> None:
    """Remove the subject's messages up to that sequence, sparing any that came since."""
    await bus.jetstream_request(
        f"$JS.API.STREAM.PURGE.{stream}", orjson.dumps({"filter": subject, "seq": up_to + 1})
    )


async def keep_newest(bus: Bus, stream: str, subject_filter: str, count: int) -> None:
    await bus.jetstream_request(
        f"$JS.API.STREAM.PURGE.{stream}", orjson.dumps({"filter": subject_filter, "keep": count})
    )


async def count_messages(bus: Bus, stream: str, subject_filter: str) -> int:
    """Through a consumer, since a stream's own description would list every subject that matches."""
    name = secrets.token_hex(10)
    config = {"name": name, "filter_subject": subject_filter, "mem_storage": True, "num_replicas": 1}
    consumer = await bus.jetstream_request(
        f"$JS.API.CONSUMER.CREATE.{stream}.{name}.{subject_filter}",
        orjson.dumps({"stream_name": stream, "config": config | {"ack_policy": "none"}}),
    )
    await bus.publish(f"$JS.API.CONSUMER.DELETE.{stream}.{name}", b"", reply=bus.new_inbox())
    return int(consumer["num_pending"])


async def stored_subjects(bus: Bus, stream: str, subject_filter: str) -> AsyncIterator[str]:
    offset = 0
    while True:
        query = orjson.dumps({"subjects_filter": subject_filter, "offset": offset})
        page = await bus.jetstream_request(f"$JS.API.STREAM.INFO.{stream}", query)
        found = page["state"].get("subjects") or {}
        for subject in found:
            yield subject
        offset += len(found)
        if not found or offset >= page["total"]:
            return


async def _get(bus: Bus, stream: str, query: dict[str, Any]) -> Stored | None:
    try:
        message = (await bus.jetstream_request(f"$JS.API.STREAM.MSG.GET.{stream}", orjson.dumps(query)))[
            "message"
        ]
    except NoResponders:
        return None
    stored_at = datetime.fromisoformat(message["time"]).timestamp()
    return Stored(message["seq"], base64.b64decode(message.get("data", "")), stored_at)


def _info(answer: dict[str, Any]) -> StreamInfo:
    state, config = answer["state"], answer["config"]
    return StreamInfo(
        answer["created"],
        config.get("subjects", []),
        state["messages"],
        state["last_seq"],
        config,
        leader_in(answer),
        state["bytes"],
    )


def leader_in(answer: dict[str, Any]) -> str | None:
    """Of a stream's or a consumer's description. None outside a cluster."""
    cluster = answer.get("cluster") or {}
    return str(cluster.get("leader", "")) if cluster.get("name") else None
