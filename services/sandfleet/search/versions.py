"""The resourceVersion of a list or of an event: a version of the change log, and then the grant's stamp.

So a watch cannot go on from a list that was made under another grant, and silently lack objects.
"""

import re

from sandfleet.search.grants import Grant
from sandfleet.search.status import BadRequest, Refusal, quoted

_DIGITS = 19


def version_text(version: int, grant: Grant) -> str:
    return str(version).zfill(_DIGITS) + grant.stamp


def version_in(text: str, grant: Grant) -> int:
    """Raises a 410 for any but a version of search that was given out under this grant."""
    version = int(text[:_DIGITS])
    if text != version_text(version, grant) or version >= 1 << 63:
        raise Refusal(
            410,
            f"resourceVersion {text} is not from a list or a watch of search, "
            "or the caller's grant has changed since; list again",
        )
    return version


def checked_version(text: str) -> str:
    """Empty for any version."""
    if not re.fullmatch("[0-9]{0,64}", text):
        raise BadRequest(f"resourceVersion must be a number, not {quoted(text)}")
    return "" if text == "0" else text
