"""What a pause on idleness and a resume on traffic need of an agent.

`GET /idle` answers `{"seconds": ...}`: how long the agent has had no call, tunnel or command in progress.
"""

from collections.abc import Mapping

from sandfleet.envd.identity import PAUSED_HEADER

IDLE_PATH = "/idle"
NOT_IDLE_STATUS = 409  # To an order to freeze an idle sandbox, if that has been used since.

# With "true", a request resumes no sandbox. If it only reads, it also keeps none from being idle.
PASSIVE_HEADER = "Sandfleet-Passive"
PASSIVE = {PASSIVE_HEADER: "true"}
# The procedures that only read, as every GET does.
READING_PATHS = frozenset(
    {
        *("/filesystem.Filesystem/ListDir", "/filesystem.Filesystem/Stat"),
        *("/process.Process/List", "/process.Process/Connect"),
    }
)


def refuses_as_paused(status: int, headers: Mapping[str, str]) -> bool:
    """Whether this answer of an agent means that the call has had no effect, and may follow a resume."""
    return status == 503 and headers.get(PAUSED_HEADER) == "true"
