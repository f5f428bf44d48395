"""The failure that a registration's caller sees."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from sandfleet.kube import KubeError, NotServed


class RegistrationError(Exception):
    """The message is written for the person who asked, and holds no credential."""


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """Returns "; did you mean ...?" with the nearest known name, or nothing."""
    nearest = difflib.get_close_matches(wrong, list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


@contextmanager
def in_hub() -> Iterator[None]:
    """The API server's own messages do not say which of two clusters they come from."""
    try:
        yield
    except NotServed:
        raise RegistrationError(
            "the hub lacks the PediaCluster CRD: run `sandfleet install`, or name the hub with --hub-context"
        ) from None
    except KubeError as error:
        raise RegistrationError(f"in the hub: {error}") from error


@contextmanager
def in_member(context: str) -> Iterator[None]:
    try:
        yield
    except KubeError as error:
        raise RegistrationError(f"in the context {context}: {error}") from error
