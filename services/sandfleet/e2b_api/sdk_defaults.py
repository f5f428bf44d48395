"""What an older SDK sends although its caller did not ask for it. Pure."""

import re

# The release of each SDK from which it leaves the field out, where it used to send true.
_LEFT_OUT_SINCE = {"autoPauseMemory": (2, 42), "memory": (2, 51)}
_SDK = re.compile(r"e2b-(?:js|python)-sdk/([0-9]{1,9})\.([0-9]{1,9})\b")


def true_by_default(user_agent: str) -> frozenset[str]:
    """The fields in which this client's true means no more than a newer one's silence."""
    if not (found := _SDK.match(user_agent)):
        return frozenset()
    version = int(found[1]), int(found[2])
    return frozenset(field for field, since in _LEFT_OUT_SINCE.items() if version < since)
