"""The refusals that search tells apart."""

from sandfleet.kube.refusals import Refusal as Refusal

MAX_QUOTED_CHARS = 200


class BadRequest(Refusal):
    def __init__(self, message: str) -> None:
        super().__init__(400, message)


class NotInCatalog(Refusal):
    """Worth a second look at a newer catalog."""


def quoted(text: str) -> str:
    """A caller's text, fit to stand in a message."""
    shown = "".join(char if char.isprintable() else "?" for char in text[:MAX_QUOTED_CHARS])
    return f'"{shown}..."' if len(text) > MAX_QUOTED_CHARS else f'"{shown}"'
