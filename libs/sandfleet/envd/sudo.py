"""A stand-in for sudo, for the local stack's sandboxes and for images that lack it."""

from pathlib import Path


def sudo_script(becoming: str) -> str:
    """`becoming` defines two shell functions.

    `find_home` sets `home` for the account `name`, or fails. `become` runs its arguments as that account.
    """
    return f"{becoming}\n{Path(__file__).with_name('sudo.sh').read_text()}"
