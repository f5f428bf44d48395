"""Why a sandbox is not ready, in words. Pure."""

import re

from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.sandbox import Sandbox

_ROUTINE = {
    "Pending": "its Pod has not started yet",
    "Resuming": "its new Pod is not ready yet",
    "Paused": "its old Pod has not stopped yet",
}


def why_not_ready(sandbox: Sandbox) -> str:
    if sandbox.deleting:
        return "it was deleted"
    if sandbox.message:
        return f"{sandbox.reason}: {sandbox.message}" if sandbox.reason else sandbox.message
    if sandbox.paused:
        return "it is paused"
    if sandbox.phase == "Running" and (sandbox.outdated or sandbox.reason == "InplaceUpdating"):
        return "its container has yet to restart with the new image"
    return _ROUTINE.get(sandbox.phase, "its Pod runs, but does not report Ready")


def names_another_image(message: str, image: str) -> bool:
    """Runtimes quote the image of a failed pull, and may complete its name."""
    named = re.findall(r'image \\?"([^"\\]+)', message)
    return bool(named) and _shortest(image) not in map(_shortest, named)


def _shortest(image: str) -> str:
    return image.removeprefix("docker.io/").removeprefix("library/").removesuffix(":latest")


def failure_of(sandbox: Sandbox) -> str:
    return f"{sandbox.key.name} did not get ready: {why_not_ready(sandbox)}"


def setup_failed(failures: list[str]) -> SandfleetError:
    spent = f" ({len(failures)} sandboxes were tried)" if len(failures) > 1 else ""
    return SandfleetError(Code.SETUP_FAILED, failures[-1] + spent)
