"""The steps of a build. The builder expands `$NAME` in values, destinations, folders and users."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Run:
    """Runs a line in a login bash, as the current user unless it names one."""

    command: str
    user: str = ""


@dataclass(frozen=True)
class Copy:
    """Copies files from the build's context. A source may be a glob, and a folder gives its content."""

    source: str | tuple[str, ...]
    destination: str
    owner: str = ""
    """`user` or `user:group`. By default the current user."""
    mode: int | None = None
    """Such as 0o755. By default each file's own."""


@dataclass(frozen=True)
class Env:
    """Sets variables for the later steps, and for every command in the template's sandboxes."""

    variables: Mapping[str, str]


@dataclass(frozen=True)
class Workdir:
    """Sets the working folder, and makes it if it is missing."""

    path: str


@dataclass(frozen=True)
class User:
    """Sets the current user, and makes the account if it is missing."""

    name: str


TemplateStep = Run | Copy | Env | Workdir | User
