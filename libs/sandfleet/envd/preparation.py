"""How an agent prepares its sandbox: the default user, folder and variables, and two commands.

`PREPARATION_VARIABLE` holds a `Preparation`. Such an agent takes no init until it is prepared, and its
identity has its `Stage`.

`POST /prepare` takes a signed `Prepare`, and begins the preparation or joins it. It answers 200 with a
`Prepared` once that is over, and 503 while the agent lacks its files, or is not done after `ANSWER_SECONDS`.
"""

from enum import StrEnum
from typing import TypedDict

PREPARATION_VARIABLE = "SANDFLEET_AGENT_PREPARATION"
PREPARE_PATH = "/prepare"
ANSWER_SECONDS = 3
READY_SECONDS = 600
FIRST_READY_PAUSE_SECONDS, LONGEST_READY_PAUSE_SECONDS = 0.05, 2
# Without a ready command, a start command has this long in which to fail.
START_SECONDS = 1


class Stage(StrEnum):
    LACKS_FILES = "lacks-files"  # Until a restore, of whichever snapshot.
    WAITING = "waiting"
    BEGUN = "begun"
    PREPARED = "prepared"


class Preparation(TypedDict, total=False):
    """As a Sandbox's spec has it."""

    snapshot: str
    user: str
    workdir: str
    env: dict[str, str]
    startCommand: str
    readyCommand: str
    readyTimeoutSeconds: int


class Prepare(TypedDict):
    lenient: bool  # The sandbox is usable whatever fails, since it may hold its owner's work.


class Prepared(TypedDict):
    usable: bool
    problem: str | None


def changes_files(preparation: Preparation) -> bool:
    """A snapshot holds changes to an image, so none can be restored exactly after such a preparation."""
    return any(preparation.get(field) for field in ("snapshot", "startCommand", "readyCommand"))
