"""How a snapshot of files leaves an agent and enters another. Its bytes mean nothing to those who carry it.

Both routes are signed (`signing`) over the route, the Pod, this run of its agent and the query, so a
sandbox that sees a request can use it nowhere else. Both work before init.

**Saving.** `POST /snapshot?volumes=true|false` answers with frames (`frames`). One with `DATA_FLAG` holds
the snapshot's next bytes, or none while the agent is still looking for changes. The last has `END_FLAG`, and
holds the error if there is one. A snapshot without that frame is not whole.

**Restoring.** `POST /restore` takes the bytes as its body, and answers 204 once the body has ended and all is
in place. After any other outcome the sandbox may be half restored.
"""

SAVE_PATH = "/snapshot"
RESTORE_PATH = "/restore"
CONTENT_TYPE = "application/vnd.sandfleet.snapshot-frames"

DATA_FLAG = 4
MAX_FRAME_BYTES = 2**20
KEEPALIVE_SECONDS = 5
STALL_SECONDS = 60  # Without a byte from the other side. The sandbox stands still while it is saved.
MAX_SECONDS = 3600  # For a whole save or restore.


def signed_text(boot: str, query: str) -> bytes:
    return f"{boot}?{query}".encode(errors="surrogateescape")
