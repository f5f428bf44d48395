"""Domain names as the firewall compares them."""

import re

MAX_NAME_LENGTH = 253
_NAME = re.compile(r"([a-z0-9_-]{1,63}\.)*(?![0-9]+$)[a-z0-9_-]{1,63}", re.ASCII | re.IGNORECASE)


def clean_name(text: str) -> str | None:
    """In lower case and without a final dot. None for an address, or anything else that is no host's name."""
    text = text.removesuffix(".")
    return text.lower() if len(text) <= MAX_NAME_LENGTH and _NAME.fullmatch(text) else None
