"""How a snapshot of files leaves an agent and enters another. Its bytes mean nothing to those who carry it.

Both routes are signed (`signing`) over the route, the Pod, this run of its agent and the query, so a
sandbox that sees a request can use it nowhere else. Both work before init.

**Saving.** `POST /snapshot?volumes=true|false` answers with frames (`frames`). One with `DATA_FLAG` holds
the snapshot's next bytes, or none while the agent is still looking for changes. The last has `END_FLAG`, and
holds the error if there is one. A snapshot without that frame is not whole.

**Restoring.** `POST /restore` takes the bytes as its body, and answers 204 once the body has ended and all is
in place. After any other outcome the sandbox may be half restored.

With `pause=true`, both are for one sandbox's pause: the snapshot holds its commands' ids too, a save needs
the sandbox to be frozen, and a restore needs an agent that has had no init.

With `processes=true` as well, in a pool with CRIU, a save dumps the processes into the snapshot if it can,
and `PROCESSES_HEADER` says whether it did. A restore brings them back, still frozen, and closes every
connection. The agent then has its old init, and the Pod and boot that it had before the restore.
"""

from typing import Literal, TypedDict

SAVE_PATH = "/snapshot"
RESTORE_PATH = "/restore"
CONTENT_TYPE = "application/vnd.sandfleet.snapshot-frames"
PROCESSES_HEADER = "Sandfleet-Processes"  # `SAVED`, or why not, quoted as in a URL.
SAVED = "saved"

DATA_FLAG = 4
MAX_FRAME_BYTES = 2**20
KEEPALIVE_SECONDS = 5
STALL_SECONDS = 60  # Without a byte from the other side. The sandbox stands still while it is saved.
MAX_SECONDS = 3600  # For a whole save or restore.


class Scope(TypedDict, total=False):
    """Which files and processes are the sandbox's own, besides its volumes. Each folder ends at mounts."""

    image: str  # The folder that began as the image. What changed in it is saved.
    marker: str  # A file whose ctime is when it began. By default, one that container runtimes make.
    scratch: dict[str, str]  # Folders that are saved whole, each under a name that all sandboxes share.
    overlays: dict[str, str]  # Overlay mounts, each with the place where its upper folder can be read.
    ignored: list[str]  # Paths that belong to the node.
    # Those of the agent's PID namespace, those that share its mounts or descend from it, or only the latter.
    processes: Literal["all", "container", "descendants"]
    state: str  # A folder for the agent's notes, which outlasts the agent. By default, one in /dev/shm.
    restoredNote: str  # A file that marks a restore, where the files outlast a restart of the container.
    refusal: str  # Why there can be no snapshots.


def signed_text(boot: str, query: str) -> bytes:
    return f"{boot}?{query}".encode(errors="surrogateescape")
