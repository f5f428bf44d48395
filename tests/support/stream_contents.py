"""What NATS holds, asked of the server, since its files are encrypted."""

import base64
import contextlib
import json

from sandfleet.bus import NoResponders


async def all_stored(bus):
    """The subject, headers and body of every message of every stream, as one text."""
    parts = []
    for stream in (await bus.jetstream_request("$JS.API.STREAM.NAMES"))["streams"]:
        sequence = 0
        with contextlib.suppress(NoResponders):  # Past its last message.
            while True:
                asked = json.dumps({"seq": sequence + 1, "next_by_subj": ">"}).encode()
                message = (await bus.jetstream_request(f"$JS.API.STREAM.MSG.GET.{stream}", asked))["message"]
                sequence = message["seq"]
                parts.append(message["subject"].encode())
                parts += [base64.b64decode(message.get(field, "")) for field in ("hdrs", "data")]
    assert parts
    return b"\n".join(parts).decode(errors="replace")
