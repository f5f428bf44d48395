"""How an agent is told to freeze its sandbox's processes for a pause, and to let them go on.

`POST /freeze` takes a signed `Freeze`, also before init, and answers 204. The identity on that answer says
whether the sandbox is frozen, which is not what was asked if the agent has had a later order. While it is
frozen, the agent answers 503 to every call of a user, and opens no tunnel.
"""

from typing import NotRequired, TypedDict

FREEZE_PATH = "/freeze"
FREEZE_SECONDS = 90  # For a save that is under way, and then for the processes to stop.
RESTARTED_STATUS = 410  # The container that this pause froze is gone, with its processes and files.


class Freeze(TypedDict):
    pause: str  # Its id.
    generation: int  # The Sandbox's `metadata.generation`, which puts the orders in sequence.
    frozen: bool
    idleSeconds: NotRequired[int]  # Freeze it only if it has been idle for this long.
