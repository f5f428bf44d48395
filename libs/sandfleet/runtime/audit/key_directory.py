"""What the services that read the API keys tell the others: enough to check a voucher, not to make one."""

import asyncio
import hashlib
import math
import time

from nats.aio.msg import Msg
from pydantic import Field

from sandfleet.bus import Bus
from sandfleet.kube import Kube, KubeError
from sandfleet.messages import subjects
from sandfleet.messages.actors import key_id, voucher_for
from sandfleet.messages.base import Model
from sandfleet.resources.keys.api_keys import API_KEYS, ApiKey, revoked_keys, valid_keys
from sandfleet.resources.keys.generated import Values, read_secret
from sandfleet.resources.keys.notes import KeyNote, notes_in

SUBJECT = f"{subjects.INTERNAL}.key-directory"
READ_SECONDS = 1.5


class KeyDirectory(Model):
    """A request holds the `version` that its sender has, and gets an empty reply if that is current."""

    version: str = ""
    valid: dict[str, ApiKey] = Field(default_factory=dict)
    """By the key's id."""
    revoked: dict[str, ApiKey] = Field(default_factory=dict)
    vouchers: dict[str, str] = Field(default_factory=dict)
    """The `voucher_digest` of each valid key."""
    notes: dict[str, KeyNote] = Field(default_factory=dict)


def voucher_digest(voucher: str) -> str:
    return hashlib.sha256(voucher.encode(errors="surrogatepass")).hexdigest()[:32]


def directory_of(values: Values) -> KeyDirectory:
    keys = valid_keys(values)
    directory = KeyDirectory(
        valid={key_id(each): key for each, key in keys.items()},
        revoked=revoked_keys(values),
        vouchers={key_id(each): voucher_digest(voucher_for(each, key.owner)) for each, key in keys.items()},
        notes=notes_in(values),
    )
    directory.version = hashlib.sha256(directory.encode()).hexdigest()[:16]
    return directory


async def serve_key_directory(bus: Bus, hub: Kube, system_namespace: str) -> None:
    """While the hub does not answer, it serves what it last read."""
    values: Values | None = None
    directory, failed_at = KeyDirectory(), -math.inf

    async def answer(message: Msg) -> None:
        nonlocal values, directory, failed_at
        if time.monotonic() - failed_at > READ_SECONDS:
            try:
                async with asyncio.timeout(READ_SECONDS):
                    latest = await read_secret(hub, system_namespace, API_KEYS)
                if latest != values:
                    values, directory = latest, directory_of(latest)
            except (KubeError, TimeoutError):
                failed_at = time.monotonic()
        is_news = values is not None and message.data != directory.version.encode()
        await bus.publish_best_effort(message.reply, directory.encode() if is_news else b"")

    async with bus.subscription(SUBJECT, answer, "key-directories"):
        await asyncio.Future()
