"""What a sandbox has lost with its Pod, in words."""

import logging

from sandfleet.messages.replies import Lost, SandboxInfo

log = logging.getLogger("sandfleet.client")


def describe_loss(sandbox: SandboxInfo) -> str:
    """Empty if it has lost nothing."""
    if not (lost := sandbox.lost):
        return ""
    what = "its processes"
    if lost.what == Lost.CHANGES and (saved_at := sandbox.saved_at):
        earlier = lost.at.replace(microsecond=0) - saved_at.replace(microsecond=0)
        saved = f"{saved_at.astimezone():%Y-%m-%d %H:%M:%S %Z}, {earlier} before the loss"
        what += f", and what it wrote outside volumes since {saved}"
    elif lost.what != Lost.MEMORY:
        what += ", and its files outside volumes"
    return f"{what} ({lost.reason})"


def warn_of_loss(sandbox: SandboxInfo) -> None:
    if loss := describe_loss(sandbox):
        log.warning("sandbox %s has lost %s", sandbox.id, loss)
