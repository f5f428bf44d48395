"""How a failed setup or update is judged and worded."""

import re
from collections.abc import Sequence

from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.sandboxes.readiness import why_not_ready
from sandfleet.resources.sandboxes.sandbox import Sandbox


def names_another_image(message: str, image: str) -> bool:
    """Runtimes quote the image of a failed pull, and may complete its name."""
    named = re.findall(r'image \\?"([^"\\]+)', message)
    return bool(named) and _shortest(image) not in map(_shortest, named)


def _shortest(image: str) -> str:
    return image.removeprefix("docker.io/").removeprefix("library/").removesuffix(":latest")


def failure_of(sandbox: Sandbox, why: str | None = None) -> str:
    return f"{sandbox.key.name} did not get ready: {why or why_not_ready(sandbox)}"


def setup_failed(failures: Sequence[str]) -> SandfleetError:
    spent = f" ({len(failures)} sandboxes were tried)" if len(failures) > 1 else ""
    return SandfleetError(Code.SETUP_FAILED, failures[-1] + spent)


def too_many_creates() -> SandfleetError:
    return SandfleetError(Code.TIMEOUT, "too many sandboxes were being created to start this one in time")
